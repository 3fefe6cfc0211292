"""A status that is redrawn at the foot of a terminal, below whatever else is written there."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from runutils.common.cli import exits, messages, table
from runutils.common.process import loop
from runutils.common.streams import output
from runutils.common.streams.capture import Sink

_INTERVAL = 0.5
_UP, _ERASE_DOWN = "\x1b[A", "\r\x1b[J"


class Status(Sink):
    """Other output for that terminal goes through `write` and `say`. Elsewhere nothing is drawn."""

    def __init__(self, stream: int) -> None:
        can_redraw = os.isatty(stream) and os.environ.get("TERM") != "dumb"
        # The log of --verbose takes its place.
        self.is_live = can_redraw and not messages.is_verbose()
        self._stream = stream
        self._lock = threading.RLock()
        self._lines: list[str] = []
        # How many lines of the status are on the screen, and whether other output ends in mid-line.
        self._drawn = 0
        self._in_line = False

    def show(self, lines: list[str]) -> None:
        self._lines = lines
        if self.is_live:
            self.write(b"")

    def follow(self, describe: Callable[[], str]) -> None:
        """Keep showing the line that `describe` returns, less often if that is slow."""

        def refresh() -> None:
            while self.is_live:
                began = time.monotonic()
                with suppress(exits.Failure):
                    self.show([describe()])
                time.sleep(_INTERVAL + min(10 * (time.monotonic() - began), 10))

        if self.is_live:
            loop.Task(refresh)

    def say(self, message: str) -> None:
        with self._lock:
            if self.is_live:
                self._write_line(messages.line(message))
            else:
                messages.say(message)

    def _write_line(self, line: bytes) -> None:
        self.write(b"\n" + line if self._in_line else line)

    def write(self, data: bytes) -> None:
        """Erase the status, write the data, and draw the status again below it."""
        with self._lock, suppress(OSError, exits.Failure):
            if data:
                self._in_line = not data.endswith(b"\n")
            erasure, lines = "", []
            if self._is_in_foreground():  # Or the last line is the shell's.
                if self._drawn:
                    erasure = _UP * (self._drawn - 1) + _ERASE_DOWN
                if self.is_live and not self._in_line:
                    lines = self._fitted()
            self._drawn = len(lines)
            output.write(self._stream, erasure.encode() + data + "\n".join(lines).encode())

    def for_relay(self) -> Sink:
        return Sink(self._stream)

    def close(self, last: str = "") -> None:
        """Erase the status, and leave that line, if any, in its place."""
        with self._lock:
            was_live, self.is_live = self.is_live, False
            if was_live and last:
                self._write_line(f"{last}\n".encode())
            elif was_live:
                self.write(b"")

    def _fitted(self) -> list[str]:
        """Lines that wrapped or scrolled away could not be erased."""
        columns, rows = os.get_terminal_size(self._stream)
        lines, room = self._lines, max(rows or 24, 3)
        if len(lines) > room:
            lines = [*lines[: room - 2], f"and {len(lines) - room + 1} more", lines[-1]]
        return [table.cut(line, (columns or 80) - 1) for line in lines]

    def _is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._stream) == os.getpgrp()
        except OSError:
            return True  # It is not our controlling terminal, so no shell shares it by turns.

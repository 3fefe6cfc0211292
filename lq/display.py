"""The worker's counts, on the terminal's last line and out of the way of the commands' output."""

import os
import threading
from contextlib import suppress

from common import exits, output
from common.pump import Sink

_ERASE = b"\r\x1b[K"


class Display(Sink):
    """On a terminal, commands write through it."""

    def __init__(self) -> None:
        self.is_live = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._turn = threading.Lock()
        self._counts = b""
        self._is_shown = False
        self._in_line = False

    def sink_for(self, stream: int) -> Sink | None:
        return self if self.is_live and output.same_destination(stream, 2) else None

    def show(self, counts: str) -> None:
        self._counts = counts.encode()
        self.write(b"")

    def say(self, message: str) -> None:
        if self.is_live:
            self.write(f"lq: {exits.printable(message)}\n".encode())
        else:
            exits.say(message)

    def write(self, data: bytes) -> None:
        with self._turn, suppress(OSError, exits.Failure):
            erase = _ERASE if self._is_shown else b""
            self._in_line = not data.endswith(b"\n") if data else self._in_line
            self._is_shown = not self._in_line
            # A line that wrapped could not be erased.
            width = (os.get_terminal_size(2).columns or 80) - 1
            output.write(2, erase + data + (self._counts[:width] if self._is_shown else b""))

    def close(self) -> None:
        """The last counts stay."""
        if self.is_live and self._counts:
            counts, self._counts = self._counts, b""
            self.write(b"\n" * self._in_line + counts + b"\n")
        self.is_live = False

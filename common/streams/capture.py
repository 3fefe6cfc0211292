"""Connecting a command's stdout and stderr to sinks."""

import os

from common.cli import exits
from common.process import descriptors, loop
from common.process.signals import signal
from common.streams.pump import Linger, Pump, Sink, quiet_time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Capture:
    """Give one to `Child`. A stream with no sink is inherited; one sink for both is one pipe."""

    def __init__(self, stdout: Sink | None, stderr: Sink | None = None, pty: bool = False) -> None:
        self._sinks = {1: stdout, 2: stderr}
        self._pty = pty
        self._quiet_time = quiet_time()
        # For each sink, our end and the command's.
        self._ends: dict[Sink, tuple[int, int]] = {}
        self._pumps: list[Pump] = []

    def open(self) -> dict[int, int]:
        """The descriptors that the command gets, by the number that it gets them at."""
        streams = {}
        for number, sink in self._sinks.items():
            if sink is not None and not descriptors.was_closed(number):
                if sink not in self._ends:
                    self._ends[sink] = self._open_ends()
                streams[number] = self._ends[sink][1]
        return streams

    def _open_ends(self) -> tuple[int, int]:
        if not self._pty:
            return os.pipe()
        from common.streams import pty

        return pty.open_for_output()

    def start(self, pid: int, send: "Callable[[int], object]") -> None:
        """The command has started, and `send` signals it."""
        if self._ends:
            self._linger = Linger(self._quiet_time)
        # Closing a terminal raises no SIGPIPE, as closing a pipe would have.
        on_reader_gone = (lambda: send(signal.SIGPIPE)) if self._pty else None
        for sink, (source, writer) in self._ends.items():
            os.close(writer)
            sink.begin(pid, source)
            self._pumps.append(Pump(source, sink, self._linger, on_reader_gone))

    def resize(self) -> None:
        """Our terminal has changed its size."""
        if self._pty:
            from common.streams import pty

            for master, _ in self._ends.values():
                pty.copy_size(master)

    def drain(self, timeout: float | None, give_up: "Callable[[], bool]") -> bool:
        """The command has ended: wait for the rest of its output. False if we stopped waiting."""

        def drained() -> bool:
            return all(pump.task.done for pump in self._pumps)

        if not self._pumps:
            return True
        self._linger.begin()
        loop.wait(lambda: drained() or give_up(), timeout)
        if loop.wait(drained, loop.PARTING_GRACE):
            os.close(self._linger.descriptor)
            return True
        for pump in self._pumps:
            pump.abandon()
        return False

    def check(self) -> bool:
        """Raise what a sink raised. Returns whether the sinks got all that the command wrote."""
        for pump in self._pumps:
            pump.task.check()
        if any(pump.left_open for pump in self._pumps):
            exits.say(
                "the command ended, but its output pipe was left open; not waiting for more"
                " (RUNUTILS_LINGER sets how long to wait)"
            )
        return bool(self._pumps) and all(pump.complete for pump in self._pumps)

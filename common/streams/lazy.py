"""Capturing many short commands, most of which print nothing."""

import os
import select

from runutils.common.process import loop
from runutils.common.streams.capture import Capture, Pump, Sink
from runutils.common.system import descriptors, pipes
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class LazyCapture(Capture):
    """Gives a pipe its thread only once it is written to, where Linux can signal that.

    A sink whose pipe stays empty may then hear of no end. Output that is held goes to memory, so
    the first block of it needs no thread either.
    """

    _has_notes = False  # These commands are jobs of their own, and no part of a stack.

    def __init__(self, stdout: Sink | None, stderr: Sink | None = None, pty: bool = False) -> None:
        super().__init__(stdout, stderr, pty)
        self._is_lazy = not pty
        # The pumps that have no thread, by their sources, which the poller watches.
        self._idle: dict[int, Pump] = {}
        self._poller = select.poll()

    def _open_ends(self, sink: Sink) -> tuple[int, int]:
        source, writer = super()._open_ends(sink)
        if self._is_lazy:
            self._is_lazy = descriptors.signal_on_io(source, signal.SIGCHLD, os.getpid())
        return source, writer

    def start(self, pid: int, send: "Callable[[int], object]") -> None:
        super().start(pid, send)
        if self._is_lazy:
            loop.add_listener(self._wake_pumps)

    def _start_pump(self, pump: Pump) -> None:
        if self._is_lazy:
            self._idle[pump.source] = pump
            self._poller.register(pump.source, select.POLLIN)
        else:
            super()._start_pump(pump)

    def _wake_pumps(self, *_signal: object) -> None:
        for source, events in self._poller.poll(0) if self._idle else ():
            pump = self._idle[source]
            while events & select.POLLIN and pump.sink.holds and pump.moved < pipes.BLOCK:
                events = pipes.poll(source, select.POLLIN) if pump.take() else select.POLLHUP
            if events == select.POLLHUP:
                self._unwatch(source)
                os.close(source)
            elif events:
                self._start_late(pump)

    def _unwatch(self, source: int) -> None:
        del self._idle[source]
        self._poller.unregister(source)

    def _start_late(self, pump: Pump) -> None:
        is_running = self._stop_writer >= 0
        descriptors.stop_signalling(pump.source)
        try:
            self._pumps[pump] = loop.Task(pump.run, self._stop, needs_thread=is_running)
        except loop.NoThread:
            descriptors.signal_on_io(pump.source, signal.SIGCHLD, os.getpid())
            pump.take_waiting()
        else:
            self._unwatch(pump.source)

    def stop(self) -> bool:
        if self._stop_writer >= 0:
            super().stop()
            if self._is_lazy:
                loop.remove_listener(self._wake_pumps)
                self._wake_pumps()
                for pump in list(self._idle.values()):
                    self._start_late(pump)
        return self._is_drained()

    def _sources(self) -> list[int]:
        return [*self._idle, *super()._sources()]

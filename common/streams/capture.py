"""Carrying a command's stdout and stderr from their pipes to sinks."""

import errno
import fcntl
import os
import select

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.streams import output
from runutils.common.system import descriptors
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Once the command has ended, how long we wait for the other writers to its pipe.
LINGER = 1.0


def _linger() -> float:
    if not (text := os.environ.get("RUNUTILS_LINGER")):
        return LINGER
    from runutils.common.cli import durations

    try:
        return durations.parse(text)
    except ValueError as error:
        raise exits.Failure(f"invalid RUNUTILS_LINGER '{text}': {error}") from None


class Sink:
    """What a tool does with a stream. Its methods run on the pump's thread, and may block."""

    # Where the bytes are bound. When nobody reads there any more, the command's pipe is closed.
    destination: int | None = None
    # Whether the command's pipe is a log or a result. By default it is what our own stream is.
    kind: int | None = None
    # Whether output waits here. The tool then calls `Capture.relay` once it has delivered that.
    holds = False
    # When `flush` should be called, by the monotonic clock.
    flush_at: float | None = None
    largest_write = output.BLOCK

    def __init__(self, destination: int | None = None) -> None:
        self.destination = destination

    def begin(self, pid: int, source: int) -> None:
        """Called when the command has started."""

    def take(self, source: int) -> int:
        """Consume what is ready, and return how much that was."""
        data = os.read(source, self.largest_write)
        if data:
            self.write(data)
        return len(data)

    def write(self, data: bytes) -> None:
        if self.destination is not None:
            output.pass_on(self.destination, data)

    def flush(self) -> None:
        """Called when the time in `flush_at` has come."""

    def end(self) -> None:
        """Called at the end of the stream."""

    def pause(self) -> None:
        """Called in place of `end` if we stop reading while the stream still has a writer."""
        self.end()

    def for_relay(self) -> "Sink":
        """The sink for what such a writer sends later."""
        return Sink(self.destination)


class Pump:
    """Feeds a sink, and closes the source unless that still has a writer when told to stop."""

    def __init__(
        self, source: int, sink: Sink, stream: int, on_reader_gone: "Callable[[], object] | None"
    ) -> None:
        """The command writes to `stream`. `on_reader_gone` is for a pseudo-terminal alone."""
        self.source = source
        self.sink = sink
        self.stream = stream
        self.complete = self.left_open = self.abandoned = False
        self._is_pty = on_reader_gone is not None
        self._on_reader_gone = on_reader_gone
        self._moved = 0

    def run(self, stop: int | None = None) -> None:
        """`stop` is a pipe that hangs up when only what has been written by then is wanted."""
        try:
            self._feed_sink(stop)
            if self.left_open:
                self.sink.pause()
            else:
                self.sink.end()
        except BrokenPipeError:
            self.complete = self.left_open = False
            if self._on_reader_gone:
                self._on_reader_gone()
        finally:
            if not self.left_open:
                os.close(self.source)

    def run_as_relay(self) -> None:
        """Go on to the end of the stream. The command is gone, and its pid may be another's."""
        self.sink, self._on_reader_gone = self.sink.for_relay(), None
        self.run()

    def _feed_sink(self, stop: int | None) -> None:
        sink = self.sink
        poller = select.poll()
        poller.register(self.source, select.POLLIN)
        if stop is not None:
            poller.register(stop, select.POLLIN)
        if sink.destination is not None and output.is_pipe(sink.destination) and not self._is_pty:
            poller.register(sink.destination, 0)
        enough = None
        while not self.abandoned:
            if loop.remaining(sink.flush_at) == 0:
                sink.flush()
            timeout = loop.remaining(sink.flush_at)
            ready = dict(poller.poll(None if timeout is None else timeout * 1000))
            events = ready.get(self.source, 0)
            if sink.destination in ready and events != select.POLLHUP:
                raise BrokenPipeError
            if stop in ready and not (events & select.POLLHUP or self.abandoned):
                if enough is None:  # A pseudo-terminal tells of only a part of what it holds.
                    waiting = output.BLOCK if self._is_pty else output.bytes_waiting(self.source)
                    enough = self._moved + waiting
                if not events or self._moved >= enough:
                    self.left_open = True
                    return
            if events and not self._take():
                self.complete = True
                return

    def _take(self) -> int:
        try:
            count = self.sink.take(self.source)
        except OSError as error:
            if self._is_pty and error.errno == errno.EIO:
                return 0  # How a pseudo-terminal says that its last writer is gone.
            raise
        if count and self.sink.holds:
            output.show_progress(self.stream)
        if self._moved < output.BULK <= self._moved + count:
            self._prepare_for_bulk()
        self._moved += count
        return count

    def _prepare_for_bulk(self) -> None:
        output.widen(self.source)
        if self.sink.destination is not None:
            output.widen(self.sink.destination)
        # Once it has freed something this large, glibc stops giving each block's memory back to
        # the kernel, to be faulted in again for the next. These pages are never touched.
        bytes(4 * output.BULK)


class Capture:
    """Give one to `Child`. A stream with no sink is inherited; one sink for both is one pipe.

    With `lazy`, a pipe gets its thread only once it is written to, where Linux can signal that.
    A sink whose pipe stays empty may then hear of no end.
    """

    def __init__(
        self, stdout: Sink | None, stderr: Sink | None = None, pty: bool = False, lazy: bool = False
    ) -> None:
        self._sinks = {1: stdout, 2: stderr}
        self._pty = pty
        self._lazy = lazy and not pty and hasattr(fcntl, "F_SETSIG")
        self._linger = _linger()
        # For each sink: its first stream, our end, and the command's.
        self._ends: dict[Sink, tuple[int, int, int]] = {}
        # Where to see the flags on the command's ends. The ends of a pipe share them.
        self._flagged: list[int | str] = []
        self._pumps: dict[Pump, loop.Task] = {}
        self._idle: list[Pump] = []

    def open(self) -> dict[int, int]:
        """The descriptors that the command gets, by the number that it gets them at."""
        streams = {}
        for number, sink in self._sinks.items():
            if sink is not None and not descriptors.was_closed(number):
                if sink not in self._ends:
                    source, writer = self._open_ends()
                    output.stand_in(writer, number, sink.kind)
                    self._flagged.append(os.ttyname(writer) if self._pty else source)
                    self._ends[sink] = number, source, writer
                streams[number] = self._ends[sink][2]
        return streams

    def _open_ends(self) -> tuple[int, int]:
        if self._pty:
            from runutils.common.streams import pty

            return pty.open_for_output()
        source, writer = os.pipe()
        if self._lazy:
            descriptors.signal_on_io(source, signal.SIGCHLD, os.getpid())
        return source, writer

    def start(self, pid: int, send: "Callable[[int], object]") -> None:
        """The command has started, and `send` signals it."""
        # Closing a terminal raises no SIGPIPE, as closing a pipe would have.
        on_reader_gone = (lambda: send(signal.SIGPIPE)) if self._pty else None
        self._stop, self._stop_writer = os.pipe()
        for sink, (stream, source, writer) in self._ends.items():
            os.close(writer)
            sink.begin(pid, source)
            pump = Pump(source, sink, stream, on_reader_gone)
            if self._lazy:
                self._idle.append(pump)
            else:
                self._pumps[pump] = loop.Task(pump.run, self._stop)
        if self._lazy:
            loop.add_listener(self._wake_pumps)

    def _wake_pumps(self, *_signal: object) -> None:
        for pump in self._idle[:]:
            if (events := output.poll(pump.source, select.POLLIN)) or self._stop_writer < 0:
                self._idle.remove(pump)
                if events == select.POLLHUP:
                    os.close(pump.source)
                else:
                    fcntl.fcntl(pump.source, fcntl.F_SETFL, 0)
                    self._pumps[pump] = loop.Task(pump.run, self._stop)

    def resize(self) -> None:
        """Our terminal has changed its size."""
        if self._pty:
            from runutils.common.streams import pty

            for _, master, _ in self._ends.values():
                pty.copy_size(master)

    def touched_at(self) -> float:
        """When a wrapper inside last called `output.show_progress`, by the wall clock."""
        times = [0.0]
        for end in self._flagged:
            try:
                times.append(os.stat(end).st_mtime)
            except OSError:
                continue  # That stream has ended.
        return max(times)

    def stop(self) -> bool:
        """Take only what has been written by now. Returns whether the sinks have all of that."""
        if self._stop_writer >= 0:
            os.close(self._stop_writer)
            self._stop_writer = -1
            if self._lazy:
                loop.remove_listener(self._wake_pumps)
                self._wake_pumps()
        return all(task.done for task in self._pumps.values())

    def drain(self, timeout: float | None, give_up: "Callable[[], bool]") -> bool:
        """The command has ended: wait for the rest of its output. False if we stopped waiting."""

        def drained() -> bool:
            return all(task.done for task in self._pumps.values())

        if self._stop_writer >= 0:
            deadline = loop.deadline_after(timeout)
            # If a wrapper inside has lingered already, a stack would otherwise add up the waits.
            if not any(output.has_flags(end, output.RELAYED) for end in self._flagged):
                most = None if timeout is None else max(timeout, LINGER)
                loop.wait(lambda: drained() or give_up(), loop.sooner(most, self._linger))
            self.stop()
            loop.wait(lambda: drained() or give_up(), loop.remaining(deadline))
        if loop.wait(drained, loop.PARTING_GRACE):
            os.close(self._stop)
            return True
        for pump in self._pumps:
            pump.abandoned = True
        return False

    def check(self) -> bool:
        """Raise what a sink raised. Returns whether the sinks got all that the command wrote."""
        if not any(sink.holds for sink in self._ends):
            self.relay()
        for task in self._pumps.values():
            task.check()
        return bool(self._pumps) and all(pump.complete for pump in self._pumps)

    def relay(self) -> None:
        """Leave each pipe that still has a writer to a process that outlives us."""
        for pump, task in self._pumps.items():
            if task.done and pump.left_open:
                from runutils.common.streams import relay

                pump.left_open = False
                relay.start(pump.source, pump.sink.destination, pump.run_as_relay)

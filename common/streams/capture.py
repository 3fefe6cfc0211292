"""Carrying a command's stdout and stderr from their pipes to sinks.

Each pipe has a `Pump`, on a thread of its own, which gives what it reads to a tool's `Sink`. A pump
ends in one of three ways:

- The pipe's last writer closes it. The output is then complete.
- The reader of our own stream leaves. The pump closes the pipe, so the command meets a closed pipe
  just as it would without us.
- The command has ended, but something that it left behind still holds the pipe. We wait a moment,
  take what has been written by then, and leave the rest to a relay process.
"""

import os
import select

from runutils.common.cli import exits
from runutils.common.process import loop, stack
from runutils.common.streams import output
from runutils.common.system import descriptors, pipes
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
        # How many bytes the sink has had, and at how many we stop, once we are told to.
        self.moved = 0
        self._stop_at: int | None = None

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
        sources = [self.source] if stop is None else [self.source, stop]
        to_pipe = sink.destination is not None and pipes.is_pipe(sink.destination)
        destination = sink.destination if to_pipe and not self._is_pty else None
        poller = pipes.Poller(dict.fromkeys(sources, select.POLLIN), destination)
        while not self.abandoned:
            if loop.remaining(sink.flush_at) == 0:
                sink.flush()
            ready = poller.wait(loop.remaining(sink.flush_at))
            events = ready.get(self.source, 0)
            if destination in ready and not self._has_ended(events):
                raise BrokenPipeError
            has_writer = not events & select.POLLHUP
            if stop in ready and has_writer and not self.abandoned and self._has_enough(events):
                self.left_open = True
                return
            if events and not self.take():
                self.complete = True
                return

    def _has_enough(self, events: int) -> bool:
        """Whether we have taken all that was waiting when we were first told to stop."""
        if self._stop_at is None:
            # A pseudo-terminal tells of only a part of what it holds.
            waiting = output.BLOCK if self._is_pty else pipes.bytes_waiting(self.source)
            self._stop_at = self.moved + waiting
        return not events or self.moved >= self._stop_at

    def _has_ended(self, events: int) -> bool:
        """A BSD calls a pipe readable at its end too, so only its count of bytes can tell."""
        return bool(events & select.POLLHUP) and not pipes.bytes_waiting(self.source)

    def take_waiting(self) -> None:
        """Feed the sink from the calling thread, until the source is empty for now."""
        try:
            while pipes.poll(self.source, select.POLLIN) and self.take():
                pass
        except (BrokenPipeError, exits.Failure):
            return  # The command's next output meets the same fault.

    def take(self) -> int:
        """Give the sink what is ready, and return how much that was."""
        try:
            count = self.sink.take(self.source)
        except OSError as error:
            import errno

            if self._is_pty and error.errno == errno.EIO:
                return 0  # How a pseudo-terminal says that its last writer is gone.
            raise
        if count and self.sink.holds:
            stack.show_progress(self.stream)
        if self.moved < pipes.BULK <= self.moved + count:
            self._prepare_for_bulk()
        self.moved += count
        return count

    def _prepare_for_bulk(self) -> None:
        pipes.widen(self.source)
        if self.sink.destination is not None:
            pipes.widen(self.sink.destination)
        # Once it has freed something this large, glibc stops giving each block's memory back to
        # the kernel, to be faulted in again for the next. These pages are never touched.
        bytes(4 * pipes.BULK)


class Capture:
    """Give one to `Child`. A stream with no sink is inherited; one sink for both is one pipe."""

    # Whether its pipes have the notes by which the wrappers of a stack talk.
    _has_notes = True

    def __init__(self, stdout: Sink | None, stderr: Sink | None = None, pty: bool = False) -> None:
        self._sinks = {1: stdout, 2: stderr}
        self._pty = pty
        self._linger = _linger()
        # For each sink: its first stream, our end, and the command's.
        self._ends: dict[Sink, tuple[int, int, int]] = {}
        self._stand_ins: list[stack.StandIn] = []
        self._pumps: dict[Pump, loop.Task] = {}

    def open(self) -> dict[int, int]:
        """The descriptors that the command gets, by the number that it gets them at."""
        streams = {}
        for number, sink in self._sinks.items():
            if sink is not None and not descriptors.was_closed(number):
                if sink not in self._ends:
                    source, writer = self._open_ends(sink)
                    stand_in = stack.StandIn(writer, source, number, sink.kind, self._has_notes)
                    self._stand_ins.append(stand_in)
                    self._ends[sink] = number, source, writer
                streams[number] = self._ends[sink][2]
        return streams

    def variables(self) -> dict[str, str]:
        """What the command's environment needs: nobody could answer a pager on our terminals."""
        stdout = self._sinks[1]
        if not (self._is_pty(stdout) if stdout else self._pty and os.isatty(1)):
            return {}
        from runutils.common.streams import pty

        return pty.NO_PAGERS

    def notes(self) -> list[int]:
        """The descriptors of the notes that tell a wrapper inside what those streams are."""
        return [each.note for each in self._stand_ins if each.note is not None]

    def _is_pty(self, sink: Sink) -> bool:
        """Output that is held is bound for no terminal, so it always comes through a pipe."""
        return self._pty and not sink.holds

    def _open_ends(self, sink: Sink) -> tuple[int, int]:
        if self._is_pty(sink):
            from runutils.common.streams import pty

            return pty.open_for_output()
        return os.pipe()

    def start(self, pid: int, send: "Callable[[int], object]") -> None:
        """The command is about to start, and `send` signals it."""
        self._stop, self._stop_writer = os.pipe()
        for sink, (stream, source, writer) in self._ends.items():
            os.close(writer)
            sink.begin(pid, source)
            # Closing a terminal raises no SIGPIPE, as closing a pipe would have.
            on_reader_gone = (lambda: send(signal.SIGPIPE)) if self._is_pty(sink) else None
            self._start_pump(Pump(source, sink, stream, on_reader_gone))

    def _start_pump(self, pump: Pump) -> None:
        self._pumps[pump] = loop.Task(pump.run, self._stop)

    def resize(self) -> None:
        """Our terminal has changed its size."""
        if self._pty:
            from runutils.common.streams import pty

            for sink, (_, master, _) in self._ends.items():
                if self._is_pty(sink):
                    pty.copy_size(master)

    def progress_at(self) -> float:
        """When a wrapper inside last showed that it holds new output, by the wall clock."""
        return max((each.progress_at() for each in self._stand_ins), default=0.0)

    def stop(self) -> bool:
        """Take only what has been written by now. Returns whether the sinks have all of that."""
        if self._stop_writer >= 0:
            os.close(self._stop_writer)
            self._stop_writer = -1
        return self._is_drained()

    def _is_drained(self) -> bool:
        return all(task.done for task in self._pumps.values())

    def drain(self, timeout: float | None, give_up: "Callable[[], bool]") -> bool:
        """The command has ended: wait for the rest of its output. False if we stopped waiting."""
        if self._stop_writer >= 0:
            deadline = loop.deadline_after(timeout)
            if self._must_linger():
                most = None if timeout is None else max(timeout, LINGER)
                loop.wait(lambda: self._is_drained() or give_up(), loop.sooner(most, self._linger))
            self.stop()
            loop.wait(lambda: self._is_drained() or give_up(), loop.remaining(deadline))
        for each in self._stand_ins:
            each.close()
        if loop.wait(self._is_drained, loop.PARTING_GRACE):
            os.close(self._stop)
            return True
        for pump in self._pumps:
            pump.abandoned = True
        return False

    def _must_linger(self) -> bool:
        """Whether a pipe still has a writer. Waits do not add up: one in a stack is enough."""
        if all(pipes.poll(source, select.POLLIN) & select.POLLHUP for source in self._sources()):
            return False
        return not any(each.was_awaited() for each in self._stand_ins)

    def _sources(self) -> list[int]:
        """Our ends of the pipes that have not been read to their end."""
        return [
            pump.source for pump, task in self._pumps.items() if not (pump.complete or task.done)
        ]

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

"""Moving a command's output from its pipe to a sink."""

import errno
import os
import select
import time

from common.cli import exits
from common.process import loop
from common.streams import output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Once the command has ended, how long a pipe that something else holds may stay silent.
QUIET_TIME = 1.0
# poll takes its milliseconds as a C int.
_LONGEST_POLL = 86400.0


def quiet_time() -> float:
    """The quiet time that RUNUTILS_LINGER sets, or the usual one."""
    if not (text := os.environ.get("RUNUTILS_LINGER")):
        return QUIET_TIME
    from common.cli import durations

    try:
        return durations.parse(text)
    except ValueError as error:
        raise exits.Failure(f"invalid RUNUTILS_LINGER '{text}': {error}") from None


class Sink:
    """What a tool does with a stream. Its methods run on the pump's thread, and may block."""

    # Where the bytes are bound. When nobody reads there any more, the command's pipe is closed.
    destination: int | None = None
    # When `flush` should be called, by the monotonic clock.
    flush_at: float | None = None
    largest_write = output.BLOCK

    def begin(self, pid: int, source: int) -> None:
        """Called when the command has started."""

    def take(self, source: int) -> int:
        """Consume what is ready, and return how much that was."""
        data = os.read(source, self.largest_write)
        if data:
            self.write(data)
        return len(data)

    def write(self, data: bytes) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Called when the time in `flush_at` has come."""

    def end(self) -> None:
        """Called at the end of the stream."""


class Linger:
    """The time after a command's end during which its pumps wait for more output."""

    def __init__(self, quiet: float) -> None:
        self._quiet = quiet
        # Hangs up when the command has ended.
        self.descriptor, self._writer = os.pipe()
        self.busy: set[Pump] = set()
        self.last_heard = 0.0

    def begin(self) -> None:
        self.last_heard = time.monotonic()
        os.close(self._writer)

    def patience(self) -> float:
        """How much longer to wait, if all of the command's streams stay quiet."""
        if self.busy:
            return self._quiet
        return max(self.last_heard + self._quiet - time.monotonic(), 0)


class Pump:
    """Feeds a sink until the stream ends, and then closes the source."""

    def __init__(
        self,
        source: int,
        sink: Sink,
        linger: Linger,
        on_reader_gone: "Callable[[], object] | None" = None,
    ) -> None:
        """`on_reader_gone` is for a source that is a pseudo-terminal."""
        self.complete = False
        self.left_open = False
        self._abandoned = False
        self._source = source
        self._sink = sink
        self._linger = linger
        self._on_reader_gone = on_reader_gone
        self.task = loop.Task(self._run)

    def abandon(self) -> None:
        """Read no more."""
        self._abandoned = True

    def _run(self) -> None:
        try:
            self._feed_sink()
            self._sink.end()
        except BrokenPipeError:
            self.complete = False
            if self._on_reader_gone:
                self._on_reader_gone()
        finally:
            os.close(self._source)

    def _feed_sink(self) -> None:
        sink = self._sink
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        poller.register(self._linger.descriptor, select.POLLIN)
        to_pipe = sink.destination is not None and output.is_pipe(sink.destination)
        if sink.destination is not None and to_pipe and not self._on_reader_gone:
            poller.register(sink.destination, 0)
        ended = False
        moved = 0
        while not self._abandoned:
            if loop.remaining(sink.flush_at) == 0:
                sink.flush()
            timeout = loop.remaining(sink.flush_at)
            if ended and timeout is None:
                timeout = min(self._linger.patience(), _LONGEST_POLL)
            ready = dict(poller.poll(None if timeout is None else timeout * 1000))
            if sink.destination in ready and ready.get(self._source) != select.POLLHUP:
                raise BrokenPipeError
            if self._source in ready:
                count = self._take()
                if not count:
                    self.complete = True
                    return
                if moved < output.BULK <= moved + count:
                    self._prepare_for_bulk()
                moved += count
            elif self._linger.descriptor in ready:
                poller.unregister(self._linger.descriptor)
                ended = True
            elif ended and sink.flush_at is None and not self._linger.patience():
                self.left_open = True
                return

    def _prepare_for_bulk(self) -> None:
        output.widen(self._source)
        if self._sink.destination is not None:
            output.widen(self._sink.destination)
        # Once it has freed something this large, glibc stops giving each block's memory back to
        # the kernel, to be faulted in again for the next. These pages are never touched.
        bytes(4 * output.BULK)

    def _take(self) -> int:
        self._linger.busy.add(self)
        try:
            return self._sink.take(self._source)
        except OSError as error:
            if self._on_reader_gone and error.errno == errno.EIO:
                return 0  # How a pseudo-terminal says that its last writer is gone.
            raise
        finally:
            self._linger.last_heard = time.monotonic()
            self._linger.busy.remove(self)

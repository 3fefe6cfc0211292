"""Writing to our streams: whole, with one kind of error, and under the stream's lock."""

import fcntl
import os
import stat

from runutils.common import suite
from runutils.common.cli import messages
from runutils.common.cli.exits import Failure
from runutils.common.process import stack
from runutils.common.system import pipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    Count = TypeVar("Count")

BLOCK = pipes.BLOCK
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def same_destination(first: int, second: int) -> bool:
    return os.path.sameopenfile(first, second)


def _transfer(move: "Callable[..., Count]", *arguments: object) -> "Count":
    """One write of any kind. A reader that left is BrokenPipeError; other errors are Failure."""
    try:
        return move(*arguments)
    except ConnectionError:
        raise BrokenPipeError from None
    except OSError as error:
        raise Failure(f"write error: {error.strerror}") from error


def write(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    _transfer(pipes.write_all, descriptor, data)


def pass_on(stream: int, data: bytes | bytearray | memoryview) -> None:
    """Write a command's output. A log that cannot be written is no reason to stop the command."""
    _unless_log_fails(write, stream, data)


def pass_on_file(stream: int, source: int, start: int, end: int) -> None:
    _unless_log_fails(send_file, stream, source, start, end)


def _unless_log_fails(send: "Callable[..., None]", stream: int, *arguments: object) -> None:
    try:
        send(stream, *arguments)
    except Failure as failure:
        if stream > 2 or not stack.is_log(stream):
            raise
        messages.defer(str(failure))


def last_bytes(data: bytes, count: int) -> bytes:
    """At most that many, starting at a character of UTF-8."""
    if len(data) <= count:
        return data
    # A character has at most three bytes after its first.
    tail = data[-count:]
    return tail[:3].lstrip(_CONTINUATION_BYTES) + tail[3:]


def write_at(descriptor: int, data: bytes | bytearray, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)


def move(source: int, descriptor: int) -> int:
    """Move what one pipe holds into another, and return how much that was."""
    return _transfer(pipes.move, source, descriptor)


def send_file(descriptor: int, source: int, start: int, end: int) -> None:
    """Write part of a file. A pipe borrows its pages, so the part must never change afterwards."""
    if end >= pipes.BULK:
        pipes.widen(descriptor)
    while start < end:
        if not (count := _transfer(pipes.send_from_file, descriptor, source, start, end - start)):
            raise Failure("a file shrank while it was being read")
        start += count


class Lock:
    """Excludes other tools of ours that write to the same file, pipe or terminal.

    It is a record lock: writers often share one open file, on which flock excludes nobody. It
    covers the first byte alone, as job control locks later bytes of /dev/tty.

    On NFS, macOS and the BSDs, a flock is a record lock on the whole file. nq holds one on a job's
    log until the job ends, so the job must not wait for it. All of that job's writers find the
    file locked in the same way, and so they all lock a stand-in for it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Every process shares /dev/null, where nothing can tear.
        self._is_needed = os.isatty(descriptor) or not stat.S_ISCHR(os.fstat(descriptor).st_mode)

    def __enter__(self) -> None:
        if self._is_needed and not self._lock_destination():
            self._descriptor = self._open_stand_in()
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1)

    def _lock_destination(self) -> bool:
        """Returns False if it takes no locks, or if a flock on it is in the way."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
        except (BlockingIOError, PermissionError):
            from runutils.common.system import locks

            if locks.flock_blocks_records(self._descriptor):
                return False
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1)
        except OSError:
            return False
        return True

    def __exit__(self, *_exception: object) -> None:
        if self._is_needed:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1)

    def _open_stand_in(self) -> int:
        """A file to lock in place of a destination that cannot be locked."""
        from runutils.common.state import directories

        status = os.fstat(self._descriptor)
        tool, variable = suite.OUTPUT_LOCKS
        directory = directories.directory(tool, os.environ.get(variable, ""))
        return directories.open_file(
            f"{directory}/{status.st_dev}-{status.st_ino}", os.O_RDWR, 0o600
        )

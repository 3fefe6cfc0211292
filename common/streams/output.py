"""The streams that we write to: what kind each is, and writing there whole and under its lock."""

import errno
import fcntl
import os
import select
import stat
import time

from runutils.common import suite
from runutils.common.cli import messages
from runutils.common.cli.exits import Failure
from runutils.common.system import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

BLOCK = 128 * 1024
# Past this much data a wide pipe pays for itself. Pipe memory is rationed for each user.
BULK = 1024 * 1024

# A wrapper describes its command's pipe in the pipe's mode, which every process on it can see. The
# sticky bit says that it is a wrapper's. KEPT is a result that is stored, and stays one whatever
# wraps the command further in. RELAYED says that a writer has been waited for already.
RESULT, LOG, KEPT, RELAYED = 0, stat.S_IXUSR, stat.S_IXGRP, stat.S_IXOTH
_OURS = stat.S_ISVTX
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_PROGRESS_INTERVAL = 0.05
_progress_shown_at = time.monotonic()


def is_pipe(descriptor: int) -> bool:
    return stat.S_ISFIFO(os.fstat(descriptor).st_mode)


def same_destination(first: int, second: int) -> bool:
    return os.path.sameopenfile(first, second)


def has_flags(stream: int | str, bits: int = _OURS) -> bool:
    """Whether that is a wrapper's pipe or pseudo-terminal, and has those bits."""
    try:
        mode = os.stat(stream).st_mode
    except OSError:
        return False
    return (stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)) and bool(mode & _OURS and mode & bits)


def add_flag(stream: int, bit: int) -> None:
    try:
        if has_flags(stream):
            os.fchmod(stream, stat.S_IMODE(os.fstat(stream).st_mode) | bit)
    except OSError:
        return  # It is another user's.


def stand_in(writer: int, stream: int, kind: int | None) -> None:
    """Make a new pipe stand in for our own stream: of its kind, and open to the same users."""
    real = os.fstat(stream)
    if is_pipe(writer):
        # Only a process that has it can name a pipe. Writing also lets it show progress.
        access = 0o622 | real.st_mode & 0o044
    else:
        access = 0o600 | (0 if has_flags(stream) else real.st_mode & 0o022)
    try:
        os.fchmod(writer, access | _OURS | (kind_of(stream) if kind is None else kind))
        os.fchown(writer, real.st_uid if os.geteuid() == 0 else -1, real.st_gid)
    except OSError:
        return  # We are not in that group, or this system's pipes have no mode.


def kind_of(stream: int) -> int:
    if stream == 1 and has_flags(1, KEPT):
        return KEPT
    if stream == 2 or same_destination(stream, 2):
        return LOG
    if has_flags(stream):
        return LOG if has_flags(stream, LOG) else RESULT
    is_null = os.path.samestat(os.fstat(stream), os.stat(os.devnull))
    return LOG if is_null or os.isatty(stream) else RESULT


def is_log(stream: int) -> bool:
    """Whether what is written there is for people to read, and not a result for a program."""
    return kind_of(stream) == LOG


def show_progress(stream: int) -> None:
    """Touch the wrappers' pipes around us, so that output which we hold is no sign of a stall."""
    global _progress_shown_at
    pipes: list[int | str] = [stream]
    if time.monotonic() - _progress_shown_at > _PROGRESS_INTERVAL:
        _progress_shown_at = time.monotonic()
        pipes += descriptors.in_ancestors(stream)
    for pipe in filter(has_flags, pipes):
        try:
            os.utime(pipe)
        except OSError:
            continue


def poll(descriptor: int, events: int = 0, waits: bool = False) -> int:
    """Which of those events it has, and any hang-up or error. With `waits`, at least one."""
    poller = select.poll()
    poller.register(descriptor, events)
    return dict(poller.poll(None if waits else 0)).get(descriptor, 0)


def has_reader(descriptor: int) -> bool:
    return not poll(descriptor)


def bytes_waiting(pipe: int) -> int:
    import termios

    answer = bytearray(4)
    fcntl.ioctl(pipe, termios.FIONREAD, answer)
    return memoryview(answer).cast("i")[0]


def room(pipe: int) -> int:
    """How much the pipe takes in one piece now. Its pages may be only half full."""
    if not hasattr(fcntl, "F_GETPIPE_SZ"):
        return select.PIPE_BUF
    capacity = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
    return max(capacity // 2 - bytes_waiting(pipe), select.PIPE_BUF)


def widen(descriptor: int) -> None:
    """Fewer, larger transfers through a pipe, where the system allows it."""
    try:
        if hasattr(fcntl, "F_SETPIPE_SZ") and fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) < BULK:
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, BULK)
    except OSError:
        return


def _transfer(descriptor: int, move: "Callable[..., int]", *arguments: object) -> int:
    """One write of any kind. A reader that left is BrokenPipeError; other errors are Failure."""
    while True:
        try:
            return move(*arguments)
        except BlockingIOError:
            poll(descriptor, select.POLLOUT, waits=True)
        except ConnectionError:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        except OSError as error:
            raise Failure(f"write error: {error.strerror}") from error


def write(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    written = _transfer(descriptor, os.write, descriptor, data)
    while written < len(data):
        written += _transfer(descriptor, os.write, descriptor, memoryview(data)[written:])


def pass_on(stream: int, data: bytes | bytearray | memoryview) -> None:
    """Write a command's output. A log that cannot be written is no reason to stop the command."""
    _unless_log_fails(write, stream, data)


def pass_on_file(stream: int, source: int, start: int, end: int) -> None:
    _unless_log_fails(send_file, stream, source, start, end)


def _unless_log_fails(send: "Callable[..., None]", stream: int, *arguments: object) -> None:
    try:
        send(stream, *arguments)
    except Failure as failure:
        if stream > 2 or not is_log(stream):
            raise
        messages.defer(str(failure))


def last_bytes(data: bytes, count: int) -> bytes:
    """At most that many, starting at a character of UTF-8."""
    if len(data) <= count:
        return data
    return data[-count : 3 - count].lstrip(_CONTINUATION_BYTES) + data[3 - count :]


def write_at(descriptor: int, data: bytes | bytearray, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)


def splice(source: int, descriptor: int) -> int:
    """Move what one pipe holds into another; on Linux, without copying it."""
    if hasattr(os, "splice"):
        return _transfer(descriptor, os.splice, source, descriptor, BULK)
    data = os.read(source, BLOCK)
    write(descriptor, data)
    return len(data)


def send_file(descriptor: int, source: int, start: int, end: int) -> None:
    """Write part of a file. A pipe borrows its pages, so the part must never change afterwards."""
    # Into a file, sendfile refuses O_APPEND and races with others for the offset.
    without_copying = hasattr(os, "splice") and is_pipe(descriptor)
    if end >= BULK:
        widen(descriptor)
    while start < end:
        if without_copying:
            try:
                count = _transfer(descriptor, os.sendfile, descriptor, source, start, end - start)
            except Failure:
                without_copying = False  # Not every file system can, nor a FIFO opened to append.
                continue
        else:
            data = os.pread(source, min(end - start, BLOCK), start)
            write(descriptor, data)
            count = len(data)
        if not count:
            raise Failure("a file shrank while it was being read")
        start += count


class Lock:
    """Excludes other tools of ours that write to the same file, pipe or terminal.

    It is a record lock: writers often share one open file, on which flock excludes nobody. It
    covers the first byte alone, as job control locks later bytes of /dev/tty.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Every process shares /dev/null, where nothing can tear.
        self._is_needed = os.isatty(descriptor) or not stat.S_ISCHR(os.fstat(descriptor).st_mode)

    def __enter__(self) -> None:
        if not self._is_needed:
            return
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1)
        except OSError:
            self._descriptor = self._open_stand_in()
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1)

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

"""Pipes: waiting on them, and moving data through them in large blocks."""

import fcntl
import os
import select
import stat
import sys
import time

BLOCK = 128 * 1024
# Past this much data a wide pipe pays for itself. Pipe memory is rationed for each user.
BULK = 1024 * 1024
# How often we look whether a reader has left, where nothing tells us.
_READER_INTERVAL = 0.2
_GONE = select.POLLERR | select.POLLHUP


def is_pipe(descriptor: int) -> bool:
    return stat.S_ISFIFO(os.fstat(descriptor).st_mode)


def poll(descriptor: int, events: int, waits: bool = False) -> int:
    """Which of those events it has, and any hang-up or error. With `waits`, at least one."""
    poller = select.poll()
    poller.register(descriptor, events)
    return dict(poller.poll(None if waits else 0)).get(descriptor, 0)


def has_reader(descriptor: int) -> bool:
    return not poll(descriptor, select.POLLOUT) & _GONE


class Poller:
    """Waits for events, and for the reader of one more descriptor to leave.

    Linux reports that reader's leaving to a poll for no event. POSIX need not, and a poll for room
    to write would return at once. So there we look several times a second.
    """

    def __init__(self, events: dict[int, int], written: int | None = None) -> None:
        self._poller = select.poll()
        self._written = written
        for descriptor, wanted in events.items():
            self._poller.register(descriptor, wanted)
        if sys.platform == "linux" and written is not None:
            self._poller.register(written, 0)

    def wait(self, timeout: float | None = None) -> dict[int, int]:
        """The events by descriptor. `written` is among them once it has no reader."""
        if sys.platform == "linux" or self._written is None:
            return dict(self._poller.poll(None if timeout is None else timeout * 1000))
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            ready = dict(self._poller.poll(min(left, _READER_INTERVAL) * 1000))
            if not has_reader(self._written):
                ready[self._written] = select.POLLHUP
            if ready or left <= _READER_INTERVAL:
                return ready


def wait_for_reader_to_leave(descriptor: int) -> None:
    Poller({}, descriptor).wait()


def bytes_waiting(pipe: int) -> int:
    import termios

    answer = bytearray(4)
    fcntl.ioctl(pipe, termios.FIONREAD, answer)
    return memoryview(answer).cast("i")[0]


def room(pipe: int) -> int:
    """How much the pipe takes in one piece now. Linux's pages may be only half full."""
    if sys.platform == "linux":
        try:
            capacity = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
            return max(capacity // 2 - bytes_waiting(pipe), select.PIPE_BUF)
        except OSError:
            pass
    return select.PIPE_BUF


def widen(descriptor: int) -> None:
    """Fewer, larger transfers through a pipe. POSIX has no way, and needs none."""
    if sys.platform == "linux":
        try:
            if fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) < BULK:
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, BULK)
        except OSError:
            return


def write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    """Even if another process has made the descriptor non-blocking."""
    rest = memoryview(data)
    while True:
        try:
            if not (rest := rest[os.write(descriptor, rest) :]):
                return
        except BlockingIOError:
            poll(descriptor, select.POLLOUT, waits=True)


def move(source: int, destination: int) -> int:
    """Move what one pipe holds into another, and return how much. Linux need not copy it."""
    if sys.platform == "linux":
        try:
            return os.splice(source, destination, BULK)
        except (OSError, AttributeError):
            pass  # If the fault is real, the write meets it too.
    data = os.read(source, BLOCK)
    write_all(destination, data)
    return len(data)


def send_from_file(destination: int, file: int, start: int, most: int) -> int:
    """Write up to `most` bytes from that offset, and return how many.

    On Linux a pipe borrows the file's pages, so that part of the file must never change afterwards.
    """
    # Into a file, sendfile refuses O_APPEND and races with others for the offset.
    if sys.platform == "linux" and is_pipe(destination):
        try:
            return os.sendfile(destination, file, start, most)
        except OSError:
            pass  # Not every file system can. If the fault is real, the write meets it too.
    data = os.pread(file, min(most, BLOCK), start)
    write_all(destination, data)
    return len(data)

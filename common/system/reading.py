"""Input that belongs to another process: looking at it, and learning that it was read.

POSIX has no way to do either, so each function here says when it could not.
"""

import _thread
import fcntl
import os
import sys
import time

from runutils.common.system import descriptors, pipes
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 1.0
_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_SPLICE_F_NONBLOCK = 2
_IN_ACCESS, _IN_OPEN = 0x01, 0x20


def copy_waiting(source: int, pipe: int) -> int | None:
    """Copy what waits in a pipe or socket into another pipe, and take none of it.

    Returns how much that was, or None if we cannot. Raises BlockingIOError if nothing waits.
    """
    if sys.platform == "linux":
        return _tee(source, pipe) if pipes.is_pipe(source) else _peek(source, pipe)
    return None


def _peek(source: int, pipe: int) -> int:
    import socket

    with socket.socket(fileno=os.dup(source)) as peer:
        return os.write(pipe, peer.recv(pipes.BLOCK, socket.MSG_PEEK | socket.MSG_DONTWAIT))


def _tee(source: int, pipe: int) -> int | None:
    try:
        import ctypes
    except ImportError:  # Python can be built without it.
        return None
    tee = ctypes.CDLL(None, use_errno=True).tee
    count: int = tee(source, pipe, ctypes.c_size_t(pipes.BULK), _SPLICE_F_NONBLOCK)
    if count >= 0:
        return count
    error = OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if isinstance(error, BlockingIOError | BrokenPipeError):
        raise error
    return None


class ReadAlarm:
    """Wakes the thread that made it when the other end of a pipe is read or closed.

    poll tells when a pipe has room, but not when it is empty. Linux can send a signal for each
    read instead. The POSIX way is to look again soon.
    """

    def __init__(self, *ends: int) -> None:
        self._is_set = all(map(_signal_this_thread, ends))

    def wait_until(self, condition: "Callable[[], bool]") -> None:
        # Linux 5.6 to 5.13 may send no signal, and neither may a sandbox, so we always look again.
        pause = _FIRST_PAUSE
        while not condition():
            if sys.platform == "linux" and self._is_set:
                signal.sigtimedwait([signal.SIGIO], pause)
            else:
                time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)


def _signal_this_thread(end: int) -> bool:
    if sys.platform == "linux":
        owner = (_F_OWNER_TID, _thread.get_native_id())
        try:
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
            fcntl.fcntl(end, _F_SETOWN_EX, b"".join(n.to_bytes(4, sys.byteorder) for n in owner))
        except OSError:
            return False
        return True
    return False


def signal_on_write_to_stdin(number: int) -> bool:
    """Have that signal sent to us whenever the pipe on stdin is written to."""
    if sys.platform == "linux":
        try:
            listener = os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        return descriptors.signal_on_io(listener, number, os.getpid())
    return False


def watch_stdin(also_opening: bool) -> int | None:
    """A descriptor that has bytes waiting once stdin has been read, or else None."""
    if sys.platform == "linux":
        try:
            import ctypes

            libc = ctypes.CDLL(None)
            listener: int = libc.inotify_init1(os.O_CLOEXEC)
        except (ImportError, OSError, AttributeError):
            return None
        events = _IN_ACCESS | _IN_OPEN if also_opening else _IN_ACCESS
        if libc.inotify_add_watch(listener, b"/proc/self/fd/0", events) >= 0:
            return listener
    return None

"""Stdin is input too: hash it into the key, or notice that the command read it."""

import fcntl
import os
import select
import stat

from common.process import loop
from common.process.signals import signal
from common.streams import output


def digest(always_copies: bool) -> tuple[str, int | None]:
    """The hash of all of stdin, and where the command can read it again if not there."""
    import hashlib

    from common.streams.spool import Spool

    hashed = hashlib.sha256()
    start = _offset()
    copies = always_copies or start is None
    copy = Spool()
    while True:
        select.select([0], [], [])  # Someone may have made it non-blocking.
        if not (data := os.read(0, output.BLOCK)):
            break
        hashed.update(data)
        if copies:
            copy.write(data)
    if start is not None:
        os.lseek(0, start, os.SEEK_SET)
    return hashed.hexdigest(), copy.as_input() if copies else None


def _offset() -> int | None:
    return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(0).st_mode) else None


def _pipe_state() -> tuple[int, bool]:
    """How many bytes wait, and whether the writer is gone."""
    poller = select.poll()
    poller.register(0, select.POLLIN)
    events = dict(poller.poll(0)).get(0, 0)
    count = output.bytes_waiting(0)
    return count, bool(events & select.POLLHUP or (events and not count))


def _listen_for_writes() -> None:
    """Have Linux leave us a pending SIGURG when the pipe is written to. Elsewhere none comes."""
    if not hasattr(fcntl, "F_SETSIG"):
        return
    try:
        listener = os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return
    loop.start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    fcntl.fcntl(listener, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(listener, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(listener, fcntl.F_SETFL, os.O_ASYNC)


class Watch:
    """Looks at stdin before and after the command, without taking a byte of it."""

    def __init__(self) -> None:
        mode = os.fstat(0).st_mode
        self._offset = _offset()
        self._pipe = None
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            self._pipe = _pipe_state()
            _listen_for_writes()

    def was_read(self) -> bool:
        if self._pipe is None:
            return _offset() != self._offset
        (before, was_hung_up), (after, hung_up) = self._pipe, _pipe_state()
        if after < before:
            return True
        if hung_up and not was_hung_up:
            return before == 0
        # Bytes came, yet no more of them wait.
        return after == before and signal.SIGURG in signal.sigpending()

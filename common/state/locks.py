"""flock(2) locks on files, the kind that flock(1) takes too."""

import fcntl
import os

from runutils.common.process import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock(descriptor: int, timeout: float | None = None, mode: int = fcntl.LOCK_EX) -> bool:
    """Wait for the lock in the kernel. After False the caller must be on its way out."""
    if try_lock(descriptor, mode):
        return True
    return timeout != 0 and loop.call(fcntl.flock, descriptor, mode, timeout=timeout)


def lock_any(
    descriptors: "Sequence[int]", timeout: float | None = None, mode: int = fcntl.LOCK_EX
) -> int | None:
    """Wait for one of these locks, and return its descriptor. The others close by themselves."""
    first: dict[None, int] = {}

    def contend(descriptor: int) -> None:
        fcntl.flock(descriptor, mode)
        if first.setdefault(None, descriptor) != descriptor:
            release(descriptor)

    tasks = [loop.Task(contend, descriptor) for descriptor in descriptors]
    loop.wait(lambda: first or any(task.error for task in tasks), timeout)
    for task in tasks:
        task.check()
    winner = first.setdefault(None, -1)
    return None if winner < 0 else winner


class WaitQueue:
    """Waiters queue for a file's lock, so that only the first need watch what they all wait for."""

    # The others look for themselves this often, in case the first has been suspended.
    LOOK_AHEAD = 10.0

    def __init__(self, descriptor: int) -> None:
        self.first = False
        self._left = loop.Semaphore()
        self._task = loop.Task(self._stand, descriptor)

    def _stand(self, descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.first = True
        loop.wake()
        self._left.wait()
        release(descriptor)

    def wait(self, timeout: float | None) -> None:
        """Wait until we are first, or it is time to look anyway."""
        loop.wait(lambda: self.first or self._task.error, loop.sooner(timeout, self.LOOK_AHEAD))
        self._task.check()

    def leave(self) -> None:
        self._left.post()


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def release(descriptor: int) -> None:
    """Unlock and close. Closing is not enough, as a daemon may have inherited the descriptor."""
    unlock(descriptor)
    os.close(descriptor)


def is_at(descriptor: int, path: str) -> bool:
    """Whether the file is still the one at that path. If not, its lock excludes nobody."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False

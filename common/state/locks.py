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
    """Wait for the lock in the kernel, and return False if the time runs out.

    A thread may then still be waiting, and take the lock later. So the caller should exit soon.
    """
    if try_lock(descriptor, mode):
        return True
    return timeout != 0 and loop.call(fcntl.flock, descriptor, mode, timeout=timeout)


def lock_any(
    descriptors: "Sequence[int]", timeout: float | None = None, mode: int = fcntl.LOCK_EX
) -> int | None:
    """Wait for one of these locks, and return its descriptor, or None if the time runs out.

    A thread waits for each. One that gets its lock too late frees it, and closes its descriptor.
    """
    # `setdefault` is atomic, so the first to call it decides: a thread, or we as time runs out.
    race: dict[str, int | None] = {}

    def contend(descriptor: int) -> None:
        fcntl.flock(descriptor, mode)
        if race.setdefault("winner", descriptor) != descriptor:
            release(descriptor)

    tasks = [loop.Task(contend, descriptor) for descriptor in descriptors]
    loop.wait(lambda: race or any(task.error for task in tasks), timeout)
    for task in tasks:
        task.check()
    return race.setdefault("winner", None)


class WaitQueue:
    """A queue of processes that wait for one thing, so that only the first need watch it.

    Each waits for the flock on the queue's file, and whoever has that is first. The kernel passes
    it on when that process leaves or dies. The queue only saves work: it grants nothing.
    """

    # The others look for themselves this often, in case the first has been suspended.
    LOOK_AHEAD = 10.0

    def __init__(self, descriptor: int) -> None:
        self.is_first = False
        self._left = loop.Semaphore()
        self._task = loop.Task(self._queue_up, descriptor)

    def _queue_up(self, descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.is_first = True
        loop.wake()
        self._left.wait()
        release(descriptor)

    def wait(self, timeout: float | None) -> None:
        """Wait until we are first, or it is time to look anyway."""
        loop.wait(lambda: self.is_first or self._task.error, loop.sooner(timeout, self.LOOK_AHEAD))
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

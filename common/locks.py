"""flock(2) locks on files, the kind that flock(1) and filelock take too."""

import fcntl
import os

from common import loop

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
    return timeout != 0 and loop.call(lambda: fcntl.flock(descriptor, mode), timeout)


def lock_any(
    descriptors: "Sequence[int]", timeout: float | None = None, mode: int = fcntl.LOCK_EX
) -> int | None:
    """Wait for one of these locks, and return its descriptor. The others close by themselves."""
    first: dict[None, int] = {}

    def contend(descriptor: int) -> None:
        fcntl.flock(descriptor, mode)
        if first.setdefault(None, descriptor) != descriptor:
            release(descriptor)

    tasks = [loop.Task(lambda each=each: contend(each)) for each in descriptors]  # type: ignore[misc]
    loop.wait(lambda: first or any(task.error for task in tasks), timeout)
    for task in tasks:
        task.check()
    winner = first.setdefault(None, -1)
    return None if winner < 0 else winner


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def release(descriptor: int) -> None:
    """Closing would not be enough: a daemon may have inherited the descriptor."""
    unlock(descriptor)
    os.close(descriptor)


def is_at(descriptor: int, path: str) -> bool:
    """Whether the file is still the one at that path. If not, its lock excludes nobody."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False

"""The record of who holds a lock file. It only informs, so no fault in it stops the job."""

import os
import time

from common.cli import exits
from common.state import directories

_SUFFIX = ".holder"
_LONGEST_RECORD = 32


def record(lock: str) -> None:
    try:
        forget(lock)  # One that was left behind may be another user's.
        descriptor = directories.open_shared(lock + _SUFFIX)
        directories.set_in_use(descriptor, True)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(b"%d\n" % os.getpid())
    except (OSError, exits.Failure):
        return


def forget(lock: str) -> None:
    try:
        os.unlink(lock + _SUFFIX)
    except OSError:
        return


def pid_and_age(lock: str) -> tuple[int, float] | None:
    """The holder's pid and how long it has held the lock; None if the holder is not a once."""
    from common.state import holders

    try:
        descriptor = os.open(lock + _SUFFIX, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb", buffering=0) as file:
            age = time.time() - os.fstat(descriptor).st_mtime
            pid = int(file.read(_LONGEST_RECORD) or b"")
    except (OSError, ValueError):
        return None
    # A once that was KILLed leaves its record behind.
    if holders.taken_by_other_than(pid, lock):
        return None
    return holders.live_holder(pid, lock), max(age, 0)

"""The record of who holds a lock file. It only informs, so no fault in it stops the job."""

import os
import time

from common.cli import exits
from common.state import directories

_SUFFIX = ".holder"
# A file of its own, as other users may read the pid.
_JOB_SUFFIX = ".command"
_LONGEST_RECORD = 32


def record(lock: str, job: list[str]) -> None:
    """`job` is the label, which may be empty, and then the command."""
    try:
        forget(lock)  # One that was left behind may be another user's.
        descriptor = directories.open_shared(lock + _SUFFIX)
        directories.set_in_use(descriptor, True)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(b"%d\n" % os.getpid())
        descriptor = os.open(lock + _JOB_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        directories.set_in_use(descriptor, True)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(os.fsencode("\0".join([str(os.getpid()), *job, ""])))
    except (OSError, exits.Failure):
        return


def forget(lock: str) -> None:
    for suffix in _JOB_SUFFIX, _SUFFIX:
        try:
            os.unlink(lock + suffix)
        except OSError:
            continue


def _read(path: str, most: int = -1) -> tuple[bytes, os.stat_result]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with open(descriptor, "rb", buffering=0) as file:
        return file.read(most) or b"", os.fstat(descriptor)


def recorded(lock: str) -> tuple[int, float] | None:
    """The pid and the age in the record, unless it is known to be left over."""
    from common.state import holders

    try:
        text, status = _read(lock + _SUFFIX, _LONGEST_RECORD)
        pid = int(text)
    except (OSError, ValueError):
        return None
    # A once that was KILLed leaves its record behind.
    if holders.taken_by_other_than(pid, lock):
        return None
    return pid, max(time.time() - status.st_mtime, 0)


def job_of(lock: str, pid: int) -> list[str]:
    """The label and the command that this pid recorded; empty if it left none that we may read."""
    try:
        fields = os.fsdecode(_read(lock + _JOB_SUFFIX)[0]).split("\0")
    except OSError:
        return []
    return fields[1:-1] if fields[0] == str(pid) else []


def pid_and_age(lock: str) -> tuple[int, float] | None:
    """The holder's pid and how long it has held the lock; None if the holder is not a once."""
    from common.state import holders

    found = recorded(lock)
    return found and (holders.live_holder(found[0], lock), found[1])

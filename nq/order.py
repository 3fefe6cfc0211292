"""Giving each new job an id after all the others, under a short lock on the directory.

The directory's note "last" holds the id last submitted and, once that job is over, its return code.
--if-ok needs it when that job's log has been moved or removed.
"""

import os
import time

from common.cli import exits
from common.jobs.jobid import LAST_MILLISECOND, JobId, is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.state import locks


class Previous:
    """The job submitted before a new one. It has a log or a return code, or neither if lost."""

    def __init__(self, name: str, log: Log | None, returncode: int | None) -> None:
        self.name = name
        self.log = log
        self.returncode = returncode

    def wait_for_returncode(self) -> int | None:
        """Wait until that job is over, and return how it ended, or None if that is unknown."""
        return self.log.wait_for_returncode() if self.log else self.returncode


def draft_name() -> str:
    """A temporary name for a log that is not yet in the queue: a dot and then an id."""
    return "." + JobId.of(time.time_ns() // 10**6, os.getpid())


def is_draft(name: str) -> bool:
    return name.startswith(".") and is_id(name[1:])


def lock(queue: Queue) -> int:
    """Lock the directory, and return the descriptor to release."""
    descriptor = os.open(".", os.O_RDONLY, dir_fd=queue.descriptor)
    locks.lock(descriptor)
    return descriptor


def last_submitted(queue: Queue) -> tuple[str, int | None]:
    """The id last submitted, or "" if there is none, and its return code if it is over."""
    name, _, returncode = queue.read_note("last").partition(" ")
    if not is_id(name):
        return "", None
    return name, int(returncode) if returncode.removeprefix("-").isdecimal() else None


def publish(queue: Queue, draft: str) -> tuple[JobId, Previous | None, list[str]]:
    """Add the job to the queue, by renaming its locked draft to an id after every other.

    The caller holds the lock. Returns the id, the job before it, and the names that were there.
    """
    listing = queue.listing()
    newest = queue.newest(listing)
    # Later than the newest log even within one millisecond, or with the clock set back.
    earliest = JobId(newest.name).milliseconds + 1 if newest else 0
    stamp = max(time.time_ns() // 10**6, earliest)
    if newest and stamp > LAST_MILLISECOND:
        raise exits.Failure(f"no id can follow this one; remove it: '{newest.name}'")
    name = JobId.of(stamp, os.getpid())
    previous = _previous(queue, newest)
    os.rename(draft, name, src_dir_fd=queue.descriptor, dst_dir_fd=queue.descriptor)
    queue.write_note("last", name)
    return name, previous, listing


def _previous(queue: Queue, newest: Log | None) -> Previous | None:
    noted, returncode = last_submitted(queue)
    if newest and (newest.name > noted or (newest.name == noted and returncode is None)):
        return Previous(newest.name, newest, None)
    if newest:
        newest.close()
    return Previous(noted, None, returncode) if noted else None


def record_returncode(queue: Queue, name: str, returncode: int) -> None:
    """Add the return code to the note "last", unless a later job has been submitted."""
    held = lock(queue)
    try:
        if last_submitted(queue)[0] == name:
            queue.write_note("last", f"{name} {returncode}")
    finally:
        locks.release(held)

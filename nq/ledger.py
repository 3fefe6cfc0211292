"""The order of jobs. It changes only under a short lock on the directory.

A note names the last job submitted and, once it is over, its ending. --if-ok needs that when the
log is gone.
"""

import os
import time

from common.cli import exits
from common.jobs.jobid import LAST_MILLISECOND, JobId, is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.state import locks


class Previous:
    """The job before a new one: its log if that is still there, else how it ended if known."""

    def __init__(self, name: str, log: Log | None, ending: int | None) -> None:
        self.name = name
        self.log = log
        self.ending = ending


def draft_name() -> str:
    """For a log that is not yet in the queue: an id behind a dot."""
    return "." + JobId.of(time.time_ns() // 10**6, os.getpid())


def is_draft(name: str) -> bool:
    return name.startswith(".") and is_id(name[1:])


def _lock(queue: Queue) -> int:
    descriptor = os.open(".", os.O_RDONLY, dir_fd=queue.descriptor)
    locks.lock(descriptor)
    return descriptor


def last_submitted(queue: Queue) -> tuple[str, int | None]:
    name, _, ending = queue.read_note("last").partition(" ")
    if not is_id(name):
        return "", None
    return name, int(ending) if ending.removeprefix("-").isdecimal() else None


def publish(queue: Queue, draft: str) -> tuple[JobId, Previous | None, list[str]]:
    """Give the locked draft a name after every other. Also returns what the directory held."""
    lock = _lock(queue)
    try:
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
    finally:
        locks.release(lock)


def _previous(queue: Queue, newest: Log | None) -> Previous | None:
    noted, ending = last_submitted(queue)
    if newest and (newest.name > noted or (newest.name == noted and ending is None)):
        return Previous(newest.name, newest, None)
    if newest:
        newest.close()
    return Previous(noted, None, ending) if noted else None


def record_ending(queue: Queue, name: str, ending: int) -> None:
    lock = _lock(queue)
    try:
        if last_submitted(queue)[0] == name:
            queue.write_note("last", f"{name} {ending}")
    finally:
        locks.release(lock)

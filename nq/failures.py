"""Which finished jobs count as failed: those that failed, or were killed, lost or skipped.

A job that has been rerun no longer counts. Nor does one in NQFAILDIR, once `nq -w --status` has
reported it, though it can still be rerun.
"""

import os

from common.jobs import joblog, notes
from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def in_queue(queue: Queue) -> "Iterator[Log]":
    """The logs in the queue that ended badly, oldest first. Each is open until the next is read."""
    after_lost = False
    for log in filter(None, map(queue.open, queue.ids())):
        try:
            if not log.is_unfinished():
                returncode = log.wait_for_returncode(after_lost)
                after_lost = after_lost or returncode is None
                if returncode != 0:
                    yield log
        finally:
            log.close()


def moved_away(queue: Queue) -> "Iterator[Log]":
    """Likewise for NQFAILDIR, which other queues may share. C nq's logs name no queue."""
    archive = os.environ.get("NQFAILDIR", "")
    try:
        if queue.is_missing or os.path.samestat(os.stat(archive), os.fstat(queue.descriptor)):
            return
        names = sorted(filter(is_id, os.listdir(archive)))
    except OSError:
        return
    ours = ("", queue.identity())
    for log in filter(None, (joblog.open_log(f"{archive}/{name}") for name in names)):
        try:
            if notes.read(log, "queue") in ours and log.returncode() != 0:
                yield log
        finally:
            log.close()


def not_rerun(queue: Queue) -> list[str]:
    """The ids of all the failures that have not been rerun, reported or not, oldest first."""
    # Logs move from the first place to the second, so none is missed in this order.
    places = (in_queue(queue), moved_away(queue))
    return sorted({log.name for logs in places for log in logs if not notes.read(log, "rerun")})


def any_before(queue: Queue, job_id: str) -> str:
    """The id of an earlier job that counts as failed for this one, or "" if there is none."""

    def counts(log: Log) -> bool:
        # A rerun that comes after this job has mended nothing yet.
        return log.name < job_id and not "" < notes.read(log, "rerun") <= job_id

    for log in in_queue(queue):
        if counts(log):
            return log.name
    for log in moved_away(queue):
        if counts(log) and not notes.read(log, "reported"):
            return log.name
    return ""


def latest_run(queue: Queue, typed: str) -> str:
    """The id of the job that last ran this one again, or else `typed` itself."""
    while log := queue.locate(typed):
        successor = notes.read(log, "rerun")
        log.close()
        if not is_id(successor) or successor <= log.name:
            break
        typed = successor
    return typed


def mark_reported(queue: Queue, names: list[str]) -> None:
    reported = set(map(os.path.basename, names))
    for log in moved_away(queue):
        if log.name in reported:
            notes.write(log, "reported", "yes")

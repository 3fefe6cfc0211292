"""Whose turn it is. The caller holds the lock on the queue's directory.

Jobs are ranked by id, but one queued with --first ranks before those of ours that wait. A job
starts when the queue is not paused, and fewer than its limit of those before it are unfinished.

A waiting job keeps a marker file flocked. One that cannot start before some other waiting job does
parks on that one's marker, so only the head of the line is awake.
"""

import os

from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.state import locks
from nq import controls
from nq.state import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

MARKER = ".nq-wait-"
# For --first: the id that it ranks just after, and minus the time at which it was asked for.
Urgency = tuple[str, int]


class Obstacle:
    """Why a job cannot start: a lock to park on, or else the jobs of which one must end."""

    def __init__(self, park_on: int | None = None, blockers: list[str] | None = None) -> None:
        self.park_on = park_on
        self.blockers = blockers or []


def find_obstacle(job: Job, listing: list[str]) -> Obstacle | None:
    queue = job.queue
    if awaited := _unfinished_prerequisite(job, listing):
        return Obstacle(park_on=awaited.descriptor)
    urgent, jobs_set = _read_urgent(queue), controls.jobs_set(queue)
    blockers = []
    for log in _ranked_before(job, listing, urgent):
        is_waiting = not log.is_marked_running()
        log.close()
        if is_waiting and (marker := open_marker(queue, log.name)):
            limit = os.read(marker.descriptor, 16)
            # One with a lower -j of its own, or with a condition, may be passed.
            if log.name in urgent or (limit.isdigit() and int(limit) >= job.max_jobs):
                return Obstacle(park_on=marker.descriptor)
            marker.close()
        blockers.append(log.name)
    if jobs_set or job.id in urgent:
        blockers += [name for name in _read_slots(queue) if name and name not in blockers]
    limit_in_force = jobs_set or job.max_jobs
    if len(blockers) >= limit_in_force:
        return Obstacle(blockers=blockers[:limit_in_force])
    return Obstacle() if controls.is_paused(queue) else None


def _unfinished_prerequisite(job: Job, listing: list[str]) -> Log | None:
    if job.needs_all_ok:
        return next(job.queue.unfinished(listing, before=job.id), None)
    log = job.prerequisite.log if job.prerequisite else None
    return Log(log.path, os.dup(log.descriptor)) if log and log.is_unfinished() else None


def _ranked_before(job: Job, listing: list[str], urgent: dict[str, Urgency]) -> "Iterator[Log]":
    """Open the unfinished jobs that rank before this one, near ones first."""
    queue = job.queue
    # An ordinary job ranks just before the urgent ones that follow its id.
    rank = (*urgent[job.id], job.id) if job.id in urgent else (job.id, -(2**63), "")
    ranks = sorted(((*urgency, name) for name, urgency in urgent.items()), reverse=True)
    sooner = _open_unfinished(queue, [each[2] for each in ranks if each < rank])
    if job.id in urgent:
        yield from sooner
    for log in queue.unfinished(listing, before=f"{rank[0]} " if job.id in urgent else job.id):
        if log.name in urgent:
            log.close()
        else:
            yield log
    yield from sooner


def _open_unfinished(queue: Queue, names: list[str]) -> "Iterator[Log]":
    for log in filter(None, map(queue.open, names)):
        if log.is_unfinished():
            yield log
        else:
            log.close()


def _is_unfinished(queue: Queue, name: str) -> bool:
    if log := next(_open_unfinished(queue, [name]), None):
        log.close()
    return log is not None


def open_marker(queue: Queue, job_id: str) -> Log | None:
    """The marker of a job of ours, if that job still waits."""
    return next(_open_unfinished(queue, [MARKER + job_id]), None)


def mark_waiting(job: Job) -> None:
    """Without a marker, as on a full disk, others treat the job as one of C nq's."""
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    try:
        job.waiting_lock = os.open(MARKER + job.id, flags, 0o666, dir_fd=job.queue.descriptor)
        locks.try_lock(job.waiting_lock)
        has_condition = job.prerequisite or job.needs_all_ok
        os.write(job.waiting_lock, b"%d" % (0 if has_condition else job.max_jobs))
    except OSError:
        return


def remove_marker(queue: Queue, job_id: str) -> None:
    try:
        os.unlink(MARKER + job_id, dir_fd=queue.descriptor)
    except OSError:
        return


def _read_slots(queue: Queue) -> list[str]:
    """The running job in each slot, or "" where it is free."""
    names = queue.read_note("slots").split()
    return [name if is_id(name) and _is_unfinished(queue, name) else "" for name in names]


def take_slot(job: Job) -> int:
    slots = [*_read_slots(job.queue), ""]
    slots[free := slots.index("")] = job.id
    job.queue.write_note("slots", " ".join(name or "-" for name in slots).rstrip("- "))
    return free + 1


def _read_urgent(queue: Queue) -> dict[str, Urgency]:
    rows = (entry.split("/") for entry in queue.read_note("urgent").split())
    return {row[0]: (row[1], -int(row[2])) for row in rows if len(row) == 3 and row[2].isdecimal()}


def make_urgent(job: Job, listing: list[str], asked_at: int) -> None:
    """Rank the job before all of ours that wait. It cannot pass others, which would not yield."""
    queue, after = job.queue, ""
    entries, names = queue.read_note("urgent").split(), set(listing)
    slots = _read_slots(queue)
    for log in queue.unfinished(listing):
        log.close()
        if MARKER + log.name not in names and log.name not in slots:
            after = log.name
            break
    while entries and not _is_unfinished(queue, entries[0].partition("/")[0]):
        del entries[0]
    queue.write_note("urgent", " ".join([*entries, f"{job.id}/{after}/{asked_at}"]))

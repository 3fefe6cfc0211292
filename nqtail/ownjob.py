"""What nqtail must leave alone when it runs inside a job of the queue that it shows."""

import os

from runutils.common.jobs.records import Job, Record


def is_ours(job: Job) -> bool:
    """Whether we run inside that job, so that what we print may end up in its log.

    Any one sign will do, as a wrapper may drop the environment, start a session or add a pipe.
    """
    if job.state != "running":
        return False
    if job.id == os.environ.get("NQJOBID") or (job.pid and job.pid == os.getsid(0)):
        return True
    if (log := job.open_log()) is None:
        return False
    with open(log, "rb", buffering=0):
        return any(os.path.sameopenfile(log, stream) for stream in (1, 2))


def may_follow_us(job: Job) -> bool:
    """Whether it is another nqtail. Two that printed each other's logs would never end either."""
    words = (word for argument in job.record.command for word in argument.split())
    return not job.is_over and any(os.path.basename(word) == "nqtail" for word in words)


def without_those_held_up(jobs: list[Job]) -> list[Job]:
    """Drop the first job that waits for all others to end, and those that wait behind it."""
    kept, is_held_up = [], False
    for job in jobs:
        waits = job.state == "queued"
        is_held_up = is_held_up or (waits and _waits_for_all(job.record))
        if not (waits and is_held_up):
            kept.append(job)
    return kept


def _waits_for_all(record: Record) -> bool:
    if record.settings.keys() & {"if-ok", "if-all-ok"} or "jobs" not in record.settings:
        return True
    return str(record.queue.jobs_set() or record.settings["jobs"]) == "1"

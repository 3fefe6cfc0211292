"""nq --clean: removing what finished jobs, or a killed nq, left behind.

Logs go first, then records, and then the environments that no record needs. So a --clean that is
interrupted leaves no log without its record, which would pass for a job of C nq. A record that must
stay, as for a list with one failed line, gets a `forget` event for each job that is cleaned.
"""

import os
import stat
import time

from runutils.common.cli import messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs import foreign, jobid, joblog
from runutils.common.jobs.history import History
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, Job, Record
from runutils.nq.running import environments, retention

# A new log is locked just after it is created under its temporary name. One that still has that
# name and no lock after this many seconds was left by an nq that was killed.
DRAFT_LIFETIME = 60


def run(queue: Queue, arguments: Arguments) -> int:
    everything = arguments.one_of("--all", "--keep-failed") == "--all"
    if queue.is_missing:
        return 0
    history = History(queue)
    history.scan()
    if history.records and queue.state < 0:
        with queue:
            queue.make_state()  # Once C nq's logs are gone, nothing else shows that it is a queue.
    failed = set(history.failures())
    may_remove_any = _may_remove_any_log(queue)
    wanted: set[str] = set()
    forgotten: set[Job] = set()
    for record in history.records.values():
        if not may_remove_any and record.owner != os.geteuid():
            wanted.add(record.name)
            failed.difference_update(record.jobs)
            continue
        if _is_wanted(history, record, everything):
            wanted.add(record.name)
        for job in record.jobs:
            if job.is_over and (everything or job not in failed):
                _remove_log(history, job)
                forgotten.add(job)
    for record in retention.drop_all_but(history, wanted):
        numbers = [job.number for job in record.jobs if job in forgotten and not job.is_forgotten]
        record.add_events("forget", numbers)
    _remove_environments(history, forgotten)
    _remove_leftovers(queue, history.listing)
    if failed and not (arguments.has("--quiet") or arguments.has("--keep-failed")):
        _tell_of_failures(len(failed), are_removed=everything)
    return 0


def _may_remove_any_log(queue: Queue) -> bool:
    """In a sticky directory, only root and the directory's owner may remove others' files."""
    directory = os.fstat(queue.descriptor)
    return not directory.st_mode & stat.S_ISVTX or os.geteuid() in (0, directory.st_uid)


def _is_wanted(history: History, record: Record, everything: bool) -> bool:
    """Whether the record has an unfinished job or, without --all, tells of a failure."""
    if any(not job.is_over for job in record.jobs):
        return True
    if everything:
        return False
    # A failure whose rerun failed too may still be another job's prerequisite.
    return record.is_cut_short or any(history.latest(job).state in FAILURES for job in record.jobs)


def _tell_of_failures(count: int, are_removed: bool) -> None:
    jobs = "1 job that counts" if count == 1 else f"{count} jobs that count"
    if are_removed:
        messages.say(f"removed {jobs} as failed")
    else:
        messages.say(f"kept {jobs} as failed (--clean --all removes those too)")


def _remove_log(history: History, job: Job) -> None:
    """A log of C nq in NQFAILDIR stays there, and is claimed so that it stops counting."""
    if job.id in history.listing:
        history.queue.remove(job.id)
        messages.log(f"removed {job.id}")
        for note in history.listing.intersection(f".{job.id}.{each}" for each in foreign.NOTES):
            history.queue.remove(note)
    elif isinstance(job.record, foreign.ForeignRecord) and job.record.place:
        joblog.claim(job.record.place, job.id)


def _remove_environments(history: History, forgotten: set[Job]) -> None:
    """Keep only those of the jobs that are still known, which a rerun may need."""
    with history.queue:
        history.scan()  # Jobs may have been queued meanwhile.
        needed = set()
        for record in history.records.values():
            known = (job for job in record.jobs if not job.is_forgotten and job not in forgotten)
            if record.is_alive or any(known):
                needed.add(record.settings.get("environment", ""))
        environments.delete_all_but(history.queue, needed)


def _remove_leftovers(queue: Queue, names: set[str]) -> None:
    """Remove the file of each list whose runner is dead, and each draft that never became a log."""
    for name in names:
        if jobid.is_list(name) and jobid.is_id(name):
            with queue:  # A new one is locked under that lock.
                if not queue.is_locked(name):
                    queue.remove(name)
        elif name.startswith(".") and jobid.is_id(name[1:]) and _is_abandoned(queue, name):
            queue.remove(name)


def _is_abandoned(queue: Queue, draft: str) -> bool:
    if (file := queue.open(draft)) is None:
        return False
    age = time.time() - os.fstat(file).st_mtime
    os.close(file)
    return age > DRAFT_LIFETIME and not queue.is_locked(draft)

"""nq --clean: removing what finished jobs, or a killed nq, left behind."""

import os
import stat
import time

from runutils.common.cli import messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs import foreign, jobid, joblog
from runutils.common.jobs.history import History
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, Job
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
    wanted: set[str] = set()
    forgotten: set[Job] = set()
    directory = os.fstat(queue.descriptor)
    is_restricted = directory.st_mode & stat.S_ISVTX and os.geteuid() not in (0, directory.st_uid)
    for record in history.records.values():
        if is_restricted and record.owner != os.geteuid():
            wanted.add(record.name)  # It is another user's, whose logs we may not remove.
            failed.difference_update(record.jobs)
            continue
        if record.is_cut_short and not everything:
            wanted.add(record.name)
        for job in record.jobs:
            # A failure whose rerun failed too may still be another job's prerequisite.
            if not job.is_over or (not everything and history.latest(job).state in FAILURES):
                wanted.add(record.name)
            if job.is_over and (everything or job not in failed):
                _remove_log(history, job)
                forgotten.add(job)
    for record in retention.drop_all_but(history, wanted):
        numbers = [job.number for job in record.jobs if job in forgotten and not job.is_forgotten]
        record.add_events("forget", numbers)
    _remove_environments(history, forgotten)
    _remove_leftovers(queue, history.listing)
    if failed and not (arguments.has("--quiet") or arguments.has("--keep-failed")):
        count = "1 job that counts" if len(failed) == 1 else f"{len(failed)} jobs that count"
        cure = "" if everything else " (--clean --all removes those too)"
        messages.say(f"{'removed' if everything else 'kept'} {count} as failed{cure}")
    return 0


def _remove_log(history: History, job: Job) -> None:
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
    for name in names:
        if jobid.is_list(name) and jobid.is_id(name):
            with queue:  # A new one is locked under that lock.
                if not queue.is_locked(name):
                    queue.remove(name)
        elif name[0] == "." and jobid.is_id(name[1:]) and (draft := queue.open(name)) is not None:
            age = time.time() - os.fstat(draft).st_mtime
            os.close(draft)
            if age > DRAFT_LIFETIME and not queue.is_locked(name):
                queue.remove(name)

"""Removing the records that nothing needs any more.

The caller says which records it wants, from a history that it read without the queue's lock. Under
that lock we also keep these:

- the records that were made since;
- those of unfinished jobs, and of the jobs that their --if-ok needs;
- the rerun of any job that is kept, as without it the old failure would count again.

The others are removed oldest first, so a crash never leaves a failure without its rerun.
"""

from runutils.common.jobs import jobid, records
from runutils.common.jobs.history import History
from runutils.common.jobs.queuedir import STATE, Queue
from runutils.common.jobs.records import Record

# How long a single job's success is remembered once its log is gone, in milliseconds.
REMEMBERED = 7 * 86400 * 1000


def drop_old_successes(queue: Queue) -> None:
    """Forget the single jobs that succeeded over a week ago, and whose logs have left the queue.

    Without this, a queue whose jobs use -c or NQDONEDIR would grow for ever. A list stays until
    --clean, as --skip-done needs its successes.
    """
    history = History(queue)
    history.scan()
    wanted = {job.record.name for job in history.each_job()}
    oldest_remembered = records.now() - REMEMBERED
    for record in history.records.values():
        if record.is_list or any(job.ended > oldest_remembered for job in record.jobs):
            wanted.add(record.name)
    drop_all_but(history, wanted)


def drop_all_but(history: History, wanted: set[str]) -> list[Record]:
    """Remove the other records, if nothing needs them. Returns those that are left."""
    with history.queue:
        made_since = history.scan()
        kept = wanted | {record.name for record in made_since}
        for record in history.records.values():
            if record.is_alive:
                kept.add(record.name)
                if needed := record.settings.get("if-ok"):
                    kept.add(jobid.record_of(needed))
        for name, record in history.records.items():
            if _reruns_any_of(record, kept):
                kept.add(name)
            if name not in kept and history.queue.has_state(name):
                history.queue.remove(f"{STATE}/{name}")
    return [record for name, record in history.records.items() if name in kept]


def _reruns_any_of(record: Record, names: set[str]) -> bool:
    """Whether one of its jobs is the rerun of a job in the records with these names."""
    old_ids = {job.reruns for job in record.jobs if job.reruns}
    # A line whose record is gone is known by its log alone, and then under its own id.
    return any(old_id in names or jobid.record_of(old_id) in names for old_id in old_ids)

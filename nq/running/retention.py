"""Removing the records that nothing needs any more."""

from runutils.common.jobs import jobid, records
from runutils.common.jobs.history import History
from runutils.common.jobs.queuedir import STATE, Queue
from runutils.common.jobs.records import Record

# How long a single job's success is remembered once its log is gone, in milliseconds.
REMEMBERED = 7 * 86400 * 1000


def drop_old_successes(queue: Queue) -> None:
    """Without this, a queue whose jobs use -c or NQDONEDIR would grow for ever.

    A list stays until --clean, as --skip-done needs its successes.
    """
    history = History(queue)
    history.scan()
    wanted, before = {job.record.name for job in history.jobs()}, records.now() - REMEMBERED
    for record in history.records.values():
        if record.is_list or any(job.ended > before for job in record.jobs):
            wanted.add(record.name)
    drop_all_but(history, wanted)


def drop_all_but(history: History, wanted: set[str]) -> list[Record]:
    """Remove the other records, if nothing needs them. Returns those that are left."""
    with history.queue:
        kept = wanted | {record.name for record in history.scan()}
        for record in history.records.values():
            if record.is_alive:
                kept.update((record.name, jobid.split(record.settings.get("if-ok", ""))[0]))
        for name, record in history.records.items():
            # Without the record of its rerun, an old failure would count again.
            earlier = {job.reruns for job in record.jobs if job.reruns}
            if any(each in kept or jobid.split(each)[0] in kept for each in earlier):
                kept.add(name)
            if name not in kept and history.queue.has_state(name):
                history.queue.remove(f"{STATE}/{name}")
    return [record for name, record in history.records.items() if name in kept]

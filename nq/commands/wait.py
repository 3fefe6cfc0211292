"""nq -w and -t: waiting for jobs, however many, and reporting how they ended."""

import os
import time

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs import joblog
from runutils.common.jobs.history import History, hold_logs, typed_ids
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, Job, Record
from runutils.common.jobs.watch import Watch
from runutils.nq.running.schedule import Schedule


def unfinished(queue: Queue) -> list[str]:
    schedule = Schedule(queue)
    schedule.discover()
    return schedule.unfinished()


def run(queue: Queue, arguments: Arguments) -> int:
    history, ids, quiet = History(queue), typed_ids(arguments), arguments.has("--quiet")
    if arguments.has("--status"):
        return _wait_for_status(history, ids, quiet)
    if arguments.has("--test"):
        is_busy = any(found and not found.is_over for found in map(history.find, ids))
        return int(is_busy if ids else bool(unfinished(queue)))
    _wait(history, ids or unfinished(queue), quiet)
    return 0


def _wait(history: History, ids: list[str], quiet: bool) -> None:
    status = None
    if ids and not quiet and not messages.is_verbose() and os.isatty(2):
        from runutils.common.streams.status import Status

        # It counts on a thread, and so from records of its own.
        chosen, began = list(filter(None, map(History(history.queue).find, ids))), time.monotonic()
        status = Status(2)
        status.follow(lambda: _progress(history.queue, chosen, time.monotonic() - began))
    try:
        for typed in ids:
            if found := history.find(typed):
                _wait_for(found, typed)
    finally:
        if status:
            status.close()


def _progress(queue: Queue, chosen: list[Record | Job], seconds: float) -> str:
    from runutils.common.cli import durations

    for record in {found.record for found in chosen if found.record.is_alive}:
        record.refresh()
    states = [job.state for found in chosen for job in found.jobs]
    running = states.count("running")
    finished = len(states) - states.count("queued") - running
    parts = [f"{finished}/{len(states)} finished", f"{running} running"]
    if failed := sum(map(states.count, FAILURES)):
        parts.append(f"{failed} failed")
    if queue.is_paused():
        parts.append("paused")
    return f"nq: {', '.join(parts)}, {durations.show(int(seconds))}"


def _wait_for(found: Record | Job, typed: str) -> None:
    (record := found.record).refresh()
    if not found.is_over:
        own, our_pids = os.environ.get("NQJOBID"), (0, os.getsid(0))
        if any(job.id == own and job.pid in our_pids and not job.is_over for job in found.jobs):
            raise exits.Failure(f"a job cannot wait for itself: '{own}'")
        messages.log(f"waiting for {typed}")
    if isinstance(found, Job):  # A line has no log to wait on until it starts.
        watch = Watch(record.queue, writes=True)
        while found.state == "queued":
            watch.wait([record.name])
            record.refresh()
        watch.close()
    elif record.is_list:
        joblog.wait(record.queue.open(record.name))
        record.refresh()
    for job in found.jobs:
        if len(found.jobs) == 1 or not job.is_over:
            joblog.wait(job.open_log())
    record.refresh()
    record.await_status()


def _wait_for_status(history: History, ids: list[str], quiet: bool) -> int:
    """Wait for the jobs, and return the status of the first that failed, or 0."""
    if history.queue.is_missing and not ids:
        raise exits.Failure(f"no such directory: '{history.queue.path}'")
    history.scan()
    chosen = {typed: history.get(typed) for typed in ids or list(history.records)}
    pending = [typed for typed, found in chosen.items() if not found.is_over]
    hold_logs([chosen[typed].jobs[0] for typed in pending if not chosen[typed].record.is_list])
    # A job's outcome is that of its last rerun, which may be queued while we wait.
    while True:
        if pending:
            _wait(history, pending, quiet)
            history.scan()
        jobs = [history.latest(job) for found in chosen.values() for job in found.jobs]
        if not (pending := [job.id for job in jobs if not job.is_over]):
            break
    for job in jobs:
        job.record.await_status()
        if job.counts_as in FAILURES and (ids or not job.is_forgotten):
            if job.returncode is None:
                raise exits.Failure(f"the job was lost, and has no status: '{job.id}'")
            return exits.status_of(job.returncode)
    for found in chosen.values():
        if isinstance(found, Record) and found.is_cut_short:
            raise exits.Failure(
                f"the queueing of a list was cut short after {len(found.jobs)} lines:"
                f" '{found.name}' (nq --clean --all forgets that)"
            )
    return 0

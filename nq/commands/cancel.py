"""nq -k: cancelling jobs, without ever signalling a process that has reused a job's pid.

Under the queue's lock, so that nothing starts meanwhile, the cancellation goes into each record and
the single jobs that wait get TERM. A waiting line needs no more than the record. Then the running
jobs are ended, and we wait until their ends are recorded. On a full disk they are ended all the
same, as one of them may be what fills it.
"""

import os
from contextlib import suppress
from functools import cache

from runutils.common.cli import exits
from runutils.common.cli.options import Arguments
from runutils.common.jobs import joblog, records
from runutils.common.jobs.history import History, Selection, typed_ids
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import Job, Record
from runutils.common.process import loop
from runutils.common.process.tree import Tree
from runutils.common.system import locks, proc, processes, signals
from runutils.common.system.signals import signal
from runutils.nq.commands.wait import unfinished

GRACE = 5.0
# How much before or after the record's time ps may say that a job's process started, in seconds.
# It is forked before it gets the queue's lock, and ps knows only whole seconds.
_EARLIEST, _LATEST = -30.0, 2.0
_start_times = cache(processes.start_times)


def run(queue: Queue, arguments: Arguments) -> int:
    if bool(ids := typed_ids(arguments, queue)) == arguments.has("--all"):
        raise exits.Failure("--kill takes either job ids or --all")
    if queue.is_missing:
        if not ids or not os.path.isdir(place := os.path.dirname(ids[0])):
            return 0
        queue = Queue(os.open(place, os.O_RDONLY), place)
    with queue:
        chosen = _by_record(queue, ids or unfinished(queue))
        jobs = [job for record, named in chosen.items() for job in _note_cancelled(record, named)]
        # Those that wait come first, and the newest of them, as C nq's jobs take no such lock.
        jobs.sort(key=lambda job: (job.has_started, -job.queued))
        pids = {pid: job for job in jobs if (pid := _pid_of(job))}
        for pid, job in pids.items():
            if not job.has_started:
                signals.send(pid, signal.SIGTERM)
    for record in chosen:
        record.queue.announce_cancellation()
    if pids:
        tree = Tree(*pids, leads_session=True)
        tree.end(signals.DEFAULT_SEQUENCE, GRACE, lambda sig: _send(pids, sig), waits_for_all=False)
    _wait_for_jobs(jobs)
    for record in chosen:
        _wait_for_record(record)
    return 0


def _by_record(queue: Queue, ids: list[str]) -> dict[Record, list[Selection]]:
    """What the ids name. Unknown ones are passed over."""
    history = History(queue)
    chosen: dict[Record, list[Selection]] = {}
    for typed in ids:
        if found := history.find(typed):
            chosen.setdefault(found.record, []).append(found)
    return chosen


def _note_cancelled(record: Record, named: list[Selection]) -> list[Job]:
    """Add it to the record, which is all that a waiting line needs. Returns the other jobs."""
    jobs = {job: None for found in named for job in found.jobs if not job.is_over}
    is_whole = record.is_list and record.is_alive and any(not found.line for found in named)
    record.add_events("cancel", [records.ALL] if is_whole else [job.number for job in jobs])
    return [job for job in jobs if not job.is_over]


def _send(pids: dict[int, Job], number: int) -> None:
    for pid in pids:
        # A job of C nq that is still waiting leads no group.
        target = -pid
        with suppress(OSError):
            if os.getpgid(pid) != pid:
                target = pid
        signals.send(target, number)


def _wait_for_jobs(jobs: list[Job]) -> None:
    """Raise unless each is soon over."""
    deadline = loop.deadline_after(GRACE)
    for job in jobs:
        still_waits = job.record.is_list and not job.has_started
        if still_waits or not joblog.wait(job.open_log(), loop.remaining(deadline)):
            raise exits.Failure(f"{_why_not_over(job)}: '{job.record.name}'")


def _why_not_over(job: Job) -> str:
    queue = job.record.queue
    may_write = os.access(job.record.name, os.W_OK, dir_fd=queue.state)
    if may_write and (not job.is_cancelled or os.fstatvfs(queue.state).f_bavail == 0):
        return "cannot record the cancellation; make room on the disk, and try again"
    return "cannot cancel, as another user or host holds its lock"


def _wait_for_record(record: Record) -> None:
    """Wait for the last statuses, and for a runner that has nothing left to do."""
    record.refresh()
    record.await_status()
    if record.is_list and not record.may_grow and all(job.is_over for job in record.jobs):
        joblog.wait(record.queue.open(record.name), GRACE)


def _pid_of(job: Job) -> int | None:
    """The job's pid, if that process is seen to belong to it."""
    if not 1 < job.pid < 2**31 or (log := job.open_log()) is None:
        return None
    file, is_locked = os.fstat(log), joblog.is_locked(log)
    os.close(log)
    if not is_locked:
        return None
    is_ours = _has_log(job.pid, file) if proc.is_mounted() else _matches_in_ps(job)
    return job.pid if is_ours else None


def _has_log(pid: int, log: os.stat_result) -> bool:
    if locks.writes_to(pid, log):
        return True
    # The job may have closed the log, or exited; then its parent or a child holds the lock.
    relatives = [proc.parent_of(pid), *processes.in_session(pid)]
    return any(locks.writes_to(relative, log) for relative in relatives)


def _matches_in_ps(job: Job) -> bool:
    """Whether the process started when the job's did, or one of its session has the job's id."""
    forked = (job.started if job.record.is_list else job.queued) / 1000
    if (started := _start_times().get(job.pid)) and _EARLIEST <= started - forked <= _LATEST:
        return True
    members = processes.in_session(job.pid)
    return any(processes.shows_variable(member, "NQJOBID", job.id) for member in members)

"""nq -w and -t: waiting for jobs, however many, and reporting how they ended."""

import os

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs import jobid, joblog
from runutils.common.jobs.history import History, Selection, archived_names, hold_logs, typed_ids
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, Job
from runutils.common.jobs.watch import Watch
from runutils.nq.running.schedule import Schedule


def unfinished(queue: Queue) -> list[str]:
    schedule = Schedule(queue)
    schedule.discover()
    return schedule.unfinished()


def run(queue: Queue, arguments: Arguments) -> int:
    history, ids = History(queue), list(dict.fromkeys(typed_ids(arguments, queue)))
    if arguments.has("--test"):
        return 1 if _is_any_unfinished(history, ids) else 0
    is_watched = os.isatty(2) and not arguments.has("--quiet")
    if arguments.has("--status"):
        chosen = _wait_for_outcomes(history, ids, is_watched)
    else:
        _wait(history, ids or unfinished(queue), is_watched)
    if is_watched:
        from runutils.nq.commands.progress import report_failures

        report_failures(queue, ids, arguments)
    return _status_of(history, chosen, are_named=bool(ids)) if arguments.has("--status") else 0


def _is_any_unfinished(history: History, ids: list[str]) -> bool:
    if not ids:
        return bool(unfinished(history.queue))
    return any(found and not found.is_over for found in map(history.find, ids))


def _wait(history: History, ids: list[str], is_watched: bool) -> None:
    """Wait until the jobs are over, and their logs are complete and put away."""
    chosen = {typed: found for typed in ids if (found := history.find(typed))}
    for typed, found in chosen.items():
        if not found.is_over:
            _refuse_own_job(found)
            messages.log(f"waiting for {typed}")
    status = None
    if chosen and is_watched and not messages.is_verbose():
        from runutils.nq.commands.progress import show_progress

        status = show_progress(history.queue, ids)
    try:
        _wait_for_starts([found.line for found in chosen.values() if found.line])
        for found in chosen.values():
            _wait_for_logs(found)
        for record in {found.record for found in chosen.values()}:
            record.refresh()
            record.await_status()
    finally:
        if status:
            status.close()


def _refuse_own_job(found: Selection) -> None:
    if not (own := os.environ.get("NQJOBID")):
        return
    our_pids = 0, os.getsid(0)
    if any(job.id == own and job.pid in our_pids and not job.is_over for job in found.jobs):
        raise exits.Failure(f"a job cannot wait for itself: '{own}'")


def _wait_for_starts(lines: list[Job]) -> None:
    """A line has no log to wait on until it starts. A watch costs threads, so lines share one."""
    by_queue: dict[Queue, list[Job]] = {}
    for line in lines:
        by_queue.setdefault(line.record.queue, []).append(line)
    for queue, its_lines in by_queue.items():
        watch = Watch(queue, writes=True)
        for line in its_lines:
            if line.state == "queued":
                line.record.refresh()
            while line.state == "queued":
                watch.wait([line.record.name])
                line.record.refresh()
        watch.close()


def _wait_for_logs(found: Selection) -> None:
    record, jobs = found.record, found.jobs
    if record.is_list and not found.line:
        joblog.wait(record.queue.open(record.name))
        record.refresh()
        jobs = [Job(record, number) for number in record.orphans]
    for job in jobs:
        if job.may_have_log:
            joblog.wait(job.open_log())


def _wait_for_outcomes(history: History, ids: list[str], is_watched: bool) -> list[Selection]:
    """Wait for the jobs and for their reruns, which may be queued while we wait."""
    history.scan()
    if not ids:
        _require_queue(history)
    chosen = {typed: history.get(typed) for typed in ids or list(history.records)}
    pending = [typed for typed, found in chosen.items() if not found.is_over]
    hold_logs([chosen[typed].jobs[0] for typed in pending if not chosen[typed].record.is_list])
    while True:
        if pending:
            _wait(history, pending, is_watched)
            history.scan()
        latest = (history.latest(job) for found in chosen.values() for job in found.jobs)
        if not (pending := [job.id for job in latest if not job.is_over]):
            return list(chosen.values())


def _require_queue(history: History) -> None:
    """Where nothing was ever queued, a status of 0 would hide a wrong directory."""
    queue = history.queue
    if queue.is_missing:
        raise exits.Failure(f"no such directory: '{queue.path}'")
    if queue.state >= 0 or history.records:
        return
    # C nq leaves nothing in a queue whose logs have all moved to NQDONEDIR.
    if queue.path == "." or not any(map(jobid.pid, archived_names("NQDONEDIR"))):
        raise exits.Failure(f"no job was ever queued here: '{queue.path}' (see --dir)")


def _status_of(history: History, chosen: list[Selection], are_named: bool) -> int:
    """The status of the first job whose last run failed, or 0."""
    for job in (history.latest(job) for found in chosen for job in found.jobs):
        job.record.await_status()
        if job.counts_as in FAILURES and (are_named or not job.is_forgotten):
            if job.returncode is None:
                raise exits.Failure(f"the job was lost, and has no status: '{job.id}'")
            return exits.status_of(job.returncode)
    for found in chosen:
        if not found.line and found.record.is_cut_short:
            raise exits.Failure(
                f"the queueing of a list was cut short after {len(found.jobs)} lines:"
                f" '{found.record.name}' (nq --clean --all forgets that)"
            )
    return 0

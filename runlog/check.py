"""--check: which jobs need attention, and why."""

import os
import time
from functools import cache
from itertools import takewhile

from runutils.common.cli import durations, messages, table
from runutils.common.streams import output
from runutils.common.system import proc
from runutils.runlog.history import StoredJob
from runutils.runlog.record import Run
from runutils.runlog.schedules import Schedules
from runutils.runlog.selection import Selection, distinct_names

# A job that runs as often as it must succeed is never exactly on time.
TOLERANCE = 1.1


def check(selection: Selection, schedules: Schedules, within: float | None) -> int:
    """Print a line for each such job. `within` is the DUR of --check."""
    last_runs, findings, seen = [], [], set()
    for job, last in selection.jobs():
        seen.add(job.directory)
        if not any(map(_is_around_us, job.running)):
            last_runs.append(last)
            findings.append(_finding(job, last, schedules, within))
    named = zip(distinct_names(last_runs), findings, strict=True)
    complaints = [f"{name}: {finding}" for name, finding in named if finding]
    complaints += _never_run(selection, schedules, seen | selection.unreadable, within)
    output.write(1, table.render([[line] for line in sorted(complaints)]).encode())
    fault = schedules.fault if within is None else None
    if fault:
        messages.say(fault)
    return 1 if complaints or selection.unreadable or fault else 0


def _is_around_us(run: Run) -> bool:
    """Whether this check is that run's command. Its own failures would otherwise never clear."""
    return run.fields.get("host") == os.uname().nodename and run.pid in _ancestors()


@cache
def _ancestors() -> list[int]:
    return list(proc.ancestors(os.getpid()))


def _finding(job: StoredJob, last: Run, schedules: Schedules, within: float | None) -> str | None:
    """What to say of the job, if anything is wrong with it."""
    lateness = why_overdue(job, last, schedules, within)
    if lateness is None and not (within is None and _keeps_failing(job, last)):
        return None
    success, shown = job.last(lambda run: run.is_success), job.last_started() or last
    age = f"{durations.show_age(time.time() - success.ended)} ago" if success else "never"
    parts = [f"last success {age}", f"last run {when(shown.started)}, {shown.outcome}"]
    return "; ".join([*parts, lateness] if lateness else parts)


def why_overdue(
    job: StoredJob, last: Run, schedules: Schedules, within: float | None = None
) -> str | None:
    """None if the job is on time. Otherwise what its last success does not tell, which may be "".

    A deadline, from --check or else from --every, replaces the schedule.
    """
    if within is None and not job.deadline:
        due = schedules.missed(last.label, job.last_start())
        return None if due is None else _not_started(due)
    limit = job.deadline * TOLERANCE if within is None else within
    if hung := [run for run in job.running if time.time() - run.started > limit]:
        return f"a run has been going for {durations.show_age(time.time() - hung[0].started)}"
    return None if _has_met(job, limit, may_be_new=within is None) else ""


def _not_started(due: float) -> str:
    return f"was due {when(due)}, and has not started"


def _has_met(job: StoredJob, limit: float, may_be_new: bool) -> bool:
    """Whether the job has met a deadline of that many seconds. The first row that applies decides:

    within the deadline, there was                      met
    a success                                           yes
    a failure                                           no
    the job's whole history, and a run is going on      with `may_be_new`: a first run may take that
    a skip by sqlock, as another host had the job       unless a run of ours is going on
    nothing else                                        no
    """
    has_failed = is_done_elsewhere = False
    is_new = may_be_new
    for run in job.runs():
        if time.time() - run.ended > limit:
            is_new = False
            break
        if run.is_success:
            return True
        has_failed |= run.is_failure
        is_done_elsewhere |= run.is_done_elsewhere
    if has_failed:
        return False
    return is_new if job.running else is_done_elsewhere


def _keeps_failing(job: StoredJob, last: Run) -> bool:
    """Whether its failures in a row have reached its --alert-after."""
    failures = 0
    for run in takewhile(lambda run: not (run.is_success or run.is_done_elsewhere), job.runs()):
        failures += run.is_failure
        if failures >= last.alert_after:
            return True
    return False


def _never_run(
    selection: Selection, schedules: Schedules, known: set[str], within: float | None
) -> list[str]:
    """Complaints of the jobs that have no run. One in the crontab has until it is first due."""
    scheduled = [] if within is not None else list(filter(selection.includes, schedules.labels()))
    complaints = [
        f"{label}: no runs are recorded; {_not_started(due)}"
        for label in scheduled
        if selection.directory_of(label) not in known and (due := schedules.missed(label, 0))
    ]
    for name, directory in selection.named.items():
        if directory not in known and name not in scheduled:
            complaints.append(f"{name}: no runs are recorded")
    if not (known or scheduled or selection.named):
        complaints.append(f"{selection.root}: no runs are recorded")
    return complaints


def when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))

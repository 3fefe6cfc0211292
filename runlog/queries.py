"""--list, --show and --forget, and the way to --check. Each reads one job at a time."""

import json
import os
import shlex
import shutil
import time
from collections.abc import Sequence
from itertools import islice, takewhile

from runutils.common.cli import durations, exits, messages, table
from runutils.common.cli.options import Arguments, Option, not_empty
from runutils.common.state import directories
from runutils.common.streams import output
from runutils.runlog import history
from runutils.runlog.check import check, when, why_overdue
from runutils.runlog.history import StoredJob
from runutils.runlog.notifications import metrics_name
from runutils.runlog.record import Run
from runutils.runlog.schedules import Schedules
from runutils.runlog.selection import Selection, distinct_names

STRIP_LENGTH = 20
DAY = 86400
_SYMBOLS = {"ok": ".", "cached": "c", "skipped": "-", "running": ">"}
_JOB_HEADINGS = ["LAST RUN", "OUTCOME", "LAST SUCCESS", "DURATION", "FAILED IN 24H", "RECENT"]
_RUN_HEADINGS = ["STARTED", "OUTCOME", "STATUS", "ATTEMPTS", "WAITED", "DURATION", "HOST", "ID"]


def run_query(mode: str, arguments: Arguments, options: Sequence[Option]) -> int:
    """`options` are runlog's own, by which the lines of the crontab are read."""
    selection = Selection(mode, arguments)
    only_failed, as_json = arguments.has("--failed"), arguments.has("--json")
    if mode == "--forget":
        return forget(selection)
    if mode == "--check":
        within = arguments.get(mode, durations.parse, None)
        return check(selection, Schedules(selection.root, options), within)
    if mode == "--show":
        return show(selection, arguments.get("--run", not_empty, "").strip(), only_failed, as_json)
    if as_json:
        return _print_json([run.fields for run in _runs_to_list(selection, only_failed)])
    if selection.named or only_failed:
        headings, rows = _table_of_runs(selection, only_failed)
    else:
        headings = ["LABEL", *_JOB_HEADINGS]
        rows = _job_rows(selection, Schedules(selection.root, options))
    if rows:
        _print_table([headings, *rows])
    else:
        missing = "failures" if only_failed else "runs"
        messages.say(f"no {missing} are recorded: '{selection.description}'")
    return 0


def _table_of_runs(selection: Selection, only_failed: bool) -> tuple[list[str], list[list[object]]]:
    """The headings, and a row for each run. If just one job was named, the rows do not name it."""
    runs = _runs_to_list(selection, only_failed)
    if len(selection.named) == 1:
        return _RUN_HEADINGS, [_run_row(run) for run in runs]
    named = zip(distinct_names(runs), runs, strict=True)
    return ["LABEL", *_RUN_HEADINGS], [[name, *_run_row(run)] for name, run in named]


def _runs_to_list(selection: Selection, only_failed: bool) -> list[Run]:
    """The runs of the named jobs, or the failures, or with neither each job's last run."""
    if not (selection.named or only_failed):
        return sorted((last for _, last in selection.jobs()), key=Run.name)
    groups = (job.failures() if only_failed else job.runs() for job, _ in selection.jobs())
    return sorted((run for runs in groups for run in runs), key=lambda run: run.id)


def _job_rows(selection: Selection, schedules: Schedules) -> list[list[object]]:
    """A row for each job that has run, and for each in the crontab that has not."""
    last_runs, facts = [], []
    for job, last in selection.jobs():
        last_runs.append(last)
        facts.append(_facts_of(job, last, why_overdue(job, last, schedules) is not None))
    rows = [[name, *row] for name, row in zip(distinct_names(last_runs), facts, strict=True)]
    for label in set(schedules.labels()).difference(run.label for run in last_runs):
        if selection.directory_of(label) not in selection.unreadable:
            outcome = "overdue" if schedules.missed(label, 0) else None
            rows.append([label, "never", outcome, "never", None, 0, None])
    if schedules.fault:
        messages.say(schedules.fault)
    return sorted(rows, key=lambda row: str(row[0]))


def _facts_of(job: StoredJob, last: Run, is_overdue: bool) -> list[object]:
    shown, success = job.last_started() or last, job.last(lambda run: run.is_success)
    recent = sorted(islice(job.runs(), STRIP_LENGTH), key=lambda run: run.id)
    failures = takewhile(lambda run: time.time() - run.ended < DAY, job.failures())
    return [
        when(shown.started),
        f"{shown.outcome}, overdue" if is_overdue else shown.outcome,
        when(success.started) if success else "never",
        _duration(shown),
        sum(1 for _ in failures),
        "".join(_SYMBOLS.get(run.outcome, "X") for run in recent),
    ]


def _run_row(run: Run) -> list[object]:
    waited = None if run.waited is None else durations.show(run.waited)
    facts = run.outcome, run.status, run.attempts, waited, _duration(run)
    return [when(run.started), *facts, run.fields.get("host"), run.id]


def show(selection: Selection, wanted_id: str, only_failed: bool, as_json: bool) -> int:
    """Print the run with that id, or else the latest failure or run, with its output."""

    def find(job: StoredJob) -> Run | None:
        if wanted_id:
            return job.with_id(wanted_id)
        return next(job.failures(), None) if only_failed else job.last_started()

    found = ((run, job) for job, _ in selection.jobs() if (run := find(job)))
    if not (latest := max(found, key=lambda pair: pair[0].id, default=None)):
        missing = "such run" if wanted_id else "run"
        if only_failed:
            missing = "failure"
        messages.say(f"no {missing} is recorded: '{wanted_id or selection.description}'")
        return 1
    run, job = latest
    text = job.output(run)
    if as_json:
        return _print_json([run.fields | {"output": text}])
    facts = zip(_RUN_HEADINGS, _run_row(run), strict=True)
    heading = [("label", run.name()), ("command", shlex.join(run.command)), *facts]
    _print_table([[f"{name.lower()}:", value] for name, value in heading])
    if text:
        output.write(1, f"\n{text}".encode(errors="surrogateescape"))
    return 0


def forget(selection: Selection) -> int:
    if not selection.named:
        raise exits.Failure("--forget needs a job: give -l LABEL, or its command")
    status = 0
    for name, directory in selection.named.items():
        if os.path.isdir(directory):
            _remove_metrics(directory)
            shutil.rmtree(directory)
        else:
            messages.say(f"no runs are recorded: '{name}'")
            status = 1
    return status


def _remove_metrics(directory: str) -> None:
    """Remove the job's metrics files, or the collector would go on serving its last values."""
    paths = os.fsdecode(history.read(f"{directory}/{history.METRICS}")).split("\0")
    for path in paths:
        # Root may be forgetting a user's job, and must not remove whatever that user names.
        if os.path.basename(path) == metrics_name(os.path.basename(directory)):
            directories.remove(path)


def _duration(run: Run) -> str:
    seconds = time.time() - run.started if run.outcome == "running" else run.seconds
    return "-" if seconds is None else durations.show_age(seconds)


def _print_json(records: list[dict[str, object]]) -> int:
    output.write(1, f"{json.dumps(records, indent=2)}\n".encode())
    return 0


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    output.write(1, table.render(rows).encode())

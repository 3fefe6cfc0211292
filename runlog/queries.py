"""--list, --show, --check and --forget. Each reads one job at a time."""

import json
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from runutils.common.cli import durations, exits, messages, table
from runutils.common.cli.options import Arguments, not_empty
from runutils.common.state import keys
from runutils.common.streams import output
from runutils.runlog import history
from runutils.runlog.history import Job, names_in
from runutils.runlog.record import Run

STRIP_LENGTH = 20
DAY = 86400
# A job that runs as often as it must succeed is never exactly on time.
TOLERANCE = 1.1
_SYMBOLS = {"ok": ".", "cached": "c", "skipped": "-", "running": ">"}
_JOB_HEADINGS = ["LAST RUN", "OUTCOME", "LAST SUCCESS", "DURATION", "FAILED IN 24H", "RECENT"]
_RUN_HEADINGS = ["STARTED", "OUTCOME", "STATUS", "ATTEMPTS", "WAITED", "DURATION", "HOST", "ID"]


class Selection:
    """The jobs that the command line names, by their labels or by a command; else all."""

    def __init__(self, mode: str, arguments: Arguments) -> None:
        labels, command = arguments.all("--label", not_empty), arguments.operands
        if labels and command:
            raise exits.Failure(f"{mode} runs no command; put its options first: '{command[0]}'")
        self.root = history.root_of(arguments.text("--dir"))
        # Each name that was asked for, and its directory.
        self.named = {label: self._find(label, []) for label in labels}
        if command:
            directory = self._find("", command)
            if not os.path.isdir(directory) and os.path.isdir(self._find(" ".join(command), [])):
                raise exits.Failure(f"that is a label, so give it with -l: '{' '.join(command)}'")
            self.named[shlex.join(keys.with_absolute_programs(command))] = directory
        self.description = ", ".join(self.named) or self.root

    def _find(self, label: str, command: list[str]) -> str:
        """A history under the command's words as typed counts until a run has taken it over."""
        paths = [f"{self.root}/{key}" for key in keys.of_job(label, command) if key]
        return next(filter(os.path.isdir, reversed(paths)), paths[0])

    def jobs(self) -> Iterator[tuple[Job, Run]]:
        """Each job that has a run, and its last. One that cannot be read is named instead."""
        every = (f"{self.root}/{name}" for name in names_in(self.root) if len(name) == 64)
        for directory in self.named.values() or every:
            try:
                job = Job(directory)
            except OSError as error:
                messages.say(f"cannot read a job: {exits.explain(error)}")
                continue
            if last := next(job.runs(), None):
                yield job, last
            for damage in sorted(job.damage):
                messages.say(damage)


def run_query(mode: str, arguments: Arguments) -> int:
    selection = Selection(mode, arguments)
    only_failed, as_json = arguments.has("--failed"), arguments.has("--json")
    if mode == "--forget":
        return forget(selection)
    if mode == "--check":
        return check(selection, arguments.get(mode, durations.parse, None))
    if mode == "--show":
        return show(selection, arguments.get("--run", not_empty, "").strip(), only_failed, as_json)
    if not (selection.named or only_failed or as_json):
        headings = ["LABEL", *_JOB_HEADINGS]
        rows = [_job_row(job, last) for job, last in selection.jobs()]
        rows.sort(key=lambda row: str(row[0]))
    else:
        runs = _runs_to_list(selection, only_failed)
        if as_json:
            return _print_json([run.fields for run in runs])
        first = 1 if len(selection.named) == 1 else 0
        headings = ["LABEL", *_RUN_HEADINGS][first:]
        rows = [[run.name(), *_run_row(run)][first:] for run in runs]
    if rows:
        _print_table([headings, *rows])
    else:
        missing = "failures" if only_failed else "runs"
        messages.say(f"no {missing} are recorded: '{selection.description}'")
    return 0


def _runs_to_list(selection: Selection, only_failed: bool) -> list[Run]:
    if not (selection.named or only_failed):
        return sorted((last for _, last in selection.jobs()), key=Run.name)
    groups = (job.failures() if only_failed else job.runs() for job, _ in selection.jobs())
    return sorted((run for runs in groups for run in runs), key=lambda run: run.id)


def _job_row(job: Job, last: Run) -> list[object]:
    shown, success = _last_started(job) or last, job.last(lambda run: run.is_success)
    recent = sorted(islice(job.runs(), STRIP_LENGTH), key=lambda run: run.id)
    failures = takewhile(lambda run: time.time() - run.ended < DAY, job.failures())
    return [
        *(last.name(), _when(shown), shown.outcome, _when(success) if success else "never"),
        _duration(shown),
        sum(1 for _ in failures),
        "".join(_SYMBOLS.get(run.outcome, "X") for run in recent),
    ]


def _run_row(run: Run) -> list[object]:
    waited = None if run.waited is None else durations.show(run.waited)
    facts = run.outcome, run.status, run.attempts, waited, _duration(run)
    return [_when(run), *facts, run.fields.get("host"), run.id]


def show(selection: Selection, wanted_id: str, only_failed: bool, as_json: bool) -> int:
    def find(job: Job) -> Run | None:
        if wanted_id:
            return job.with_id(wanted_id)
        return next(job.failures(), None) if only_failed else _last_started(job)

    found = ((run, job) for job, _ in selection.jobs() if (run := find(job)))
    if not (latest := max(found, key=lambda pair: pair[0].id, default=None)):
        missing = "failure" if only_failed else "such run" if wanted_id else "run"
        messages.say(f"no {missing} is recorded: '{wanted_id or selection.description}'")
        return 1
    run, text = latest[0], latest[1].output(latest[0])
    if as_json:
        return _print_json([run.fields | {"output": text}])
    facts = zip(_RUN_HEADINGS, _run_row(run), strict=True)
    heading = [("label", run.name()), ("command", shlex.join(run.command)), *facts]
    _print_table([[f"{name.lower()}:", value] for name, value in heading])
    if text:
        output.write(1, f"\n{text}".encode(errors="surrogateescape"))
    return 0


def check(selection: Selection, within: float | None) -> int:
    complaints, seen = [], set()
    for job, last in selection.jobs():
        seen.add(job.directory)
        if _is_overdue(job, within):
            success, shown = job.last(lambda run: run.is_success), _last_started(job) or last
            age = f"{durations.show(time.time() - success.ended)} ago" if success else "never"
            details = f"last success {age}; last run {_when(shown)}, {shown.outcome}"
            complaints.append(f"{last.name()}: {details}")
    missing = [name for name, directory in selection.named.items() if directory not in seen]
    for name in missing if seen or missing else [selection.root]:
        complaints.append(f"{name}: no runs are recorded")
    _print_table([[complaint] for complaint in sorted(complaints)])
    return 1 if complaints else 0


def _is_overdue(job: Job, within: float | None) -> bool:
    is_own_deadline = within is None
    if within is None:
        if not job.deadline:
            last = job.last(lambda run: run.is_success or run.is_failure)
            return bool(last and last.is_failure)
        within = job.deadline * TOLERANCE
    has_failed = is_done_elsewhere = False
    for run in job.runs():
        if time.time() - run.ended > within:
            is_own_deadline = False
            break
        if run.is_success:
            return False
        has_failed |= run.is_failure
        is_done_elsewhere |= run.fields.get("gate") == "sqlock"
    # If we read to the end, the job is younger than its deadline, and its first run may go on.
    is_new = is_own_deadline and bool(job.running)
    return has_failed or not (is_new or (is_done_elsewhere and not job.running))


def forget(selection: Selection) -> int:
    if not selection.named:
        raise exits.Failure("--forget needs a job: give -l LABEL, or its command")
    status = 0
    for name, directory in selection.named.items():
        if os.path.isdir(directory):
            shutil.rmtree(directory)
        else:
            messages.say(f"no runs are recorded: '{name}'")
            status = 1
    return status


def _last_started(job: Job) -> Run | None:
    """A skip must not hide how the run before it went."""
    return job.last(lambda run: not run.is_skip)


def _when(run: Run) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.started))


def _duration(run: Run) -> str:
    seconds = time.time() - run.started if run.outcome == "running" else run.seconds
    return "-" if seconds is None else durations.show(seconds)


def _print_json(records: list[dict[str, object]]) -> int:
    output.write(1, f"{json.dumps(records, indent=2)}\n".encode())
    return 0


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    output.write(1, table.render(rows).encode())

"""Hooks, alerts, metrics and syslog. Each has a time limit, and a fault is a line on stderr."""

import os
from itertools import takewhile

from runutils.common.cli import durations, exits, messages
from runutils.common.process import loop
from runutils.common.process.hooks import run_script
from runutils.common.state import directories, keys, locks, replacement
from runutils.runlog.history import ALERT, Recording, StoredJob
from runutils.runlog.record import Run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# For a syslog daemon or a file server that does not answer.
TIMEOUT = 5.0
# The file of an alert's state is overwritten in place, which needs no room on a full disk.
STATE_SIZE = 64
FAILING, RECOVERED = "failing", "recovered"
# In that file, in place of the id of a failure.
NO_FAILURE = "-"


def run_hook(option: str, script: str, run: Run, text: bytes, timeout: float, **more: str) -> bool:
    """Run the option's script with the text on its stdin. Returns whether it succeeded."""
    variables = {
        "RUNLOG_LABEL": run.label,
        "RUNLOG_OUTCOME": run.outcome,
        "RUNLOG_STATUS": "" if run.status is None else str(run.status),
        "RUNLOG_SECONDS": "" if run.seconds is None else str(run.seconds),
    }
    stdin, writer = os.pipe()
    os.set_blocking(writer, False)
    try:
        os.write(writer, text)  # A pipe holds the whole of it.
        os.close(writer)
        status = run_script(script, variables | more, timeout, stdin)
    except (exits.Failure, OSError) as error:
        messages.say(f"cannot run {option}: {exits.explain(error)}")
        return False
    if status is None:
        messages.say(f"{option} was ended after {durations.show(timeout)} (see --hook-timeout)")
    elif status:
        messages.say(f"{option} exited with status {status}")
    return status == 0


class Alert:
    """One message when a job starts to fail, and one when it recovers.

    The job's `alert` file holds the last message that was delivered, FAILING or RECOVERED, and the
    id of the last failure that it covers. When a run is over, its runlog locks that file and
    compares it with the history. It sends what is due, and saves the new state only if the script
    succeeds. So a crash or a failed script makes the next run send the message again.
    """

    def __init__(self, script: str, after: int, timeout: float, history: Recording) -> None:
        """Make it before the run, so that older failures raise no alert when --alert is new."""
        self._script, self._after, self._timeout, self._history = script, after, timeout, history
        self._state, self._covered = RECOVERED, NO_FAILURE
        self._file: int | None = None
        try:
            if history.directory:
                self._file = directories.open_shared(f"{history.directory}/{ALERT}", 0o600)
        except exits.Failure as failure:
            messages.say(str(failure))
        if not self._load() and (job := self._read_job()):
            old = next(job.failures(), None)
            history.while_locked(lambda: self._save_first_state(old))

    def _save_first_state(self, covered: Run | None) -> None:
        if not self._load():  # Another run may have been faster, and even have sent its alert.
            self._save(RECOVERED, covered)

    def update(self, run: Run, output: bytes) -> None:
        """The run is over. Send what is due, even if the history could not be written.

        Both messages may be due, as when a lost run could not alert and this one has succeeded.
        """
        if self._file is not None:  # Of runs that end together, one sends the message.
            locks.lock(self._file, 2 * self._timeout)
            self._load()
        job = self._read_job()
        runs = _successes_and_failures(job, run)
        # The successes since the job last failed, and the row of failures before them.
        successes = list(takewhile(lambda each: each.is_success, runs))
        failures = list(takewhile(lambda each: each.is_failure, runs[len(successes) :]))

        def output_of(subject: Run) -> bytes:
            if job is None or subject is run:
                return output
            return os.fsencode(job.output(subject) or "")

        # If failures cannot be counted, waiting for several would be waiting for ever.
        needed = self._after if self._history.is_stored and job else 1
        has_new_failures = len(failures) >= needed and failures[0].id != self._covered
        if self._state != FAILING and has_new_failures:
            self._send(FAILING, failures[0], output_of(failures[0]), failures)
        if self._state == FAILING and successes:
            self._send(RECOVERED, successes[0], output_of(successes[0]), failures)

    def _send(self, state: str, subject: Run, output: bytes, failures: list[Run]) -> None:
        """Run the script about that run. If it succeeds, those failures are covered."""
        variables = {"RUNLOG_STATE": state, "RUNLOG_FAILURES": str(len(failures))}
        message = _heading(state, subject, len(failures)) + output
        if run_hook("--alert", self._script, subject, message, self._timeout, **variables):
            self._save(state, failures[0] if failures else None)

    def _read_job(self) -> StoredJob | None:
        try:
            return StoredJob(self._history.directory) if self._history.directory else None
        except OSError:
            return None  # The history has said why.

    def _load(self) -> bool:
        """Read the state from its file, and return whether there was one."""
        if self._file is None:
            return False
        words = os.fsdecode(os.pread(self._file, STATE_SIZE, 0)).split()
        if is_whole := len(words) == 2:
            self._state, self._covered = words
        return is_whole

    def _save(self, state: str, covered: Run | None) -> None:
        self._state, self._covered = state, covered.id if covered else NO_FAILURE
        if self._file is None:
            return
        try:
            os.pwrite(self._file, f"{state} {self._covered}".ljust(STATE_SIZE).encode(), 0)
        except OSError:
            return  # The message is then sent again, which is better than never.


def _successes_and_failures(job: StoredJob | None, ours: Run) -> list[Run]:
    """Latest first. Our run is among them as we know it, even if it could not be stored."""
    stored = job.runs() if job else ()
    runs = [ours if run.id == ours.id else run for run in stored]
    if ours not in runs:
        runs.insert(0, ours)
    return [run for run in runs if run.is_success or run.is_failure]


def _public_name(run: Run) -> str:
    """The label, or else the program alone: its arguments may hold a password."""
    return run.label or run.command[0]


def _heading(state: str, run: Run, failures: int) -> bytes:
    count = "1 failure" if failures == 1 else f"{failures} failures"
    if state == RECOVERED:
        event = f"has recovered after {count}"
    else:
        status = "" if run.status is None else f" with status {run.status}"
        event = f"is failing: {run.outcome}{status}, {count} in a row"
    name = _public_name(run) + (f" in {run.directory}" if run.directory else "")
    return messages.printable(f"{name} on {os.uname().nodename} {event}").encode() + b"\n\n"


def log_to_syslog(run: Run) -> None:
    import syslog

    name = messages.printable(_public_name(run))
    facts = f"status={run.status} attempts={run.attempts} seconds={run.seconds}"
    level = syslog.LOG_INFO if run.is_success or run.is_skip else syslog.LOG_ERR
    syslog.openlog("runlog", syslog.LOG_PID, syslog.LOG_USER)
    _attempt("write to syslog", lambda: syslog.syslog(level, f"{name}: {run.outcome} {facts}"))


def write_metrics(chosen: str, run: Run, history: Recording) -> None:
    written: list[str] = []
    umask = os.umask(0o022)  # The collector runs as another user.
    _attempt(
        "write the metrics", lambda: written.append(_write_metrics(chosen, run, history.directory))
    )
    os.umask(umask)
    if written:
        history.note_metrics(written[0])


def metrics_name(label_key: str) -> str:
    return f"runlog-{label_key[:16]}.prom"


def _attempt(action: str, work: "Callable[[], None]") -> None:
    """Call `work` within the time limit. If it fails, say that we cannot do that action."""
    try:
        if not loop.call(work, timeout=TIMEOUT):
            messages.say(f"cannot {action}: no answer in {durations.show(TIMEOUT)}")
    except (exits.Failure, OSError) as error:
        messages.say(f"cannot {action}: {exits.explain(error)}")


def _write_metrics(chosen: str, run: Run, history: str) -> str:
    """Returns the absolute path of the file."""
    from runutils.common.cli import prometheus

    success = None
    if run.is_success:
        success = run
    elif history:
        success = StoredJob(history).last(lambda each: each.is_success)
    gauges = {
        "status": (run.status, "The exit status of the last run"),
        "failed": (0 if run.is_success else 1, "1 if the last run was a failure"),
        "run_timestamp_seconds": (round(run.ended, 3), "When the last run ended"),
        "success_timestamp_seconds": (
            round(success.ended, 3) if success else 0,
            "When the last success ended, or 0",
        ),
        "duration_seconds": (run.seconds, "How long the last run took"),
        "attempts": (run.attempts, "How often the last run started the command"),
    }
    labels = {"label": os.fsencode(run.label).decode(errors="backslashreplace")}
    text = "".join(
        f"{line}\n"
        for name, (value, meaning) in gauges.items()
        for line in prometheus.family(f"runlog_last_{name}", f"{meaning}.", [(labels, value)])
    )
    directory = directories.make_directory(directories.typed_path(chosen), 0o755)
    path = os.path.abspath(f"{directory}/{metrics_name(keys.of_label(run.label))}")
    replacement.replace(path, text.encode(), 0o644)
    return path

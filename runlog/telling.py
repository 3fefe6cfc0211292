"""Hooks, metrics and syslog. Each is bounded in time, and a fault in one is a line on stderr."""

import os

from common.cli import durations, exits
from common.process import loop
from common.process.hooks import run_script
from common.state import directories, keys
from runlog.history import History
from runlog.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# For a syslog daemon or a file server that does not answer.
PATIENCE = 5.0


def run_hook(script: str, record: Record, output: bytes, timeout: float) -> None:
    option = "--on-success" if record.is_success else "--on-failure"
    variables = {
        "RUNLOG_LABEL": record.label,
        "RUNLOG_STATUS": str(record.status),
        "RUNLOG_OUTCOME": record.outcome,
        "RUNLOG_SECONDS": str(record.seconds),
    }
    stdin, writer = os.pipe()
    os.set_blocking(writer, False)
    try:
        os.write(writer, output)  # A pipe holds the whole tail.
        os.close(writer)
        status = run_script(script, variables, timeout, stdin)
    except (exits.Failure, OSError) as error:
        exits.say(f"cannot run {option}: {exits.explain(error)}")
        return
    if status is None:
        exits.say(f"{option} was ended after {durations.show(timeout)} (see --hook-timeout)")
    elif status:
        exits.say(f"{option} exited with status {status}")


def log_to_syslog(record: Record) -> None:
    import syslog

    # The arguments may hold secrets, and others read the log.
    name = exits.printable(record.label or record.command[0])
    facts = f"status={record.status} attempts={record.attempts} seconds={record.seconds}"
    level = syslog.LOG_INFO if record.is_success or record.is_skip else syslog.LOG_ERR
    syslog.openlog("runlog", syslog.LOG_PID, syslog.LOG_USER)
    _attempt("write to syslog", lambda: syslog.syslog(level, f"{name}: {record.outcome} {facts}"))


def write_metrics(directory: str, record: Record, history: History) -> None:
    _attempt("write the metrics", lambda: _write_metrics(directory, record, history))


def _attempt(action: str, work: "Callable[[], None]") -> None:
    try:
        if not loop.call(work, timeout=PATIENCE):
            exits.say(f"cannot {action}: no answer in {durations.show(PATIENCE)}")
    except (exits.Failure, OSError) as error:
        exits.say(f"cannot {action}: {exits.explain(error)}")


def _write_metrics(chosen: str, record: Record, history: History) -> None:
    from runlog import reading

    ended = record.started + (record.seconds or 0)
    earlier = reading.last_success(reading.runs_in(history.directory))
    succeeded = ended if record.is_success else earlier.ended if earlier else 0
    gauges = {
        "status": (record.status, "The exit status of the last run"),
        "failed": (int(not record.is_success), "1 if the last run was a failure"),
        "run_timestamp_seconds": (round(ended, 3), "When the last run ended"),
        "success_timestamp_seconds": (round(succeeded, 3), "When the last success ended, or 0"),
        "duration_seconds": (record.seconds, "How long the last run took"),
        "attempts": (record.attempts, "How often the last run started the command"),
    }
    label = os.fsencode(record.label).decode(errors="backslashreplace")
    label = label.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    text = "".join(
        f"# HELP runlog_last_{name} {meaning}.\n# TYPE runlog_last_{name} gauge\n"
        f'runlog_last_{name}{{label="{label}"}} {value}\n'
        for name, (value, meaning) in gauges.items()
    )
    directory = directories.make_directory(directories.typed_path(chosen), 0o755)
    path = f"{directory}/runlog-{keys.of_label(record.label)[:16]}.prom"
    draft = f"{path}.{os.getpid()}"
    try:
        with open(draft, "x", encoding="utf-8") as file:
            os.fchmod(file.fileno(), 0o644)  # The collector runs as another user.
            file.write(text)
        os.rename(draft, path)
    finally:
        directories.remove(draft)

"""Keeping a label's history within its bounds. The caller holds the label's lock."""

import fcntl
import os

from common.state import directories, locks
from runlog.files import FINISHED, OUTPUT, RECENT_OUTPUTS, RUNNING, read, replace
from runlog.record import NO_FAILURES, SUCCESSES, id_of, outcome_of


def read_unfinished(path: str) -> bytes:
    """The record in a run's own file, as `lost` if nobody holds that any more."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return b""
    with open(descriptor, "rb") as file:
        line, is_lost = file.read(), locks.try_lock(descriptor, fcntl.LOCK_SH)
    return line.replace(b'"outcome":"running"', b'"outcome":"lost"') if is_lost else line


def tidy(directory: str, names: list[str], keep: int) -> None:
    """Add the runs that were lost, and drop old records and outputs."""
    path = f"{directory}/{FINISHED}"
    old = read(path).splitlines(keepends=True)
    unfinished = {n: read_unfinished(f"{directory}/{n}") for n in names if n.endswith(RUNNING)}
    running = {id_of(line) for line in unfinished.values() if outcome_of(line) == "running"}
    lost = [line for line in unfinished.values() if outcome_of(line) == "lost"]
    # A run that was KILLed just after it was recorded is there twice.
    by_id = {id_of(line): line for line in (*lost, *old) if line.endswith(b"\n")}
    lines = [line for _, line in sorted(by_id.items())]
    notable = _notable(lines)
    others = [line for line in lines if line not in notable]
    dropped = set(others[: max(len(lines) - keep, 0)])
    lines = [line for line in lines if line not in dropped]
    if lost or dropped:
        replace(path, b"".join(lines))
    ran = [line for line in lines if outcome_of(line) != "skipped"]
    with_output = set(map(id_of, (*ran[-RECENT_OUTPUTS:], *notable)))
    for name in names:
        run = name.partition(".")[0]
        is_wanted = run in running or (name.endswith(OUTPUT) and run in with_output)
        if (OUTPUT in name or name.endswith(RUNNING)) and not is_wanted:
            directories.remove(f"{directory}/{name}")


def _notable(lines: list[bytes]) -> set[bytes]:
    """The last run, the last success and the last failure, which are never dropped."""
    successes = [line for line in lines if outcome_of(line) in SUCCESSES]
    failures = [line for line in lines if outcome_of(line) not in NO_FAILURES]
    return {*lines[-1:], *successes[-1:], *failures[-1:]}

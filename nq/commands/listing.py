"""nq -l: the jobs as a table, or as JSON. Rows are written as they are made, and never kept."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from itertools import islice

from runutils.common.cli import durations, exits, messages, table
from runutils.common.cli.options import Arguments
from runutils.common.jobs import joblog, records
from runutils.common.jobs.history import History, wanted_states
from runutils.common.jobs.lists import column_key
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, Job, Record
from runutils.common.streams import output
from runutils.nq.commands.progress import describe_counts

_HEADINGS = ("ID", "STATE", "STATUS", "QUEUED", "ENDED", "TIME")
_ROWS_PER_WRITE = 256
# How much of a log's end is searched for its last line, in bytes.
_TAIL = 4096
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def run(queue: Queue, arguments: Arguments) -> int:
    wanted = wanted_states(arguments)
    if queue.is_missing:
        messages.say(f"no such directory: '{queue.path}'")
    history = History(queue)
    history.scan()
    now = records.now()

    def chosen() -> Iterator[Job]:
        return (job for job in history.each_job() if not wanted or job.counts_as in wanted)

    if arguments.has("--json"):
        _write(_as_array(chosen(), now))
        return 0
    columns = (os.get_terminal_size(1).columns or 80) if os.isatty(1) else None
    _write(_as_table(chosen(), _layout_for(chosen(), now), columns, now))
    if line := summary(history, now):
        if columns:
            output.write(1, f"{line}\n".encode())
        else:
            messages.say(line)  # A script that counts or searches the rows must not get it.
    return 0


def _write(pieces: Iterator[str]) -> None:
    while text := "".join(islice(pieces, _ROWS_PER_WRITE)):
        output.write(1, text.encode())


def _status(job: Job) -> int | None:
    returncode = job.returncode
    return None if returncode is None else exits.status_of(returncode)


def _seconds(job: Job, now: int) -> float | None:
    """How long it ran or has run."""
    if not job.started or job.state == "lost":
        return None
    return max((job.ended or now) - job.started, 0) / 1000


def _columns(job: Job) -> dict[str, str] | None:
    """For a row of a table, its cells, under the names that the header gave them."""
    if "columns" not in job.record.settings:
        return None
    names = _column_names(job.record)
    return {names.get(key, key): cell for key, cell in json.loads(job.line).items()}


@lru_cache(1)
def _column_names(record: Record) -> dict[str, str]:
    return {column_key(name): name.strip() for name in record.settings["columns"].split("\n")}


def _as_array(jobs: Iterable[Job], now: int) -> Iterator[str]:
    is_first = True
    for job in jobs:
        yield ("[\n" if is_first else ",\n") + json.dumps(_as_object(job, now))
        is_first = False
    yield "[]\n" if is_first else "\n]\n"


def _as_object(job: Job, now: int) -> dict[str, object]:
    line = job.line
    return {
        "id": job.id,
        "state": job.state,
        "status": _status(job),
        "queued": _iso(job.queued),
        "ended": _iso(job.ended),
        "command": job.record.command_for(line),
        "started": _iso(job.started),
        "seconds": _seconds(job, now),
        "directory": job.record.settings.get("directory"),
        "rerun": job.rerun or None,
        "line": line if job.record.is_list else None,
        "columns": _columns(job),
    }


@lru_cache(8)
def _iso(moment: int) -> str | None:
    if moment <= 0:
        return None
    return datetime.fromtimestamp(moment / 1000).astimezone().isoformat(timespec="milliseconds")


def _cells(job: Job, now: int) -> tuple[str, ...]:
    """What stands under the headings."""
    status, seconds = _status(job), _seconds(job, now)
    return (
        job.id,
        job.counts_as,
        "-" if status is None else str(status),
        _when(job.queued // 1000, now),
        _when(job.ended // 1000, now),
        "-" if seconds is None else durations.show(seconds),
    )


@lru_cache(64)
def _when(second: int, now: int) -> str:
    if not second:
        return "-"
    is_recent = abs(now / 1000 - second) < 86400
    return time.strftime("%H:%M:%S" if is_recent else "%Y-%m-%d", time.localtime(second))


def _layout_for(jobs: Iterable[Job], now: int) -> str | None:
    """The format that aligns the cells of these jobs, or None if there are none."""
    lengths = {tuple(map(len, _cells(job, now))) for job in jobs}
    if not lengths:
        return None
    return "".join(f"%-{max(each)}s " for each in zip(map(len, _HEADINGS), *lengths, strict=True))


def _as_table(
    jobs: Iterable[Job], layout: str | None, columns: int | None, now: int
) -> Iterator[str]:
    """`columns` is the width of the terminal, if there is one."""
    if not layout:
        return
    heading = layout % _HEADINGS + "COMMAND"
    yield f"{table.cut(heading, columns) if columns else heading}\n"
    for job in jobs:
        cells = layout % _cells(job, now)
        command = messages.printable(joblog.quote(job.record.command_for(job.line))) or "?"
        line, reason = _line_to_show(job), _last_line_of_failure(job)
        if columns:
            yield _fitted_rows(cells, command, line, reason, columns)
        else:
            # Scripts count on one row for each job.
            remarks = filter(None, (None if line and line in command else line, reason))
            yield " # ".join((cells + command, *remarks)) + "\n"


def _fitted_rows(
    cells: str, command: str, line: str | None, reason: str | None, columns: int
) -> str:
    """A job on a terminal. The command gives way to the line, which is never cut."""
    room = columns - len(cells)
    if not line or (line in command and table.width(command) <= room):
        rows = [table.cut(cells + command, columns)]
    elif (rest := room - table.width(f" # {line}")) >= len("..."):
        rows = [f"{cells}{table.cut(command, rest)} # {line}"]
    else:
        rows = [table.cut(cells + command, columns), f"  # {line}"]
    if reason:
        rows.append(f"  {reason}")
    return "".join(f"{row}\n" for row in rows)


def _line_to_show(job: Job) -> str | None:
    if not job.record.is_list:
        return None
    if (columns := _columns(job)) is None:
        return messages.printable(job.line)
    return messages.printable(" ".join(f"{name}={cell}" for name, cell in columns.items()))


def _last_line_of_failure(job: Job) -> str | None:
    """The last line that is not blank, between the log's first line and its status line."""
    if not job.may_have_log or job.counts_as not in FAILURES or (log := job.open_log()) is None:
        return None
    with open(log, "rb", buffering=0):
        header = job.record.header_for(job.line)
        end = os.fstat(log).st_size if job.size is None else job.size
        start = max(end - _TAIL, len(header) if os.pread(log, len(header), 0) == header else 0)
        tail = os.pread(log, end - start, start) if start < end else b""
    lines = _COLOUR.sub("", os.fsdecode(tail)).strip().splitlines()
    return messages.printable(lines[-1].strip().expandtabs(1)) if lines else None


def summary(history: History, now: int) -> str:
    """The counts, the controls that are set, and the time left. Empty if there is none of them."""
    counts = Counter(job.counts_as for job in history.each_job())
    parts = [describe_counts(counts)]
    if history.queue.is_paused():
        parts.append("paused")
    if jobs_set := history.queue.jobs_set():
        parts.append(f"{jobs_set} at a time")
    if counts["queued"] or counts["running"]:
        jobs = (job for record in history.records.values() for job in record.jobs)
        if (left := _seconds_left(jobs, jobs_set, now)) is None:
            parts.append("time left unknown")
        else:
            parts.append(f"about {durations.show(max(round(left), 1))} left")
    if cut_short := sum(record.is_cut_short for record in history.records.values()):
        parts.append(f"{cut_short} {'list' if cut_short == 1 else 'lists'} cut short")
    return "; ".join(filter(None, parts))


def _seconds_left(jobs: Iterable[Job], jobs_set: int, now: int) -> float | None:
    """An estimate from the mean time of the jobs that succeeded, as failures tend to be quick."""
    queued, timed, total_time = 0, 0, 0.0
    running_for = []
    for job in jobs:
        state = job.state
        if state == "queued":
            queued += 1
        elif state == "running":
            running_for.append(_seconds(job, now) or 0)
        elif state == "done" and (took := _seconds(job, now)) is not None:
            timed, total_time = timed + 1, total_time + took
    if not timed:
        return None
    mean = total_time / timed
    remainders = [max(mean - seconds, 0) for seconds in running_for]
    work = sum(remainders) + queued * mean
    longest = mean if queued else max(remainders, default=0)
    return max(work / (jobs_set or len(running_for) or 1), longest)

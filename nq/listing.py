"""nq -l: the jobs as a table, or as JSON."""

import json
import os
import shlex
import time
import unicodedata
from collections import Counter
from datetime import datetime, timedelta
from typing import NamedTuple

from common.cli import durations, exits
from common.cli.options import STANDARD, Arguments
from common.jobs import joblog, notes
from common.jobs.jobid import LAST_MILLISECOND, JobId
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.streams import output
from nq import controls
from nq.options import OPTIONS

STATES = ("queued", "running", "done", "failed", "killed", "lost", "rerun")


class Row(NamedTuple):
    id: JobId
    state: str
    status: int | None
    queued: datetime
    ended: datetime | None
    command: list[str]
    started: datetime | None
    seconds: float | None
    directory: str | None
    rerun: str | None

    @property
    def counts_as(self) -> str:
        """The state, except that a failure no longer counts once the job has been rerun."""
        return "rerun" if self.rerun and self.state in ("failed", "killed", "lost") else self.state


def show(arguments: Arguments) -> int:
    wanted = {state for states in arguments.all("--state", _states) for state in states}
    queue = Queue.looked_at(arguments)
    if queue.is_missing:
        exits.say(f"no such directory: '{queue.path}'")
    rows = read_rows(queue)
    chosen = [row for row in rows if not wanted or row.counts_as in wanted]
    if arguments.has("--json"):
        output.write(1, as_json(chosen).encode())
        return 0
    width = os.get_terminal_size(1).columns or 80 if os.isatty(1) else None
    output.write(1, as_table(chosen, width).encode())
    if line := summary(rows, controls.is_paused(queue), controls.jobs_set(queue)):
        if width:
            output.write(1, f"{line}\n".encode())
        else:
            exits.say(line)  # A script that counts or searches the rows must not get it.
    return 0


def _states(text: str) -> list[str]:
    states = text.lower().replace(",", " ").split()
    if not states or not set(states) <= set(STATES):
        raise ValueError(f"expected any of {', '.join(STATES)}")
    return states


def read_rows(queue: Queue) -> list[Row]:
    rows = []
    for job_id in queue.ids():
        if log := queue.open(job_id):
            rows.append(_describe(job_id, log))
            log.close()
    return rows


def _describe(job_id: JobId, log: Log) -> Row:
    status = ended = None
    if log.is_unfinished():
        state = "running" if log.is_marked_running() else "queued"
    elif (returncode := log.returncode()) is None:
        state = "lost"
    else:
        state = "killed" if returncode < 0 else "failed" if returncode else "done"
        status = joblog.status_of(returncode)
        ended = datetime.fromtimestamp(os.fstat(log.descriptor).st_mtime).astimezone()
    queued = datetime.fromtimestamp(job_id.milliseconds / 1000).astimezone()
    started = seconds = None
    if (note := notes.read(log, "started")).isdecimal() and int(note) <= LAST_MILLISECOND:
        started = datetime.fromtimestamp(int(note) / 1000).astimezone()
        if ended or state == "running":
            until = ended.timestamp() if ended else time.time()
            # File times come from a coarser clock, so a short job may seem to end before it starts.
            seconds = round(max(until - started.timestamp(), 0.0), 3)
    command = _command(log.exec_line())
    directory, rerun = notes.read(log, "directory") or None, notes.read(log, "rerun") or None
    return Row(job_id, state, status, queued, ended, command, started, seconds, directory, rerun)


def _command(exec_line: str) -> list[str]:
    """The job's command, without nq and its options. Empty if the line cannot be parsed."""
    try:
        return Arguments([*STANDARD, *OPTIONS], shlex.split(exec_line)[2:]).operands
    except (ValueError, exits.Failure):
        return []


def as_json(rows: list[Row]) -> str:
    def timestamp(moment: datetime) -> str:
        return moment.isoformat(timespec="milliseconds")

    return json.dumps([row._asdict() for row in rows], indent=2, default=timestamp) + "\n"


def as_table(rows: list[Row], width: int | None) -> str:
    """Format the rows as aligned columns, cutting each line to `width` if that is given."""
    if not rows:
        return ""
    cells = [("ID", "STATE", "STATUS", "QUEUED", "ENDED", "TIME")]
    for row in rows:
        status = "-" if row.status is None else str(row.status)
        took = "-" if row.seconds is None else durations.show(row.seconds)
        cells.append((row.id, row.counts_as, status, _when(row.queued), _when(row.ended), took))
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    commands = ["COMMAND", *(exits.printable(joblog.quote(row.command)) or "?" for row in rows)]
    lines = (
        " ".join([*map(str.ljust, columns, sizes), command])
        for columns, command in zip(cells, commands, strict=True)
    )
    return "".join(f"{_cut(line, width) if width else line}\n" for line in lines)


def summary(rows: list[Row], paused: bool, jobs_set: int) -> str:
    """The counts, the controls that are set, and the time left. Empty if there is none of them."""
    counts = Counter(row.counts_as for row in rows)
    parts = [", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])]
    if paused:
        parts.append("paused")
    if jobs_set:
        parts.append(f"{jobs_set} at a time")
    if counts["queued"] or counts["running"]:
        if (left := seconds_left(rows, jobs_set)) is None:
            parts.append("time left unknown")
        else:
            parts.append(f"about {durations.show(max(round(left), 1))} left")
    return "; ".join(filter(None, parts))


def seconds_left(rows: list[Row], jobs_set: int) -> float | None:
    """An estimate from the mean time of the jobs that succeeded, as failures tend to be quick."""
    if not (times := [r.seconds for r in rows if r.state == "done" and r.seconds is not None]):
        return None
    mean = sum(times) / len(times)
    running = [max(mean - (row.seconds or 0), 0) for row in rows if row.state == "running"]
    work = running + [mean for row in rows if row.state == "queued"]
    return max(sum(work) / (jobs_set or len(running) or 1), *work, 0)


def _when(moment: datetime | None) -> str:
    if moment is None:
        return "-"
    is_recent = abs(datetime.now().astimezone() - moment) < timedelta(hours=24)
    return moment.strftime("%H:%M:%S" if is_recent else "%Y-%m-%d")


def _cut(line: str, width: int) -> str:
    used, kept = 0, 0
    for char in line:
        used += 2 if unicodedata.east_asian_width(char) in ("W", "F") else 1
        kept += used <= width - 3
        if used > width:
            return line[:kept] + "..."
    return line

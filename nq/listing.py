"""nq -l: the jobs as a table, or as JSON."""

import json
import os
import shlex
import unicodedata
from datetime import datetime, timedelta
from typing import NamedTuple

from common.cli import exits
from common.cli.options import STANDARD, Arguments
from common.jobs import joblog
from common.jobs.jobid import JobId
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.streams import output
from nq.options import OPTIONS


class Row(NamedTuple):
    id: JobId
    state: str
    status: int | None
    queued: datetime
    ended: datetime | None
    command: list[str]


def show(arguments: Arguments) -> int:
    rows = read_rows(Queue.looked_at(arguments))
    width = os.get_terminal_size(1).columns or 80 if os.isatty(1) else None
    text = as_json(rows) if arguments.has("--json") else as_table(rows, width)
    output.write(1, text.encode())
    return 0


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
    return Row(job_id, state, status, queued, ended, _command(log.exec_line()))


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
    cells = [("ID", "STATE", "STATUS", "QUEUED", "ENDED")]
    for row in rows:
        status = "-" if row.status is None else str(row.status)
        cells.append((row.id, row.state, status, _when(row.queued), _when(row.ended)))
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    commands = ["COMMAND", *(exits.printable(joblog.quote(row.command)) or "?" for row in rows)]
    lines = (
        " ".join([*map(str.ljust, columns, sizes), command])
        for columns, command in zip(cells, commands, strict=True)
    )
    return "".join(f"{_cut(line, width) if width else line}\n" for line in lines)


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

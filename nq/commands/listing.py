"""nq -l: the jobs as a table, or as JSON."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

from runutils.common.cli import durations, exits, messages, table
from runutils.common.cli.options import Arguments
from runutils.common.jobs import joblog, records
from runutils.common.jobs.history import History, wanted_states
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import STATES, Job
from runutils.common.streams import output


def run(queue: Queue, arguments: Arguments) -> int:
    wanted = wanted_states(arguments)
    if queue.is_missing:
        messages.say(f"no such directory: '{queue.path}'")
    history = History(queue)
    history.scan()
    jobs = [job for job in history.jobs() if not wanted or job.counts_as in wanted]
    if arguments.has("--json"):
        objects = ",\n".join(json.dumps(as_object(job)) for job in jobs)
        output.write(1, (f"[\n{objects}\n]\n" if jobs else "[]\n").encode())
        return 0
    width = os.get_terminal_size(1).columns or 80 if os.isatty(1) else None
    output.write(1, as_table(jobs, width).encode())
    if line := summary(history):
        if width:
            output.write(1, f"{line}\n".encode())
        else:
            messages.say(line)  # A script that counts or searches the rows must not get it.
    return 0


def _status(job: Job) -> int | None:
    return None if job.returncode is None else exits.status_of(job.returncode)


def _seconds(job: Job) -> float | None:
    """How long it ran or has run."""
    if job.started <= 0 or job.state == "lost":
        return None
    return max((job.ended or records.now()) - job.started, 0) / 1000


@lru_cache(1)
def _iso(moment: int) -> str | None:
    if moment <= 0:
        return None
    return datetime.fromtimestamp(moment / 1000).astimezone().isoformat(timespec="milliseconds")


def as_object(job: Job) -> dict[str, object]:
    return {
        "id": job.id,
        "state": job.state,
        "status": _status(job),
        "queued": _iso(job.queued),
        "ended": _iso(job.ended),
        "command": job.record.command_for(job.line),
        "started": _iso(job.started),
        "seconds": _seconds(job),
        "directory": job.record.settings.get("directory"),
        "rerun": job.rerun or None,
    }


def as_table(jobs: list[Job], width: int | None) -> str:
    """Format the jobs as aligned columns, cutting each line to `width` if that is given."""
    if not jobs:
        return ""
    rows: list[Sequence[object]] = [("ID", "STATE", "STATUS", "QUEUED", "ENDED", "TIME", "COMMAND")]
    for job in jobs:
        took = None if (seconds := _seconds(job)) is None else durations.show(seconds)
        times = _when(job.queued), _when(job.ended), took
        command = joblog.quote(job.record.command_for(job.line)) or "?"
        rows.append((job.id, job.counts_as, _status(job), *times, command))
    return table.render(rows, most=width or 0, gap=" ")


def summary(history: History) -> str:
    """The counts, the controls that are set, and the time left. Empty if there is none of them."""
    counts = Counter(job.counts_as for job in history.jobs())
    parts = [", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])]
    if history.queue.is_paused():
        parts.append("paused")
    if jobs_set := history.queue.jobs_set():
        parts.append(f"{jobs_set} at a time")
    if counts["queued"] or counts["running"]:
        jobs = [job for record in history.records.values() for job in record.jobs]
        if (left := seconds_left(jobs, jobs_set)) is None:
            parts.append("time left unknown")
        else:
            parts.append(f"about {durations.show(max(round(left), 1))} left")
    if cut_short := sum(record.is_cut_short for record in history.records.values()):
        parts.append(f"{cut_short} list{'s' * (cut_short > 1)} cut short")
    return "; ".join(filter(None, parts))


def seconds_left(jobs: list[Job], jobs_set: int) -> float | None:
    """An estimate from the mean time of the jobs that succeeded, as failures tend to be quick."""
    times = [took for job in jobs if job.returncode == 0 and (took := _seconds(job)) is not None]
    if not times:
        return None
    mean = sum(times) / len(times)
    running = [max(mean - (_seconds(job) or 0), 0) for job in jobs if job.state == "running"]
    work = running + [mean for job in jobs if job.state == "queued"]
    return max(sum(work) / (jobs_set or len(running) or 1), *work, 0)


def _when(moment: int) -> str:
    if not moment:
        return "-"
    is_recent = abs(time.time() - moment / 1000) < 86400
    return time.strftime("%H:%M:%S" if is_recent else "%Y-%m-%d", time.localtime(moment // 1000))

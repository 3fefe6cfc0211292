"""What nq -w tells a terminal: how far the jobs are, and at the end which of them failed."""

import os
import time
from collections import Counter

from runutils.common.cli import durations, messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs import joblog
from runutils.common.jobs.history import History, Selection
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, STATES, Job
from runutils.common.streams.status import Status

_MOST_IDS = 10


def show_progress(queue: Queue, ids: list[str]) -> Status:
    """Keep a line on the terminal until the caller closes it."""
    # It counts on a thread, and so from records of its own.
    chosen = list(filter(None, map(History(queue).find, ids)))
    began = time.monotonic()
    status = Status(2)
    status.follow(lambda: _progress(queue, chosen, time.monotonic() - began))
    return status


def _progress(queue: Queue, chosen: list[Selection], seconds: float) -> str:
    for record in {found.record for found in chosen if found.record.is_alive}:
        record.refresh()
    counts = Counter(job.state for found in chosen for job in found.jobs)
    finished = counts.total() - counts["queued"] - counts["running"]
    parts = [f"{finished}/{counts.total()} finished", f"{counts['running']} running"]
    if failed := sum(counts[state] for state in FAILURES):
        parts.append(f"{failed} failed")
    if queue.is_paused():
        parts.append("paused")
    return f"nq: {', '.join(parts)}, {durations.show(int(seconds))}"


def describe_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])


def report_failures(queue: Queue, ids: list[str], arguments: Arguments) -> None:
    """If any of these jobs counts as failed, say so, and how to run them again.

    With no ids it goes by the whole queue: after a reboot there was nothing to wait for.
    """
    history = History(queue)
    history.scan()
    all_failed = [job for job in history.failures() if not job.is_cancelled]
    if ids:
        chosen = filter(None, map(history.find, ids))
        jobs = list(dict.fromkeys(history.latest(job) for found in chosen for job in found.jobs))
        failed = [job for job in jobs if job.counts_as in FAILURES and not job.is_cancelled]
    else:
        jobs, failed = history.jobs(), all_failed
    if not failed:
        return
    command = ["nq", "--rerun"]
    if arguments.text("--dir") != os.environ.get("NQDIR", ""):
        command += ["--dir", queue.path]
    if set(failed) == set(all_failed):
        advice = f"to run {'it' if len(failed) == 1 else 'them'} again"
        command.append("--failed")
    elif len(failed) <= _MOST_IDS:
        advice = f"to run {'it' if len(failed) == 1 else 'them'} again"
        command += [_id_from(queue, job) for job in failed]
    else:
        advice = "to run all the queue's failures again"
        command.append("--failed")
    counts = describe_counts(Counter(job.counts_as for job in jobs))
    messages.say(f"{counts}; {advice}: {joblog.quote(command)}")


def _id_from(queue: Queue, job: Job) -> str:
    """The word that names the job to a command on that queue."""
    home = job.record.queue
    return job.id if home is queue else os.path.join(home.path, job.id)

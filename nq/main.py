"""nq: a job queue with no daemon."""

import os
import time

from common import program
from common.cli import exits
from common.cli.options import Arguments, whole_number
from common.cli.tool import Tool
from common.jobs import joblog, queuedir
from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import descriptors
from common.state import directories
from common.streams import output
from nq import order
from nq.options import MOST_JOBS, OPTIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

USAGE = "usage: nq [-c] [-q] [-j N] [--if-ok] COMMAND... | -w | -t | -l | -k ID... (see --help)\n"
MODES_WITH_IDS = ("--wait", "--test", "--kill")
STEERING = ("--pause", "--resume", "--set-jobs")
MODES = (*MODES_WITH_IDS, "--list", "--clean", *STEERING)
ONLY_FOR_QUEUEING = ("--jobs", "--if-ok", "--if-all-ok", "--first", "--no-stdin", "--each")
NEEDS = {
    "--status": "--wait",
    "--json": "--list",
    "--state": "--list",
    "--all": "--kill",
    "--null": "--each",
    "--failed": "--rerun",
    "--keep-failed": "--clean",
}
# A new log is locked just after it is created under its temporary name. One that still has that
# name and no lock after this many seconds was left by an nq that was killed.
DRAFT_LIFETIME = 60


def chosen_jobs(queue: Queue, ids: list[str]) -> "Iterator[Log]":
    """Open the logs of the unfinished jobs among `ids`, or in the whole queue if it is empty."""
    if not ids:
        yield from queue.unfinished(queue.listing())
    for log in filter(None, map(queue.locate, ids)):
        if log.is_unfinished():
            yield log
        else:
            log.close()


def wait_for(log: Log) -> None:
    if (job_id := log.id) and job_id == os.environ.get("NQJOBID") and job_id.pid == os.getsid(0):
        raise exits.Failure(f"a job cannot wait for itself: '{log.name}'")
    exits.log(f"waiting for {log.name}")
    log.wait_for_returncode()


def wait(queue: Queue, ids: list[str]) -> int:
    descriptors.raise_limit()
    for log in reversed(list(chosen_jobs(queue, ids))):
        wait_for(log)
    return 0


def wait_for_status(queue: Queue, ids: list[str]) -> int:
    """Wait for the jobs, and return the status of the first that failed, or 0."""
    descriptors.raise_limit()
    # Each job's name, and either its log if it is unfinished or its return code if it is over.
    # Unfinished logs stay open, as they may be moved or removed before we get to them.
    jobs: list[tuple[str, Log | None, int | None]] = []
    for name in ids or queue.ids():
        log = queue.locate(name)
        if log and log.is_unfinished():
            jobs.append((name, log, None))
        elif log:
            after_lost = any(not held and known is None for _, held, known in jobs[-1:])
            jobs.append((name, None, log.wait_for_returncode(after_lost)))
            log.close()
        elif (last := order.last_submitted(queue))[0] == os.path.basename(name):
            jobs.append((name, None, last[1]))
        elif ids:
            raise queue.no_such_job(name)
    for _, log, _ in jobs:
        if log:
            wait_for(log)
    for name, log, known in jobs:
        returncode = log.returncode() if log else known
        if returncode is None:
            raise exits.Failure(f"the job was lost, and has no status: '{name}'")
        if returncode:
            return joblog.status_of(returncode)
    return 0


def kill(queue: Queue, ids: list[str], everything: bool) -> int:
    from nq.cancel import cancel

    if bool(ids) == everything:
        raise exits.Failure("--kill takes either job ids or --all")
    descriptors.raise_limit()
    status = cancel(list(chosen_jobs(queue, ids)))
    # A well-formed id without a log is no error: its log was moved or removed when it ended.
    for typed in ids:
        if not is_id(os.path.basename(typed)):
            raise exits.Failure(f"not a job id: '{typed}' (nq -l lists them)")
    return status


def clean(queue: Queue) -> int:
    """Remove the logs of finished jobs, and abandoned temporary logs."""
    for name in queue.listing():
        is_draft = order.is_draft(name)
        if (is_draft or is_id(name)) and (log := queue.open(name)):
            age = time.time() - os.fstat(log.descriptor).st_mtime
            if not log.is_unfinished() and (not is_draft or age > DRAFT_LIFETIME):
                directories.remove(f"{queue.path}/{name}")
                exits.log(f"removed {name}")
            log.close()
    return 0


def steer(mode: str, arguments: Arguments) -> int:
    from nq import controls

    if mode == "--set-jobs":
        subject, text = "jobs", str(arguments.get(mode, whole_number(0, MOST_JOBS), 0) or "")
    else:
        subject, text = "paused", "yes" if mode == "--pause" else ""
    return controls.change(Queue.chosen_by(arguments), subject, text)


def nq(arguments: Arguments) -> int:
    if not arguments.words:
        output.write(2, USAGE.encode())
        return 1
    mode = arguments.one_of(*MODES)
    for option, needed in NEEDS.items():
        if arguments.has(option) and not arguments.has(needed):
            raise exits.Failure(f"{option} needs {needed}")
    if not mode:
        from nq.submit import Submission, submit

        submit(Submission(arguments))
        return 0
    for option in ONLY_FOR_QUEUEING:
        arguments.one_of(mode, option)
    ids = queuedir.typed_ids(arguments)
    if ids and mode not in MODES_WITH_IDS:
        raise exits.Failure(f"{mode} takes no operand: '{ids[0]}'")
    if mode in STEERING:
        return steer(mode, arguments)
    if mode == "--list":
        from nq import listing

        return listing.show(arguments)
    queue = Queue.looked_at(arguments)
    for typed in ids if mode in ("--wait", "--test") else ():
        if typed.isdigit() or is_id(f",{typed}"):
            exits.say(f"not a job id, so it counts as done: '{typed}' (nq -l lists them)")
    if mode == "--wait":
        return wait_for_status(queue, ids) if arguments.has("--status") else wait(queue, ids)
    if mode == "--test":
        return 1 if next(chosen_jobs(queue, ids), None) else 0
    if mode == "--kill":
        return kill(queue, ids, arguments.has("--all"))
    return clean(queue)


TOOL = Tool("nq", OPTIONS, nq, needs_arguments=False)


def main() -> None:
    program.run(TOOL)

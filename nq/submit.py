"""Submitting: fork a supervisor, which forks the job, which names its log and tells us both."""

import os

from common import program
from common.cli import exits
from common.cli.options import Arguments, whole_number
from common.jobs import joblog
from common.jobs.jobid import JobId
from common.jobs.queuedir import ARCHIVES, Queue
from common.process import descriptors
from common.process.signals import signal
from common.state import locks
from common.streams import output
from nq import job, ledger, supervisor

# Waiting for one of N jobs takes a thread and a descriptor for each.
MOST_JOBS = 1000
_LONGEST_REPLY = 8192


class Submission:
    def __init__(self, arguments: Arguments, words: list[str]) -> None:
        self.command = arguments.command()
        self.words = words
        self.jobs = arguments.get("--jobs", whole_number(1, MOST_JOBS), 1)
        self.if_ok = arguments.has("--if-ok")
        self.remove_log = arguments.has("--remove-log")
        self.quiet = arguments.has("--quiet")
        self.queue = Queue.chosen_by(arguments)


def submit(submission: Submission) -> JobId:
    """Returns the id, once the log exists and is locked."""
    for archive in filter(None, map(os.environ.get, ARCHIVES)):
        try:
            os.makedirs(archive, exist_ok=True)
        except OSError:
            continue  # If it still fails when the job ends, the log will say so.
    reader, reply = os.pipe()
    if os.fork() == 0:
        os.close(reader)
        program.end_with(lambda: _detach(submission, reply))
    os.close(reply)
    answer = os.fsdecode(os.read(reader, _LONGEST_REPLY))
    if not (job_id := JobId.parse(answer)):
        raise exits.Failure(answer or "the job was killed while it was being queued")
    exits.log(f"queued {job_id} in {submission.queue.path}")
    if not submission.quiet:
        output.write(1, f"{job_id}\n".encode())
    return job_id


def _tell(descriptor: int, text: str) -> None:
    try:
        os.write(descriptor, os.fsencode(text))
    except BrokenPipeError:
        pass  # The listener was killed, which is no reason to drop the job.
    os.close(descriptor)


def _full_path(queue: Queue) -> str:
    try:
        return os.path.abspath(queue.path)
    except OSError:
        return queue.path  # The working directory is gone.


def _refuse(queue: Queue, draft: str, reply: int, error: Exception) -> int:
    if isinstance(error, OSError):
        error = exits.cannot("queue a job", _full_path(queue), error)
    try:
        os.unlink(draft, dir_fd=queue.descriptor)
    except OSError:
        pass
    _tell(reply, exits.explain(error))
    return exits.FAILED


def _detach(submission: Submission, reply: int) -> int:
    queue, draft = submission.queue, ledger.draft_name()
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _redirect_to_new_log(queue, draft, submission.words)
        # The job locks this pipe while it waits, which gives the supervisor a lock to wait for.
        leash, collar = os.pipe()
        locks.try_lock(collar)
        reader, report = os.pipe()
        pid = os.fork()
    except Exception as error:
        return _refuse(queue, draft, reply, error)
    if pid == 0:
        os.close(leash)
        os.close(reader)
        return _become_job(submission, draft, collar, reply, report)
    supervisor.let_go_of_caller(keep=[queue.descriptor, leash, reader])
    name, _, waits = os.read(reader, _LONGEST_REPLY).decode().partition(" ")
    return supervisor.supervise(queue, name, pid, submission.remove_log, leash if waits else None)


def _redirect_to_new_log(queue: Queue, draft: str, words: list[str]) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
    log = os.open(draft, flags, 0o666, dir_fd=queue.descriptor)
    locks.lock(log)
    with open(log, "wb", closefd=False) as file:
        file.write(joblog.header(words))
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if os.isatty(0) or descriptors.was_closed(0):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _become_job(submission: Submission, draft: str, collar: int, reply: int, report: int) -> int:
    queue = submission.queue
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # `kill PID` must work, whoever submitted it.
    try:
        name, previous, listing = ledger.publish(queue, draft)
    except Exception as error:
        return _refuse(queue, draft, reply, error)
    waiter = job.Job(queue, name, submission.command, collar, submission.jobs)
    waiter.condition = previous if submission.if_ok else None
    blockers = waiter.blockers(listing)
    _tell(report, f"{name} waits" if blockers else name)
    _tell(reply, name)
    return waiter.run_after(blockers)

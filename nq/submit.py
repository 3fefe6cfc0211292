"""Queueing a job, which takes three processes.

1. nq forks the supervisor, and waits for the job's id or an error message on the `reply` pipe.
2. The supervisor creates and locks the log under a temporary name, and forks the job.
3. The job renames the log to its id, which holds its pid. It sends the id to nq on `reply`, and to
   the supervisor on the `report` pipe, followed by " waits" if it cannot start yet.
"""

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
from nq import flock, job, order, supervisor
from nq.state import Job, Supervisor

# Waiting for one of N jobs takes a thread and a descriptor for each.
MOST_JOBS = 1000
_LONGEST_REPLY = 8192


class Submission:
    """A request to queue a command, as read from the command line."""

    def __init__(self, arguments: Arguments) -> None:
        self.command = arguments.command()
        # The whole command line, for the log's first line.
        self.words = arguments.words
        self.jobs = arguments.get("--jobs", whole_number(1, MOST_JOBS), 1)
        self.if_ok = arguments.has("--if-ok")
        self.remove_log = arguments.has("--remove-log")
        self.quiet = arguments.has("--quiet")
        self.queue = Queue.chosen_by(arguments)


def submit(submission: Submission) -> JobId:
    """Queue the job, and return its id once its log exists and is locked."""
    for archive in filter(None, map(os.environ.get, ARCHIVES)):
        try:
            os.makedirs(archive, exist_ok=True)
        except OSError:
            continue  # If it still fails when the job ends, the log will say so.
    reader, reply = os.pipe()
    if os.fork() == 0:
        os.close(reader)
        program.end_with(lambda: _become_supervisor(submission, reply))
    os.close(reply)
    answer = os.fsdecode(os.read(reader, _LONGEST_REPLY))
    if not (job_id := JobId.parse(answer)):
        raise exits.Failure(answer or "the job was killed while it was being queued")
    exits.log(f"queued {job_id} in {submission.queue.path}")
    if not submission.quiet:
        output.write(1, f"{job_id}\n".encode())
    return job_id


def _send_and_close(descriptor: int, text: str) -> None:
    try:
        os.write(descriptor, os.fsencode(text))
    except BrokenPipeError:
        pass  # The reader was killed, but the job should still run.
    os.close(descriptor)


def _full_path(queue: Queue) -> str:
    try:
        return os.path.abspath(queue.path)
    except OSError:
        return queue.path  # The working directory is gone.


def _report_failure(queue: Queue, draft: str, reply: int, error: Exception) -> int:
    if isinstance(error, OSError):
        error = exits.cannot("queue a job", _full_path(queue), error)
    try:
        os.unlink(draft, dir_fd=queue.descriptor)
    except OSError:
        pass
    _send_and_close(reply, exits.explain(error))
    return exits.FAILED


def _become_supervisor(submission: Submission, reply: int) -> int:
    queue, draft = submission.queue, order.draft_name()
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _redirect_to_new_log(queue, draft, submission.words)
        # flock(1) cannot wait for a child, so the job holds a lock on this pipe until it starts
        # or dies, and the supervisor parks on the other end. No data passes through it.
        job_started, waiting_lock = os.pipe()
        locks.try_lock(waiting_lock)
        reader, report = os.pipe()
        pid = os.fork()
    except Exception as error:
        return _report_failure(queue, draft, reply, error)
    if pid == 0:
        os.close(job_started)
        os.close(reader)
        return _become_job(submission, draft, waiting_lock, reply, report)
    supervisor.detach_from_submitter(keep=[queue.descriptor, job_started, reader])
    name, _, waits = os.read(reader, _LONGEST_REPLY).decode().partition(" ")
    state = Supervisor(queue, JobId.parse(name), pid=pid, remove_log=submission.remove_log)
    if waits:
        flock.park(state, job_started)
    return supervisor.supervise(state)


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


def _become_job(
    submission: Submission, draft: str, waiting_lock: int, reply: int, report: int
) -> int:
    queue = submission.queue
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Even if the submitter ignores TERM.
    try:
        job_id, previous, listing = order.publish(queue, draft)
    except Exception as error:
        return _report_failure(queue, draft, reply, error)
    state = Job(
        queue,
        job_id,
        submission.command,
        waiting_lock=waiting_lock,
        max_jobs=submission.jobs,
        prerequisite=previous if submission.if_ok else None,
    )
    blockers = job.find_blockers(state, listing)
    _send_and_close(report, f"{job_id} waits" if blockers else job_id)
    _send_and_close(reply, job_id)
    return job.run(state, blockers)

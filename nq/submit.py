"""Queueing a job, which takes three processes.

1. nq forks the supervisor, and waits for the job's id or an error message on the `reply` pipe.
2. The supervisor creates and locks the log under a temporary name, and forks the job.
3. The job renames the log to its id, which holds its pid. It sends the id to nq on `reply`, and to
   the supervisor on the `report` pipe. Both pipes close when it starts. If its wait is a long one,
   it closes them sooner, after telling the supervisor to park.
"""

import os
import stat
import time

from common import program
from common.cli import exits
from common.cli.options import Arguments, whole_number
from common.jobs import joblog, notes
from common.jobs.jobid import JobId
from common.jobs.joblog import Log
from common.jobs.queuedir import ARCHIVES, Queue
from common.process import descriptors
from common.process.signals import signal
from common.state import locks
from common.streams import output
from nq import flock, job, order, supervisor, turn
from nq.options import MOST_JOBS
from nq.state import Job, Supervisor

_LONGEST_REPLY = 8192
_PARK = " park"


class Submission:
    """A request to queue a command, as read from the command line."""

    def __init__(self, arguments: Arguments, queue: Queue | None = None) -> None:
        self.command = arguments.command()
        # The whole command line, for the log's first line.
        self.words = arguments.words
        self.jobs = arguments.get("--jobs", whole_number(1, MOST_JOBS), 1)
        self.if_ok = arguments.has("--if-ok")
        self.if_all_ok = arguments.has("--if-all-ok")
        # An urgent job that waited for the outcome of those that yield to it would never start.
        arguments.one_of("--first", "--if-ok", "--if-all-ok")
        self.urgent_at = time.time_ns() if arguments.has("--first") else 0
        self.reads_stdin = not arguments.has("--no-stdin")
        self.remove_log = arguments.has("--remove-log")
        self.quiet = arguments.has("--quiet")
        self.queue = queue or Queue.chosen_by(arguments)

    def announce(self, job_id: JobId) -> None:
        exits.log(f"queued {job_id} in {self.queue.path}")
        if not self.quiet:
            output.write(1, f"{job_id}\n".encode())


def submit(submission: Submission) -> JobId:
    """Queue the job, and return its id once its log exists and is locked."""
    job_id, until_started = start(submission)
    os.close(until_started)
    submission.announce(job_id)
    return job_id


def start(submission: Submission) -> tuple[JobId, int]:
    """Queue the job. Also returns a pipe that closes when it starts or settles down to wait."""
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
    return job_id, reader


def _send(descriptor: int, text: str) -> None:
    try:
        os.write(descriptor, os.fsencode(text))
    except BrokenPipeError:
        return  # The reader was killed, but the job should still run.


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
    _send(reply, exits.explain(error))
    return exits.FAILED


def _become_supervisor(submission: Submission, reply: int) -> int:
    queue, draft = submission.queue, order.draft_name()
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _redirect_to_new_log(queue, draft, submission.words)
        _choose_stdin(submission.reads_stdin)
        reader, report = os.pipe()
        pid = os.fork()
    except Exception as error:
        return _report_failure(queue, draft, reply, error)
    if pid == 0:
        os.close(reader)
        return _become_job(submission, draft, reply, report)
    supervisor.detach_from_submitter(keep=[queue.descriptor, reader])
    with open(reader, "rb") as pipe:
        name, must_park, _ = pipe.read().decode().partition(_PARK)
    state = Supervisor(queue, JobId.parse(name), pid=pid, remove_log=submission.remove_log)
    # flock(1) cannot wait for a child, but the job's marker is locked until it starts or dies.
    if must_park and (marker := turn.open_marker(queue, name)):
        flock.park(state, marker.descriptor)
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


def _choose_stdin(is_wanted: bool) -> None:
    if not is_wanted or os.isatty(0) or descriptors.was_closed(0):
        own = os.open(os.devnull, os.O_RDONLY)
    elif stat.S_ISREG(os.fstat(0).st_mode) and (offset := os.lseek(0, 0, os.SEEK_CUR)):
        # A loop is reading this file, and would lose its place if the job shared it.
        try:
            own = os.open("/proc/self/fd/0", os.O_RDONLY)
        except OSError:
            return  # Only Linux can open it anew.
        os.lseek(own, offset, os.SEEK_SET)
    else:
        return
    os.dup2(own, 0)
    os.close(own)


def _become_job(submission: Submission, draft: str, reply: int, report: int) -> int:
    queue = submission.queue
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Even if the submitter ignores TERM.
    try:
        held = order.lock(queue)
        state, listing = _join_queue(submission, draft)
        _send(report, state.id)
        if obstacle := job.start_if_free(state, listing):
            turn.mark_waiting(state)
        locks.release(held)
    except Exception as error:
        return _report_failure(queue, draft, reply, error)
    _send(reply, state.id)
    pipes = [report, reply]

    def on_long_wait() -> None:
        if pipes:
            _send(report, _PARK)
        while pipes:
            os.close(pipes.pop())

    return job.run(state, listing, obstacle, on_long_wait)


def _join_queue(submission: Submission, draft: str) -> tuple[Job, list[str]]:
    """Also returns the names that were in the directory."""
    queue = submission.queue
    job_id, previous, listing = order.publish(queue, draft)
    state = Job(
        queue,
        job_id,
        submission.command,
        max_jobs=submission.jobs,
        prerequisite=previous if submission.if_ok else None,
        needs_all_ok=submission.if_all_ok,
    )
    log = Log(job_id, 1, queue.descriptor)
    notes.write(log, "queue", queue.identity())
    try:
        notes.write(log, "directory", os.getcwd())
    except OSError:
        pass  # The working directory is gone.
    if submission.urgent_at:
        turn.make_urgent(state, listing, submission.urgent_at)
    return state, listing

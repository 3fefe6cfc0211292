"""A single job, which takes three processes.

1. nq forks the supervisor, and waits for the job's id or an error message on the `reply` pipe.
2. The supervisor creates and locks the log under a temporary name, and forks the job.
3. The job enters the queue under an id that holds its pid. It sends the id to nq on `reply`, and to
   the supervisor on the `report` pipe, which closes when it starts or begins a long wait.
4. The job waits for its turn, and execs the command. Until then it keeps its record locked, and the
   next job parks on that lock, so only the first job that waits is awake.
5. The supervisor waits for the job's session to empty, and records how the job ended. On a full
   disk it keeps the log locked until it can.

A crash before step 3 leaves only the log's draft, which --clean removes. If the supervisor is
KILLed later, the job goes on and holds the log's lock itself. Nobody records its end, so it is then
lost.
"""

import os
import time

from runutils.common.cli import exits
from runutils.common.jobs import jobid, joblog, records
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.watch import POLL_CONTROLS, Watch
from runutils.common.process import launch, loop, programs
from runutils.common.system import descriptors, processes, signals
from runutils.common.system.signals import signal
from runutils.nq.running import parking, room
from runutils.nq.running.schedule import Obstacle, Schedule
from runutils.nq.running.submission import Submission, begin_log, detach, end_event

# A wait shorter than this is not worth parking the supervisor, which costs a start of Python.
BRIEF_WAIT = 0.25
# Nothing tells us when a process leaves a session, so we poll, at growing intervals in seconds.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 0.005, 1.0
# About one job in this many removes old records when it is over.
_CLEANUP_PERIOD = 256


def submit(submission: Submission, row: list[tuple[str, str]]) -> str:
    """Queue the job, and return its id once its log exists and is locked.

    `row` has the fields that go before the job in its record, such as a rerun's link.
    """
    try:
        answer = detach(lambda reply: _fork_job(submission, row, reply))
    except OSError as error:
        raise submission.failure(error) from None
    if not jobid.is_id(answer):
        raise exits.Failure(answer or "the job was killed while it was being queued")
    return answer


def _send(pipe: int, text: str) -> None:
    try:
        os.write(pipe, os.fsencode(text))
    except BrokenPipeError:
        return  # The reader was killed, but the job should still run.


def _fork_job(submission: Submission, row: list[tuple[str, str]], reply: int) -> int:
    """Steps 2 and 3. The parent goes on as the supervisor, and the child as the job."""
    queue, here = submission.queue, submission.queue.descriptor
    draft = "." + jobid.of(records.now(), os.getpid())
    try:
        _redirect_streams(submission, draft)
        reader, report = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(reader)
            os.setsid()
            with queue:
                order = submission.enter(os.getpid(), [*row, ("line", "")])
                _send(report, submission.name)
                os.rename(draft, submission.name, src_dir_fd=here, dst_dir_fd=here)
                obstacle = _try_to_start(submission, order)
    except Exception as error:
        if os.access(draft, os.F_OK, dir_fd=here):
            queue.remove(draft)
        _send(reply, str(submission.failure(error)))
        return exits.FAILED
    if pid:
        return _become_supervisor(Queue(here), pid, reader)
    _send(reply, submission.name)
    # The submitter's own locks are not ours to keep.
    descriptors.close_as_exec_would(but=[report, queue.state, *submission.descriptors()])
    if obstacle:
        wait_for_turn(submission, report)
    return execute(submission)


def _redirect_streams(submission: Submission, draft: str) -> None:
    """Create the log under that name, as our stdout and stderr. Drop a stdin that is not wanted."""
    log = joblog.create(draft, submission.queue.descriptor, submission.header_for(""))
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if "stdin" not in submission.settings:
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)


def _try_to_start(submission: Submission, order: Schedule) -> Obstacle | None:
    """Under the queue's lock: count the job as running, or else return what is in its way."""
    if obstacle := submission.obstacle(order):
        return obstacle
    # It has its log already, so it runs even on a full disk. It may be the job that makes room.
    slot = order.free_slot()
    try:
        order.take_slot(slot, submission.name)
    except OSError:
        pass  # Its entry in the order still holds the others back.
    records.append(submission.file, records.event("start", 1))
    os.environ.update(begin_log(submission.name, 1, slot))
    return None


def wait_for_turn(submission: Submission, report: int | None = None) -> None:
    """Return once the job counts as running. If it parks, it wakes in `nq.park` instead.

    A job parks if it cannot start before one lock is free. Otherwise it watches the queue. As
    soon as the wait looks long, it tells the supervisor on `report` to park too.
    """
    queue = submission.queue
    watch, brief_until = Watch(queue), loop.deadline_after(BRIEF_WAIT)
    is_long, flock = False, None
    while True:
        with queue:
            if not (obstacle := _try_to_start(submission, Schedule(queue))):
                break
        lock = None
        if obstacle.lock and queue.is_locked(obstacle.lock):
            lock = queue.open(obstacle.lock)
        brief_left = loop.remaining(brief_until)
        if not is_long and (lock or not brief_left):
            is_long, flock = True, parking.find_flock(submission.file)
            if report:
                if flock:
                    _send(report, f" {flock}")
                os.close(report)
        if lock:
            watch.close()
            if flock:
                parking.park(flock, lock, "job", submission.name, submission.descriptors())
            joblog.wait(lock)  # We could not park, so we wait in Python.
        else:
            watch.wait(obstacle.names, brief_left or POLL_CONTROLS)
    watch.close()
    queue.announce_change()


def execute(submission: Submission) -> int:
    """Become the command, or raise why it does not run."""
    os.close(submission.file)  # Wakes the supervisor, and the next in line.
    submission.check_condition()
    path = programs.find(submission.command[0])
    # A spare descriptor keeps the log locked even if the supervisor is killed and the command
    # redirects its output.
    descriptors.pass_on(1)
    try:
        launch.become(path, submission.command)
    except OSError as error:
        raise programs.cannot_start(path, error.errno or 0) from None


def _become_supervisor(queue: Queue, pid: int, report: int) -> int:
    """Read the job's report, which is its id and, if we should park, the path of flock(1)."""
    descriptors.close_all_but([1, 2, queue.descriptor, report])
    for number in signals.ENDING:
        signal.signal(number, signal.SIG_IGN)  # So as to outlive the job.
    with open(report, "rb") as pipe:
        job_id, _, flock = os.fsdecode(pipe.read()).partition(" ")
    # flock(1) cannot wait for a child, but the job's record is locked until it starts or dies.
    if flock and (file := queue.open_state(job_id)) is not None:
        parking.park(flock, file, "supervisor", job_id, [queue.descriptor])
    return supervise(queue, job_id, pid)


def supervise(queue: Queue, job_id: str, pid: int) -> int:
    """Wait for the job, record how it ended, and put its log away."""
    returncode = _wait_for_session(job_id, pid)
    file = queue.open_state(job_id, os.O_RDWR | os.O_APPEND)
    submission = Submission(queue, job_id, file or -1)
    if file and os.fstat(file).st_uid == os.geteuid():
        submission.read(file)
    end = end_event(job_id, 1, returncode)
    while file and not room.append(file, end):
        time.sleep(room.RETRY_INTERVAL)
    submission.finish(job_id, os.dup(1), returncode)
    queue.announce_change()
    if job_id and jobid.milliseconds(job_id) % _CLEANUP_PERIOD == 0:
        from runutils.nq.running import retention

        retention.drop_old_successes(queue)
    return 0


def _wait_for_session(job_id: str, pid: int) -> int:
    """Wait for the job's process and the rest of its session. Returns the job's return code."""
    job = processes.Leader(pid)
    job.has_ended(waits=True)
    pause = _FIRST_INTERVAL
    while members := processes.in_session(pid, jobid.milliseconds(job_id) / 1000):
        processes.wait_for_exit(members[0], pause)
        pause = min(pause * 2, _LONGEST_INTERVAL)
    return job.reap()

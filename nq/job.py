"""The process that waits for its turn and then execs the command. Its stdout is the log."""

import fcntl
import os
import stat
import time

from common.cli import exits
from common.jobs import joblog, notes
from common.jobs.joblog import Log
from common.process import descriptors, executable, loop
from common.state import locks
from nq import flock, order, turn
from nq.state import Job
from nq.turn import Obstacle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

# A wait shorter than this is not worth parking the supervisor, which costs a start of Python.
BRIEF_WAIT = 0.25


def start_if_free(job: Job, listing: list[str]) -> Obstacle | None:
    """With the directory locked: mark the job as running, or else say what is in its way."""
    if obstacle := turn.find_obstacle(job, listing):
        return obstacle
    os.environ["NQSLOT"] = str(turn.take_slot(job))
    notes.write(Log(job.id, 1, job.queue.descriptor), "started", str(time.time_ns() // 10**6))
    try:
        os.write(1, joblog.STARTED)
        os.fchmod(1, stat.S_IMODE(os.fstat(1).st_mode) | stat.S_IXUSR)
    except OSError:
        pass  # The command is run even if the disk is full.
    if job.waiting_lock is not None:
        turn.remove_marker(job.queue, job.id)
        os.close(job.waiting_lock)  # Wakes the supervisor, and the next in line.
    return None


def resume(job: Job) -> "NoReturn":
    """Go on after being parked."""
    listing = job.queue.listing()
    run(job, listing, _look(job, listing), lambda: None)


def run(
    job: Job, listing: list[str], obstacle: Obstacle | None, on_long_wait: "Callable[[], None]"
) -> "NoReturn":
    """Wait until nothing is in the way, and exec the command."""
    watch = None
    brief_until = loop.deadline_after(BRIEF_WAIT)
    while obstacle:
        if obstacle.park_on is not None:
            if watch:
                watch.close()
                watch = None
            on_long_wait()
            _park(job, obstacle.park_on)
        elif watch is None:
            from nq.watch import Watch

            watch = Watch(job.queue)  # Look once more, as it hears only of later changes.
        elif left := loop.remaining(brief_until):
            watch.wait(left)
        else:
            on_long_wait()
            _drop_inherited_locks(job, obstacle.blockers)
            watch.wait_for_any(obstacle.blockers)
        obstacle = _look(job, listing)
    if watch:
        watch.close()
    _check_condition(job)
    _exec_command(job)


def _look(job: Job, listing: list[str]) -> Obstacle | None:
    held = order.lock(job.queue)
    try:
        return start_if_free(job, listing)
    finally:
        locks.release(held)


def _park(job: Job, awaited: int) -> None:
    _drop_inherited_locks(job, [])
    flock.park(job, awaited)
    # We could not park, so wait in Python.
    locks.lock(awaited, mode=fcntl.LOCK_SH)
    os.close(awaited)


def _drop_inherited_locks(job: Job, blockers: list[str]) -> None:
    """Close the log of the job that submitted us, or we would wait for a lock that we hold."""
    for log in filter(None, map(job.queue.open, [os.environ.get("NQJOBID", ""), *blockers])):
        for descriptor in descriptors.all_open():
            if _is_inherited_copy(descriptor, log):
                os.close(descriptor)
        log.close()


def _is_inherited_copy(descriptor: int, log: Log) -> bool:
    try:
        writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY
        return bool(writes) and os.path.sameopenfile(descriptor, log.descriptor)
    except OSError:
        return False  # A thread has just closed it.


def _check_condition(job: Job) -> None:
    if (previous := job.prerequisite) and previous.wait_for_returncode() != 0:
        raise exits.Failure(f"skipped, as the job before did not succeed: {previous.name}")
    if job.needs_all_ok:
        from nq import failures

        if failed := failures.any_before(job.queue, job.id):
            raise exits.Failure(f"skipped, as an earlier job did not succeed: {failed}")


def _exec_command(job: Job) -> "NoReturn":
    os.environ["NQJOBID"] = job.id
    path = executable.find(job.command[0])
    # A spare descriptor keeps the log locked even if the supervisor is killed and the command
    # redirects its output.
    descriptors.pass_on(1)
    loop.restore()
    try:
        executable.become(path, job.command)
    except OSError as error:
        raise executable.cannot_start(path, error.errno or 0) from None

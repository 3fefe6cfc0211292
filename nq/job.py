"""The process that waits for its turn and then execs the command. Its stdout is the log."""

import fcntl
import os
import stat

from common.cli import exits
from common.jobs import joblog
from common.jobs.joblog import Log
from common.process import descriptors, executable, loop
from common.state import locks
from nq import flock
from nq.state import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def find_blockers(job: Job, listing: list[str]) -> list[Log]:
    """Earlier jobs of which one must end before this one can start. Empty if it can start now.

    They are the newest that are unfinished: those tend to end last, so we wake least often.
    """
    found = []
    for log in job.queue.unfinished(listing, before=job.id):
        found.append(log)
        if len(found) == job.max_jobs:
            return found
    for log in found:
        log.close()
    return []


def run(job: Job, blockers: list[Log]) -> "NoReturn":
    """Wait until no earlier job is in the way, and exec the command.

    A job that parks while it waits enters here again, from `nq.park.wake`.
    """
    while blockers:
        _wait_for_any(job, blockers)
        blockers = find_blockers(job, job.queue.listing())
    previous = job.prerequisite
    failed = previous if previous and previous.wait_for_returncode() != 0 else None
    os.close(job.waiting_lock)  # Wakes the supervisor.
    _mark_running()
    if failed:
        raise exits.Failure(f"skipped, as the job before did not succeed: {failed.name}")
    _exec_command(job)


def _wait_for_any(job: Job, blockers: list[Log]) -> None:
    _drop_inherited_locks(blockers)
    if len(blockers) > 1:
        first = locks.lock_any([log.descriptor for log in blockers], mode=fcntl.LOCK_SH)
        if first is not None:
            locks.release(first)
        return
    flock.park(job, blockers[0].descriptor)
    # We could not park, so wait in Python.
    blockers[0].wait()
    blockers[0].close()


def _drop_inherited_locks(blockers: list[Log]) -> None:
    """Close any blocker's log that we inherited, or we would wait for a lock that we hold.

    That happens when one job submits another.
    """
    for descriptor in filter(os.get_inheritable, descriptors.all_open()):
        writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY
        if writes and any(os.path.sameopenfile(descriptor, log.descriptor) for log in blockers):
            os.close(descriptor)


def _mark_running() -> None:
    try:
        os.write(1, joblog.STARTED)
        os.fchmod(1, stat.S_IMODE(os.fstat(1).st_mode) | stat.S_IXUSR)
    except OSError:
        pass  # The command is run even if the disk is full.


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

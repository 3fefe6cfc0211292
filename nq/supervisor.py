"""The job's parent, which writes the status line and unlocks the log. Its stdout is the log."""

import errno
import os
import stat

from common.cli import exits
from common.jobs import joblog, notes
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import descriptors, processes, signals
from common.process.signals import signal
from common.state import locks
from nq import order, turn
from nq.state import Supervisor

# Nothing tells us when a process leaves a session, so we poll, at growing intervals in seconds.
_FIRST_INTERVAL = 0.005
_LONGEST_INTERVAL = 1.0


def detach_from_submitter(keep: list[int]) -> None:
    """Close the submitter's descriptors, and ignore signals so as to outlive the job."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in descriptors.all_open():
        if descriptor > 2 and descriptor not in keep:
            os.close(descriptor)
    for number in signals.ENDING:
        signal.signal(number, signal.SIG_IGN)


def supervise(state: Supervisor) -> int:
    """Wait for the job and the rest of its session, record how it ended, and unlock its log."""
    # Reaping the job only at the end keeps its pid from being reused while `nq -k` may signal it.
    os.waitid(os.P_PID, state.pid, os.WEXITED | os.WNOWAIT)
    _wait_for_session(state.pid)
    returncode = os.waitstatus_to_exitcode(os.waitpid(state.pid, 0)[1])
    try:
        _write_status(returncode)
        if state.id:
            turn.remove_marker(state.queue, state.id)
            order.record_returncode(state.queue, state.id, returncode)
            _remove_or_move_log(state.queue, state.id, returncode == 0, state.remove_log)
    finally:
        locks.unlock(1)  # Exiting is not enough: a daemon that the job started may share the lock.
        state.queue.announce_change()
    return 0


def _wait_for_session(session: int) -> None:
    pause = _FIRST_INTERVAL
    while members := processes.in_session(session):
        processes.wait_for_exit(members[0], pause)
        pause = min(pause * 2, _LONGEST_INTERVAL)


def _write_status(returncode: int) -> None:
    try:
        os.write(1, joblog.status_line(returncode))
        os.fchmod(1, stat.S_IMODE(os.fstat(1).st_mode) & ~stat.S_IXUSR)
    except OSError:
        return  # The disk is full, and the job will be listed as lost.


def _remove_or_move_log(queue: Queue, name: str, succeeded: bool, remove_log: bool) -> None:
    archive = os.environ.get("NQDONEDIR" if succeeded else "NQFAILDIR")
    log = Log(name, 1, queue.descriptor)
    try:
        if succeeded and remove_log:
            os.unlink(name, dir_fd=queue.descriptor)
            notes.remove(log)
        elif archive:
            _move(queue, name, archive)
            if moved := joblog.open_log(f"{archive}/{name}"):
                notes.copy(log, moved)
            notes.remove(log)
    except OSError as error:
        action = "remove the log" if succeeded and remove_log else f"move the log to '{archive}'"
        exits.say(f"cannot {action}: {error.strerror}")


def _move(queue: Queue, name: str, archive: str) -> None:
    os.makedirs(archive, exist_ok=True)
    try:
        os.rename(name, f"{archive}/{name}", src_dir_fd=queue.descriptor)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy(queue, name, archive)
        os.unlink(name, dir_fd=queue.descriptor)


def _copy(queue: Queue, name: str, archive: str) -> None:
    """Copy the log to another file system, where it appears whole or not at all."""
    import shutil

    draft = f"{archive}/.{name}"
    try:
        with open(os.open(name, os.O_RDONLY, dir_fd=queue.descriptor), "rb") as log:
            with open(draft, "xb") as copy:
                shutil.copyfileobj(log, copy)
            os.rename(draft, f"{archive}/{name}")
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)

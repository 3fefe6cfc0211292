"""The job's parent, which closes its log and lets the next job in. Its stdout is the log."""

import errno
import os
import stat

from common.cli import exits
from common.jobs import joblog
from common.jobs.queuedir import Queue
from common.process import descriptors, processes, signals
from common.process.signals import signal
from common.state import locks
from nq import ledger, park

# A process leaves a session without a sign, so we look again, less and less often.
_FIRST_LOOK = 0.005
_RAREST_LOOK = 1.0


def let_go_of_caller(keep: list[int]) -> None:
    """Hold none of the caller's descriptors, and outlive the job even at a shutdown."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in descriptors.all_open():
        if descriptor > 2 and descriptor not in keep:
            os.close(descriptor)
    for number in signals.ENDING:
        signal.signal(number, signal.SIG_IGN)


def supervise(queue: Queue, name: str, pid: int, remove_log: bool, leash: int | None) -> int:
    if leash is not None:
        state = [name, str(queue.descriptor), str(pid), "remove" if remove_log else ""]
        park.until_unlocked(leash, [queue.descriptor], "supervisor", state)
    # Unreaped, the job keeps its pid from strangers for as long as the log is locked.
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    _wait_for_session(pid)
    ending = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        _close_log(ending)
        if name:
            ledger.record_ending(queue, name, ending)
            _put_away(queue, name, ending == 0, remove_log)
    finally:
        locks.unlock(1)  # A daemon that the job left may still have the descriptor.
    return 0


def resume(state: list[str]) -> int:
    name, directory, pid, remove_log = state
    return supervise(Queue(int(directory)), name, int(pid), bool(remove_log), None)


def _wait_for_session(session: int) -> None:
    pause = _FIRST_LOOK
    while members := processes.in_session(session):
        processes.wait_for_exit(members[0], pause)
        pause = min(pause * 2, _RAREST_LOOK)


def _close_log(ending: int) -> None:
    try:
        os.write(1, joblog.status_line(ending))
        os.fchmod(1, stat.S_IMODE(os.fstat(1).st_mode) & ~stat.S_IXUSR)
    except OSError:
        return  # The disk is full, and the job will be listed as lost.


def _put_away(queue: Queue, name: str, succeeded: bool, remove_log: bool) -> None:
    archive = os.environ.get("NQDONEDIR" if succeeded else "NQFAILDIR")
    try:
        if succeeded and remove_log:
            os.unlink(name, dir_fd=queue.descriptor)
        elif archive:
            _move(queue, name, archive)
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

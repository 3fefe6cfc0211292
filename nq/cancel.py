"""nq -k: cancelling jobs, without ever signalling a process that has reused a job's pid."""

import os
from functools import partial

from common.cli import exits
from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import descriptors, processes, signals
from common.process.signals import signal
from common.process.tree import Tree
from common.state import holders
from nq.waiting import unfinished

GRACE = 5.0


def kill(queue: Queue, ids: list[str], everything: bool) -> int:
    if bool(ids) == everything:
        raise exits.Failure("--kill takes either job ids or --all")
    status = _cancel(queue, list(unfinished(queue, ids)))
    # A well-formed id without a log is no error: its log was moved or removed when it ended.
    for typed in ids:
        if not is_id(os.path.basename(typed)):
            raise exits.Failure(f"not a job id: '{typed}' (nq -l lists them)")
    return status


def _cancel(queue: Queue, names: list[str]) -> int:
    """End these jobs, with one log open at a time, and return nq's exit status.

    Waiting jobs are signalled first, newest first, so that ending one starts none of the others.
    """
    descriptors.raise_limit()
    was_waiting: dict[str, bool] = {}
    for name in sorted(names, key=os.path.basename, reverse=True):
        if log := queue.locate(name):
            was_waiting[name] = not log.is_marked_running() and bool(_pid_of(log))
            if was_waiting[name]:
                _send(log, signal.SIGTERM)
            log.close()
    status = 0
    for name in sorted(was_waiting, key=was_waiting.__getitem__):
        if (log := queue.locate(name)) and not _end(log, was_waiting[name]):
            exits.say(f"cannot cancel, as another user or host holds its lock: '{log.name}'")
            status = exits.FAILED
    return status


def _end(log: Log, was_signalled: bool) -> bool:
    """Returns whether the job is over. If not, a thread still waits on its log, left open."""
    is_over = was_signalled and log.wait(GRACE)
    if not is_over and (pid := _pid_of(log)):
        tree = Tree(pid, session=pid)
        tree.end(signals.DEFAULT_SEQUENCE, GRACE, partial(_send_to_group, pid), outwait=False)
    if not log.wait(GRACE):
        return False
    log.wait_for_returncode()
    log.close()
    return True


def _send_to_group(pid: int, number: int) -> None:
    # A job of C nq that is still waiting leads no group.
    process = processes.find(pid)
    signals.send(pid if process and process.group != pid else -pid, number)


def _send(log: Log, number: int) -> None:
    if pid := _pid_of(log):
        signals.send(pid, number)
        signals.send(pid, signal.SIGCONT)


def _pid_of(log: Log) -> int | None:
    """The job's pid, if the job is unfinished and that process is seen to belong to it."""
    pid = job_id.pid if (job_id := log.id) else 0
    if not 1 < pid < 2**31 or not log.is_unfinished():
        return None
    if not processes.has_proc():
        return pid
    file = os.fstat(log.descriptor)
    if holders.holds(pid, file):
        return pid
    # The job may have closed the log, or exited; then its supervisor or a child holds the lock.
    relatives = [processes.parent_of(pid), *processes.in_session(pid)]
    return pid if any(holders.holds(relative, file) for relative in relatives) else None

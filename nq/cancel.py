"""nq -k: cancelling jobs, without ever signalling a process that has reused a job's pid."""

import os
from functools import partial

from common.cli import exits
from common.jobs.joblog import Log
from common.process import processes, signals
from common.process.signals import signal
from common.process.tree import Tree
from common.state import holders

GRACE = 5.0


def cancel(logs: list[Log]) -> int:
    """End these jobs, and return nq's exit status.

    Waiting jobs are signalled first, newest first, so that ending one starts none of the others.
    """
    logs = sorted(logs, key=lambda log: log.name, reverse=True)
    waiting = [log for log in logs if not log.is_marked_running() and _pid_of(log)]
    for log in waiting:
        _send(log, signal.SIGTERM)
    status = 0
    for log in [log for log in logs if log not in waiting] + waiting:
        is_over = log in waiting and log.wait(GRACE)
        if not is_over and (pid := _pid_of(log)):
            tree = Tree(pid, session=pid)
            tree.end(signals.DEFAULT_SEQUENCE, GRACE, partial(_send_to_group, pid), outwait=False)
        if log.wait(GRACE):
            log.wait_for_returncode()
        else:
            exits.say(f"cannot cancel, as another user or host holds its lock: '{log.name}'")
            status = exits.FAILED
    return status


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

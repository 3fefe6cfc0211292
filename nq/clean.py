"""nq --clean: removing the logs of finished jobs, and what a killed nq left behind."""

import os
import time

from common.cli import exits
from common.jobs import notes
from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.state import directories, locks
from nq import order

# A new log is locked just after it is created under its temporary name. One that still has that
# name and no lock after this many seconds was left by an nq that was killed.
DRAFT_LIFETIME = 60


def clean(queue: Queue, keep_failed: bool, quiet: bool) -> int:
    removed = failed = 0
    for name in queue.listing():
        if name.startswith(".nq-wait-"):
            _remove_if_unlocked(queue, name)
        elif (is_id(name) or order.is_draft(name)) and (log := queue.open(name)):
            if not log.id:
                age = time.time() - os.fstat(log.descriptor).st_mtime
                if age > DRAFT_LIFETIME and not log.is_unfinished():
                    _remove(queue, log)
            elif not log.is_unfinished():
                has_failed = log.returncode() != 0 and not notes.read(log, "rerun")
                if not (has_failed and keep_failed):
                    _remove(queue, log)
                    removed += 1
                    failed += has_failed
            log.close()
    if failed and not quiet:
        logs = "1 log" if removed == 1 else f"{removed} logs"
        exits.say(f"removed {logs}, {failed} of failed or lost jobs (--keep-failed keeps those)")
    return 0


def _remove(queue: Queue, log: Log) -> None:
    directories.remove(f"{queue.path}/{log.name}")
    notes.remove(log)
    exits.log(f"removed {log.name}")


def _remove_if_unlocked(queue: Queue, name: str) -> None:
    lock = order.lock(queue)
    try:
        if file := queue.open(name):
            if not file.is_unfinished():
                directories.remove(f"{queue.path}/{name}")
            file.close()
    finally:
        locks.release(lock)

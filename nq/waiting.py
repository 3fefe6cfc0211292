"""nq -w and -t: waiting for jobs, however many, and telling how they ended."""

import os

from common.cli import exits
from common.jobs import joblog
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import descriptors
from nq import order

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SPARE_DESCRIPTORS = 16


def unfinished(queue: Queue, ids: list[str]) -> "Iterator[str]":
    """The unfinished jobs among `ids`, or in the whole queue if it is empty."""
    logs = filter(None, map(queue.locate, ids)) if ids else queue.unfinished(queue.listing())
    for log in logs:
        is_unfinished = not ids or log.is_unfinished()
        log.close()
        if is_unfinished:
            yield log.path


def wait(queue: Queue, ids: list[str], quiet: bool) -> int:
    for _ in _as_they_end(queue, list(unfinished(queue, ids)), quiet):
        pass
    return 0


def _as_they_end(queue: Queue, names: list[str], quiet: bool) -> "Iterator[tuple[str, Log]]":
    """Wait for each job, oldest first, and yield its name and its open log.

    As many logs as the limit allows are opened ahead, since they may be moved or removed before we
    get to them.
    """
    if not names:
        return
    names = sorted(set(names), key=os.path.basename)
    room = max(descriptors.raise_limit() - len(descriptors.all_open()) - _SPARE_DESCRIPTORS, 1)
    held: dict[str, Log | None] = {}
    progress = None
    if not quiet and not exits.is_verbose() and os.isatty(2):
        from nq.progress import Progress

        progress = Progress(queue, names, held)
    held.update((name, queue.locate(name)) for name in names[:room])
    try:
        for position, name in enumerate(names):
            if log := held.get(name):
                _refuse_own(log)
                exits.log(f"waiting for {log.name}")
                if progress:
                    progress.show_until_over(name, log)
                log.wait_for_returncode()
                yield name, log
                log.close()
            held.pop(name, None)
            for following in names[position + room : position + room + 1]:
                held[following] = queue.locate(following)
    finally:
        if progress:
            progress.erase()


def _refuse_own(log: Log) -> None:
    if (job_id := log.id) and job_id == os.environ.get("NQJOBID") and job_id.pid == os.getsid(0):
        raise exits.Failure(f"a job cannot wait for itself: '{log.name}'")


def wait_for_status(queue: Queue, ids: list[str], quiet: bool) -> int:
    """Wait for the jobs, and return the status of the first that failed, or 0."""
    from common.jobs import notes
    from nq import failures

    names = [failures.latest_run(queue, typed) for typed in ids] or list(map(str, queue.ids()))
    returncodes: dict[str, int | None] = dict.fromkeys(names, 0)
    pending, after_lost = [], False
    for name in returncodes:
        if log := queue.locate(name):
            if log.is_unfinished():
                pending.append(name)
            elif (returncode := log.wait_for_returncode(after_lost)) != 0:
                after_lost = after_lost or returncode is None
                returncodes[name] = 0 if notes.read(log, "rerun") else returncode
            log.close()
        elif (last := order.last_submitted(queue))[0] == os.path.basename(name):
            returncodes[name] = last[1]
        elif name in ids:
            raise queue.no_such_job(name)
    if not ids:
        for log in failures.moved_away(queue):
            if not notes.read(log, "reported") and not notes.read(log, "rerun"):
                returncodes[log.name] = log.returncode()
    for name, log in _as_they_end(queue, pending, quiet):
        returncodes[name] = log.returncode()
    failed = [name for name in (names if ids else sorted(returncodes)) if returncodes[name] != 0]
    if not failed:
        return 0
    failures.mark_reported(queue, failed)
    if (returncode := returncodes[failed[0]]) is None:
        raise exits.Failure(f"the job was lost, and has no status: '{failed[0]}'")
    return joblog.status_of(returncode)

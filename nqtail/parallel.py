"""nqtail -p: following all running jobs at once."""

import threading
from collections.abc import Callable

from common.jobs.joblog import Log
from nqtail.backlog import Backlog
from nqtail.changes import Changes
from nqtail.printers import Printer


def follow(
    backlog: Backlog, changes: Changes, printer_of: Callable[[Log], Printer], forever: bool
) -> None:
    """A job gets a thread only once it has started, which an event on the directory tells us."""
    followed: dict[threading.Event, Printer] = {}
    to_check = set(backlog.names())
    after_lost = False

    def begin(log: Log) -> None:
        nonlocal after_lost
        printer = printer_of(log)
        if log.is_unfinished():
            followed[changes.watch_job(log)] = printer
        else:
            after_lost = log.wait_for_returncode(after_lost) is None
            printer.finish()

    while True:
        for over, printer in list(followed.items()):
            if over.is_set():
                printer.finish()
                del followed[over]
        for name in sorted(to_check):
            if len(followed) >= backlog.descriptor_limit // 2:
                break
            to_check.remove(name)
            if log := backlog.take_unless_waiting(name):
                begin(log)
        # A waiting job may be killed without any event, so we always wait on some job's lock.
        while not followed and (log := backlog.take()):
            begin(log)
        if not followed and not forever:
            return
        for printer in followed.values():
            printer.catch_up()
        changed = changes.wait()
        backlog.add_new_jobs(changed)
        to_check.update(backlog.names() if changed is None else changed)

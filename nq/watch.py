"""How the job at the head of the line sleeps until something may have changed."""

import fcntl
import os

from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import loop
from common.process.signals import signal

# A job that ends, and a change of the controls, touch the directory. A job that is lost does not,
# nor one on another host, so a few locks are watched too, each by a thread. More are polled.
MOST_THREADS = 4
POLL_ALL, POLL_LOCKS, POLL_CONTROLS = 0.25, 1.0, 10.0


class Watch:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._has_news = False
        self._threads: dict[str, loop.Task] = {}
        loop.add_listener(self._on_signal)
        self._directory = os.open(".", os.O_RDONLY, dir_fd=queue.descriptor)
        self._is_notified = _notify_of_touches(self._directory)

    def _on_signal(self, number: int, _from_terminal: bool) -> None:
        self._has_news = True
        loop.act_as_usual(number)

    def wait(self, timeout: float) -> None:
        timeout = min(timeout, POLL_CONTROLS if self._is_notified else POLL_ALL)
        loop.wait(lambda: self._has_news, timeout)
        self._has_news = False

    def wait_for_any(self, blockers: list[str]) -> None:
        self._threads = {name: task for name, task in self._threads.items() if not task.done}
        for name in blockers:
            if name not in self._threads and len(self._threads) < MOST_THREADS:
                if not (log := self._queue.open(name)):
                    return
                self._threads[name] = loop.Task(_wait_for_end, log)
        self.wait(POLL_CONTROLS if self._threads.keys() >= set(blockers) else POLL_LOCKS)

    def close(self) -> None:
        """Leave signals as the submitter set them, ready for exec."""
        os.close(self._directory)
        loop.restore()


def _wait_for_end(log: Log) -> None:
    try:
        fcntl.flock(log.descriptor, fcntl.LOCK_SH)
    finally:
        log.close()


def _notify_of_touches(directory: int) -> bool:
    """Have Linux wake our loop when the directory, or a log in it, is touched."""
    try:
        fcntl.fcntl(directory, fcntl.F_SETSIG, signal.SIGCHLD)
        events = fcntl.DN_ATTRIB | fcntl.DN_MULTISHOT
        fcntl.fcntl(directory, fcntl.F_NOTIFY, events)
    except (AttributeError, OSError):
        return False
    return True

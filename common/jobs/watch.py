"""Sleeping until something in a queue may have changed.

A wait may end for no reason, so the caller looks again after each. Three things end a wait:

- A change in `.nq/`. Whoever ends a job or sets a control touches that directory, and the kernel
  tells us with a signal. Where it cannot, we poll.
- A lock that is freed. A job that is lost touches nothing, nor does one of C nq or on another host.
  So a thread waits for each lock that the caller names. If there are too many, we poll.
- The timeout, which catches a control that was set on another host.
"""

import fcntl
import os

from runutils.common.cli import exits
from runutils.common.jobs.queuedir import Queue
from runutils.common.process import loop
from runutils.common.system import watching
from runutils.common.system.signals import signal

MOST_THREADS = 4
# Seconds between looks: where the kernel tells us nothing, while some lock has no thread, and else.
POLL_ALL, POLL_LOCKS, POLL_CONTROLS = 0.25, 1.0, 10.0


class Watch:
    """A subscription to one queue. It handles signals from its first `wait` until `close`."""

    def __init__(self, queue: Queue, writes: bool = False) -> None:
        """With `writes`, also wake for each new file, and each write to a log or a record."""
        self._queue = queue
        self._writes = writes
        # By a file's name, the thread that waits for its lock.
        self._threads: dict[str, loop.Task] = {}
        # For each directory that we watch, our own descriptor of it. Closing that ends the events.
        self._watched: dict[int, int] = {}
        # Open while we hear only of cancellations.
        self._cancels: int | None = None
        self._has_event = self._must_poll = self._is_listening = False

    def on_signal(self, number: int, _from_terminal: bool) -> None:
        self._has_event = True
        loop.act_as_usual(number)

    def _subscribe(self, directory: int) -> None:
        """Have events in that directory wake our loop, or else poll from now on."""
        if directory < 0 or directory in self._watched:
            return
        self._watched[directory] = copy = os.open(".", os.O_RDONLY, dir_fd=directory)
        self._has_event = True
        if not watching.signal_on_change(copy, signal.SIGCHLD, self._writes):
            self._must_poll = True

    def _unsubscribe(self, directory: int) -> None:
        if directory in self._watched:
            os.close(self._watched.pop(directory))

    def hear_only_cancellations(self, only: bool) -> None:
        """With True, sleep through the starts and ends of other jobs. Locks still wake us."""
        if only and self._cancels is None:
            self._cancels = self._queue.open_cancels()
            if self._cancels is not None:
                self._unsubscribe(self._queue.state)
        elif not only and self._cancels is not None:
            self._unsubscribe(self._cancels)
            os.close(self._cancels)
            self._cancels = None

    def wait(self, names: list[str], timeout: float | None = POLL_CONTROLS) -> None:
        """Wait for a change, or for the lock of one of these files in the queue to be freed."""
        if not self._is_listening:
            loop.add_listener(self.on_signal)
            # The first wait returns at once, as we hear only of changes from now on.
            self._has_event = self._is_listening = True
        self._subscribe(self._queue.state if self._cancels is None else self._cancels)
        if self._writes:
            self._subscribe(self._queue.descriptor)
        if not self._has_event:
            if not self._watch_locks(names):
                timeout = loop.sooner(timeout, POLL_LOCKS)
            if self._must_poll:
                timeout = loop.sooner(timeout, POLL_ALL)
        loop.wait(lambda: self._has_event, timeout)
        self._has_event = False

    def _watch_locks(self, names: list[str]) -> bool:
        """Start a thread for each of these locks that has none. Returns whether all have one."""
        self._threads = {name: task for name, task in self._threads.items() if not task.done}
        for name in names:
            has_room = name not in self._threads and len(self._threads) < MOST_THREADS
            if has_room and (log := self._queue.open(name)) is not None:
                try:
                    self._threads[name] = loop.Task(_wait_for_unlock, log)
                except exits.Failure:
                    os.close(log)  # The limit on processes leaves no room for a thread.
        return self._threads.keys() >= set(names)

    def close(self) -> None:
        """Leave signals as our caller set them, ready for exec."""
        while self._watched:
            os.close(self._watched.popitem()[1])
        self._threads, self._is_listening = {}, False
        loop.restore()


def _wait_for_unlock(log: int) -> None:
    with open(log, "rb", buffering=0):
        fcntl.flock(log, fcntl.LOCK_SH)

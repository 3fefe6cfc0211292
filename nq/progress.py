"""The line that `nq -w` keeps up to date on a terminal."""

import fcntl
import os
import time

from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import loop
from common.state import locks
from nq import controls

_INTERVAL = 0.5
# Counting tests every job's lock, so a long queue is counted less often.
_INTERVAL_PER_JOB = 0.0005


class Progress:
    def __init__(self, queue: Queue, names: list[str], held: dict[str, Log | None]) -> None:
        """`held` has the logs that the caller keeps open."""
        self._queue, self._held = queue, held
        self._left = set(names)
        self._total = len(self._left)
        self._failed = 0
        self._began = self._due = time.monotonic()
        self._width_shown = 0

    def show_until_over(self, name: str, log: Log) -> None:
        over: list[bool] = []

        def watch() -> None:
            fcntl.flock(log.descriptor, fcntl.LOCK_SH)
            locks.unlock(log.descriptor)
            over.append(True)
            loop.wake()

        if log.is_unfinished():
            task = loop.Task(watch)
            while not over:
                if time.monotonic() >= self._due:
                    self._show(self._describe())
                    self._due = time.monotonic() + _INTERVAL + len(self._left) * _INTERVAL_PER_JOB
                loop.wait(lambda: over or task.error, max(self._due - time.monotonic(), 0))
                task.check()
        self._count_as_over(name, log)

    def erase(self) -> None:
        if self._width_shown:
            self._show("")

    def _count_as_over(self, name: str, log: Log | None) -> None:
        if name in self._left:
            self._left.remove(name)
            self._failed += bool(log and log.returncode() != 0)

    def _count_running(self) -> int:
        running = 0
        for name in list(self._left):
            # A descriptor of our own, as testing a lock would disturb the one that is waited on.
            log = self._queue.locate(name)
            if log and log.is_unfinished():
                running += log.is_marked_running()
            else:
                self._count_as_over(name, log or self._held.get(name))
            if log:
                log.close()
        return running

    def _describe(self) -> str:
        running = self._count_running()
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        parts = [f"{self._total - len(self._left)}/{self._total} finished", f"{running} running"]
        if self._failed:
            parts.append(f"{self._failed} failed")
        if controls.is_paused(self._queue):
            parts.append("paused")
        return f"nq: {', '.join(parts)}, {minutes}:{seconds:02}"

    def _show(self, line: str) -> None:
        try:
            if _is_in_background():
                return
            room = (os.get_terminal_size(2).columns or 80) - 1
            padded = line.ljust(self._width_shown)[:room]
            os.write(2, f"\r{padded}".encode() + (b"" if line else b"\r"))
        except OSError:
            return  # The terminal is gone, but the jobs are still to be waited for.
        self._width_shown = len(line)


def _is_in_background() -> bool:
    try:
        return os.tcgetpgrp(2) != os.getpgrp()
    except OSError:
        return False  # It is not our controlling terminal.

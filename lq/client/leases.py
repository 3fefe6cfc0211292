"""The lines that a worker holds: leasing, renewing and settling them, through any restart.

Each request has a thread, so that a server that is away never holds up commands or signals.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from common.cli import exits
from common.process import loop
from lq.client.remote import RUNNING, TODO, Remote, Unreachable

# A server that has never answered is more likely a typo than a restart.
FIRST_CONTACT_PATIENCE = 5.0
GIVE_BACK_PATIENCE = 5.0
LONGEST_RETRY_PAUSE = 1.0
IDLE_WAIT = 50.0
# Nothing tells a draining worker that the last line has been settled, so it looks.
DRAIN_WAIT = 0.25


class Terms(NamedTuple):
    most: int
    seconds: float
    tries: int
    drain: bool


class Leases:
    def __init__(self, remote: Remote, terms: Terms, say: Callable[[str], None]) -> None:
        # Held, and for the worker to start.
        self.arrived: deque[bytes] = deque()
        self._remote = remote
        self._terms = terms
        self._say = say
        # A line is here until the server has heard how it went.
        self._held: list[bytes] = []
        self._has_room = loop.Semaphore()
        self._wants_more = True
        self._wait = 0.0
        self._give_up_at = loop.deadline_after(FIRST_CONTACT_PATIENCE)
        self._is_cut_off = False
        self._fetcher = loop.Task(self._fetch_while_wanted)
        self._tasks = [self._fetcher, loop.Task(self._renew_for_ever)]

    @property
    def has_news(self) -> bool:
        return bool(self.arrived) or any(task.done for task in self._tasks)

    def check(self) -> bool:
        """Whether more lines may come. Raises what any request raised."""
        for task in [task for task in self._tasks if task.done]:
            self._tasks.remove(task)
            task.check()
        return self._fetcher in self._tasks

    def settle(self, line: bytes, target: str) -> None:
        self._tasks.append(loop.Task(self._settle, line, target))

    def stop_fetching(self) -> None:
        self._wants_more = False
        self._has_room.post()
        self._remote.stop_waiting()

    def close(self) -> None:
        """Give back the lines that never started, and wait for the server to hear of them all."""
        deadline = loop.deadline_after(GIVE_BACK_PATIENCE)
        loop.wait(lambda: self._fetcher.done, loop.remaining(deadline))
        while self.arrived:
            self.settle(self.arrived.popleft(), TODO)
        if not loop.wait(lambda: not self._held, loop.remaining(deadline)):
            self._say("the server is away; our lines return when their leases expire")

    def _fetch_while_wanted(self) -> None:
        while self._wants_more:
            if len(self._held) < self._terms.most:
                self._persist(self._fetch)
            else:
                self._has_room.wait()

    def _fetch(self) -> None:
        if not self._wants_more:
            return
        most, seconds, tries, drain = self._terms
        lines = self._remote.lease(most - len(self._held), seconds, tries, self._wait)
        self._held.extend(lines)
        self.arrived.extend(lines)
        loop.wake()
        # Only a request that does not wait tells at once that the queue has run dry.
        self._wait = 0 if lines else DRAIN_WAIT if drain else IDLE_WAIT
        if drain and not self._held:
            sizes = self._remote.sizes()
            if not sizes[TODO] and not sizes[RUNNING]:
                self._wants_more = False

    def _settle(self, line: bytes, target: str) -> None:
        def move() -> None:
            if not self._remote.settle(line, target):
                self._say(f"no longer ours, so it may run again: '{os.fsdecode(line)}'")
            elif exits.is_verbose():
                self._say(f"{target[1:] or 'given back'}: '{os.fsdecode(line)}'")

        try:
            self._persist(move)
        finally:
            self._held.remove(line)
            self._has_room.post()

    def _renew_for_ever(self) -> None:
        while True:
            time.sleep(min(self._terms.seconds / 3, IDLE_WAIT))
            if self._held:
                self._persist(lambda: self._remote.renew(self._held[:], self._terms.seconds))

    def _persist(self, request: Callable[[], object]) -> None:
        pause = 0.05
        while True:
            try:
                request()
            except Unreachable as error:
                self._report(f"cannot reach {self._remote.address}: {error}")
                time.sleep(pause)
                # A server that is back must hear of a lease before it runs out.
                pause = min(pause * 2, LONGEST_RETRY_PAUSE, max(self._terms.seconds / 6, 0.05))
            else:
                self._give_up_at, self._is_cut_off = None, False
                return

    def _report(self, outage: str) -> None:
        if loop.remaining(self._give_up_at) == 0:
            raise exits.Failure(outage)
        if self._wants_more and not self._is_cut_off and not self._give_up_at:
            self._is_cut_off = True
            self._say(f"{outage}; still trying")

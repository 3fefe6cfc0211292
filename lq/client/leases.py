"""Leases lines for a worker, renews the leases, and reports each line's result to the server.

Requests are retried in threads, so an unreachable server never holds up commands or signals.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from common.cli import exits
from common.process import loop
from lq.client.remote import DONE, FAILED, RUNNING, TODO, Remote, Unreachable

# A server that has never answered is more likely a typo than a restart.
FIRST_CONTACT_TIMEOUT = 5.0
GIVE_BACK_TIMEOUT = 5.0
LONGEST_RETRY_PAUSE = 1.0
IDLE_WAIT = 50.0
# The server does not announce that the last line is settled, so --drain polls this often.
DRAIN_WAIT = 0.25


class Terms(NamedTuple):
    """How many lines to hold at once, the lease's terms, and whether to stop on an empty queue."""

    most: int
    seconds: float
    tries: int
    drain: bool


class Lease:
    """One line that we hold."""

    def __init__(self, line: bytes, holder: str) -> None:
        self.line = line
        self.holder = holder
        self.is_renewed = True
        # Whether it ran out and another holder took the line, so that our command must end.
        self.is_taken = False


class Leases:
    def __init__(self, remote: Remote, terms: Terms, say: Callable[[str], None]) -> None:
        # Leased lines whose commands the worker has yet to start.
        self.arrived: deque[Lease] = deque()
        self._remote = remote
        self._terms = terms
        self._say = say
        # Every line that we have leased and whose result the server has yet to confirm.
        self._held: list[Lease] = []
        self._has_room = loop.Semaphore()
        self._wants_more = True
        self._wait = 0.0
        self._give_up_at = loop.deadline_after(FIRST_CONTACT_TIMEOUT)
        self._has_reported_outage = False
        self._fetcher = loop.Task(self._fetch_while_wanted)
        self._tasks = [self._fetcher, loop.Task(self._renew_for_ever)]

    @property
    def has_news(self) -> bool:
        """Whether a line has arrived or a request has ended, so that the worker should look."""
        return bool(self.arrived) or any(task.done for task in self._tasks)

    def check(self) -> bool:
        """Raise the error of any request that failed, and return whether more lines may arrive."""
        for task in [task for task in self._tasks if task.done]:
            self._tasks.remove(task)
            task.check()
        return self._fetcher in self._tasks

    def settle(self, lease: Lease, target: str) -> None:
        """Move a held line to the queue `target`, in the background."""
        lease.is_renewed = False
        self._tasks.append(loop.Task(self._settle, lease, target))

    def stop_fetching(self) -> None:
        self._wants_more = False
        self._has_room.post()
        self._remote.stop_waiting()

    def close(self) -> None:
        """Give back the lines that never started, and wait until every held line is settled."""
        deadline = loop.deadline_after(GIVE_BACK_TIMEOUT)
        loop.wait(lambda: self._fetcher.done, loop.remaining(deadline))
        while self.arrived:
            self.settle(self.arrived.popleft(), TODO)
        if not loop.wait(lambda: not self._held, loop.remaining(deadline)):
            self._say("the server is away; our lines return when their leases expire")

    def _fetch_while_wanted(self) -> None:
        while self._wants_more:
            if len(self._held) < self._terms.most:
                self._retry(self._fetch)
            else:
                self._has_room.wait()

    def _fetch(self) -> None:
        if not self._wants_more:
            return
        most, seconds, tries, drain = self._terms
        lines, holder = self._remote.lease(most - len(self._held), seconds, tries, self._wait)
        leases = [Lease(line, holder) for line in lines]
        self._held.extend(leases)
        self.arrived.extend(leases)
        loop.wake()
        # After getting lines, ask again without waiting, to learn at once if the queue is empty.
        self._wait = 0 if lines else DRAIN_WAIT if drain else IDLE_WAIT
        if drain and not self._held:
            sizes = self._remote.sizes()
            if not sizes[TODO] and not sizes[RUNNING]:
                self._wants_more = False

    def _settle(self, lease: Lease, target: str) -> None:
        line = lease.line

        def move() -> None:
            if not self._remote.settle(line, lease.holder, target):
                self._say(f"no longer ours, so it may run again: '{os.fsdecode(line)}'")
            elif exits.is_verbose():
                self._say(f"{target[1:] or 'given back'}: '{os.fsdecode(line)}'")

        try:
            if not lease.is_taken:
                self._retry(move)
        finally:
            self._held.remove(lease)
            self._has_room.post()

    def _renew_for_ever(self) -> None:
        while True:
            time.sleep(min(self._terms.seconds / 3, IDLE_WAIT))
            if self._held:
                self._retry(self._renew)

    def _renew(self) -> None:
        by_holder: dict[str, list[Lease]] = {}
        for lease in [lease for lease in self._held[:] if lease.is_renewed]:
            by_holder.setdefault(lease.holder, []).append(lease)
        for holder, leases in by_holder.items():
            kept = self._remote.renew([each.line for each in leases], holder, self._terms.seconds)
            for lease in leases:
                if lease.is_renewed and lease.line not in kept:
                    self._recover(lease)

    def _recover(self, lease: Lease) -> None:
        """Lease a lost line again if it is back in the queue; else see whether another has it."""
        regained = self._remote.lease(1, self._terms.seconds, self._terms.tries, 0, [lease.line])
        if regained.lines:
            lease.holder = regained.holder
        elif any(self._remote.has(queue, lease.line) for queue in (RUNNING, DONE, FAILED)):
            lease.is_taken = lease.is_renewed
            loop.wake()

    def _retry(self, request: Callable[[], object]) -> None:
        """Repeat a request, with growing pauses, until the server answers."""
        pause = 0.05
        while True:
            try:
                request()
            except Unreachable as error:
                self._report(f"cannot reach {self._remote.address}: {error}")
                time.sleep(pause)
                # Pause for much less than a lease, so as to renew it in time once the server is
                # back.
                pause = min(pause * 2, LONGEST_RETRY_PAUSE, max(self._terms.seconds / 6, 0.05))
            else:
                self._give_up_at, self._has_reported_outage = None, False
                return

    def _report(self, outage: str) -> None:
        """Warn once for each outage, or raise Failure if the server has never answered in time."""
        if loop.remaining(self._give_up_at) == 0:
            raise exits.Failure(outage)
        if self._wants_more and not self._has_reported_outage and not self._give_up_at:
            self._has_reported_outage = True
            self._say(f"{outage}; still trying")

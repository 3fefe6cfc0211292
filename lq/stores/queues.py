"""Ordered sets of lines, and their leases, in memory."""

import heapq
import time
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from lq.stores.base import Lines, Take

_EPOCH_OFFSET = time.time() - time.monotonic()


def now() -> float:
    """Return seconds since the epoch, unaffected by changes to the system clock while we run.

    Deadlines are stored in this form so that they are still valid after a restart.
    """
    return time.monotonic() + _EPOCH_OFFSET


class LeaseState(NamedTuple):
    """How often a line's lease has expired, and its current lease if it has one."""

    expiries: int = 0
    # The remaining fields describe the current lease. A deadline of 0 means that there is none.
    deadline: float = 0
    source: bytes = b""
    tries: int = 0
    dead: bytes = b""


class Journal:
    """Receives every change to the queues. This base class discards them; DataFile saves them."""

    def added(self, name: bytes, lines: Lines) -> Iterable[int]:
        """Return the row numbers by which later calls will identify these new lines."""
        return ()

    def removed(self, name: bytes, rows: Iterable[int]) -> None:
        pass

    def lease_state_changed(self, name: bytes, row: int, state: LeaseState) -> None:
        pass


class Queues:
    def __init__(self, journal: Journal) -> None:
        # A plain dict would not do: finding its first key slows down with every one removed.
        self.by_name: dict[bytes, OrderedDict[bytes, int]] = {}
        self._journal = journal
        self._lease_states: dict[bytes, dict[bytes, LeaseState]] = {}
        # A heap. Entries for renewed or acknowledged leases stay until they are popped, or until
        # the heap outgrows `_sweep_at` and is rebuilt.
        self._deadlines: list[tuple[float, int, bytes, bytes]] = []
        self._sweep_at = 1000
        self._leases_made = 0

    def restore(
        self, name: bytes, rows: OrderedDict[bytes, int], states: dict[bytes, LeaseState]
    ) -> None:
        """Replace a queue's lines and lease states with those read from the data file."""
        self.by_name.pop(name, None)
        self._lease_states.pop(name, None)
        if rows:
            self.by_name[name] = rows
        for line, state in states.items():
            self._cache_lease_state(name, line, state)

    def present(self, name: bytes, among: Lines | None) -> Lines:
        """Return all the queue's lines, or those of `among` that it holds."""
        queue = self.by_name.get(name, ())
        if among is None:
            return list(queue)
        return [line for line in dict.fromkeys(among) if line in queue]

    def add(self, name: bytes, lines: Lines) -> int:
        if not lines:
            return 0
        queue = self.by_name.setdefault(name, OrderedDict())
        new = []
        for line in lines:
            if line not in queue:
                queue[line] = 0
                new.append(line)
        for line, row in zip(new, self._journal.added(name, new), strict=False):
            queue[line] = row
        return len(new)

    def drop(self, name: bytes) -> int:
        queue = self.by_name.pop(name, None)
        if queue is None:
            return 0
        self._lease_states.pop(name, None)
        self._journal.removed(name, queue.values())
        return len(queue)

    def remove(self, name: bytes, lines: Lines) -> dict[bytes, LeaseState]:
        """Remove lines, which must all be in the queue, and return their lease states."""
        if not lines:
            return {}
        queue = self.by_name[name]
        self._journal.removed(name, [queue.pop(line) for line in lines])
        states = self._lease_states.get(name)
        removed = {line: states.pop(line) for line in lines if line in states} if states else {}
        if not queue:
            del self.by_name[name]
        if states is not None and not states:
            del self._lease_states[name]
        return removed

    def take(self, take: Take) -> Lines:
        source, target, most, lease, among = take[:5]
        if among is None:
            lines = list(islice(self.by_name.get(source, ()), most or 1))
        else:
            lines = self.present(source, among)[:most]
        states = self.remove(source, lines)
        if target is not None:
            self.add(target, lines)
            if lease:
                terms = (now() + lease.seconds, source, lease.tries, lease.dead)
                for line in lines:
                    # Taking a leased line acknowledges it, which resets its count of expiries.
                    old = states.get(line, LeaseState())
                    self._set_lease_state(
                        target, line, LeaseState(0 if old.deadline else old.expiries, *terms)
                    )
        return lines

    def touch(self, name: bytes, lines: Lines, seconds: float) -> Lines:
        states = self._lease_states.get(name, {})
        leased = [line for line in dict.fromkeys(lines) if states.get(line, LeaseState()).deadline]
        deadline = now() + seconds
        for line in leased:
            self._set_lease_state(name, line, states[line]._replace(deadline=deadline))
        return leased

    def next_deadline(self) -> float | None:
        return self._deadlines[0][0] if self._deadlines else None

    def expire_one(self) -> tuple[bytes, bytes] | None:
        """End the most overdue lease, moving its line to its source or its dead-letter queue.

        Return the line and that queue's name, or None if no lease is overdue.
        """
        while self._deadlines and self._deadlines[0][0] <= now():
            deadline, _, name, line = heapq.heappop(self._deadlines)
            if self._deadline_of(name, line) != deadline:
                continue
            state = self.remove(name, [line])[line]
            is_dead = 0 < state.tries <= state.expiries + 1
            destination = state.dead if is_dead else state.source
            self.add(destination, [line])
            if not is_dead and not self._deadline_of(destination, line):
                self._set_lease_state(destination, line, LeaseState(state.expiries + 1))
            return line, destination
        return None

    def _deadline_of(self, name: bytes, line: bytes) -> float:
        return self._lease_states.get(name, {}).get(line, LeaseState()).deadline

    def _set_lease_state(self, name: bytes, line: bytes, state: LeaseState) -> None:
        self._journal.lease_state_changed(name, self.by_name[name][line], state)
        self._cache_lease_state(name, line, state)

    def _cache_lease_state(self, name: bytes, line: bytes, state: LeaseState) -> None:
        self._lease_states.setdefault(name, {})[line] = state
        if state.deadline:
            self._leases_made += 1
            heapq.heappush(self._deadlines, (state.deadline, self._leases_made, name, line))
        if len(self._deadlines) > self._sweep_at:
            live = (each for each in self._deadlines if self._deadline_of(*each[2:]) == each[0])
            self._deadlines = sorted(live)
            self._sweep_at = 2 * len(self._deadlines) + 1000

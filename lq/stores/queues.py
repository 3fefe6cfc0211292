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
    """Epoch seconds, which mean something after a restart, but that never jump while we run."""
    return time.monotonic() + _EPOCH_OFFSET


class Mark(NamedTuple):
    """What is known of a line that is, or has been, leased."""

    expiries: int = 0
    # The rest is its lease; a deadline of 0 is none.
    deadline: float = 0
    source: bytes = b""
    tries: int = 0
    dead: bytes = b""


class Journal:
    """Is told each change, and names each line by a row number. This one forgets it all."""

    def added(self, name: bytes, lines: Lines) -> Iterable[int]:
        return ()

    def removed(self, name: bytes, rows: Iterable[int]) -> None:
        pass

    def marked(self, name: bytes, row: int, mark: Mark) -> None:
        pass


class Queues:
    def __init__(self, journal: Journal) -> None:
        # A plain dict would not do: finding its first key slows down with every one removed.
        self.by_name: dict[bytes, OrderedDict[bytes, int]] = {}
        self._journal = journal
        self._marks: dict[bytes, dict[bytes, Mark]] = {}
        # Leases that have been renewed or acknowledged stay here until they are met or swept.
        self._deadlines: list[tuple[float, int, bytes, bytes]] = []
        self._sweep_at = 1000
        self._leases_made = 0

    def restore(self, name: bytes, rows: OrderedDict[bytes, int], marks: dict[bytes, Mark]) -> None:
        """Make a queue what the journal says it is."""
        self.by_name.pop(name, None)
        self._marks.pop(name, None)
        if rows:
            self.by_name[name] = rows
        for line, mark in marks.items():
            self._remember(name, line, mark)

    def present(self, name: bytes, among: Lines | None) -> Lines:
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
        self._marks.pop(name, None)
        self._journal.removed(name, queue.values())
        return len(queue)

    def remove(self, name: bytes, lines: Lines) -> dict[bytes, Mark]:
        """Remove lines that are all there. Returns the marks that they had."""
        if not lines:
            return {}
        queue = self.by_name[name]
        self._journal.removed(name, [queue.pop(line) for line in lines])
        marks = self._marks.get(name)
        had = {line: marks.pop(line) for line in lines if line in marks} if marks else {}
        if not queue:
            del self.by_name[name]
        if marks is not None and not marks:
            del self._marks[name]
        return had

    def take(self, take: Take) -> Lines:
        source, target, most, lease, among = take
        if among is None:
            lines = list(islice(self.by_name.get(source, ()), most or 1))
        else:
            lines = self.present(source, among)[:most]
        marks = self.remove(source, lines)
        if target is not None:
            self.add(target, lines)
            if lease:
                terms = (now() + lease.seconds, source, lease.tries, lease.dead)
                for line in lines:
                    # Taking a line that is under lease acknowledges it, which ends its count.
                    old = marks.get(line, Mark())
                    self._mark(target, line, Mark(0 if old.deadline else old.expiries, *terms))
        return lines

    def touch(self, name: bytes, lines: Lines, seconds: float) -> Lines:
        marks = self._marks.get(name, {})
        leased = [line for line in dict.fromkeys(lines) if marks.get(line, Mark()).deadline]
        deadline = now() + seconds
        for line in leased:
            self._mark(name, line, marks[line]._replace(deadline=deadline))
        return leased

    def next_deadline(self) -> float | None:
        return self._deadlines[0][0] if self._deadlines else None

    def expire_one(self) -> tuple[bytes, bytes] | None:
        """Return the line whose lease is most overdue, if any. Gives the line and where it went."""
        while self._deadlines and self._deadlines[0][0] <= now():
            deadline, _, name, line = heapq.heappop(self._deadlines)
            if self._deadline_of(name, line) != deadline:
                continue
            mark = self.remove(name, [line])[line]
            is_dead = 0 < mark.tries <= mark.expiries + 1
            home = mark.dead if is_dead else mark.source
            self.add(home, [line])
            if not is_dead and not self._deadline_of(home, line):
                self._mark(home, line, Mark(mark.expiries + 1))
            return line, home
        return None

    def _deadline_of(self, name: bytes, line: bytes) -> float:
        return self._marks.get(name, {}).get(line, Mark()).deadline

    def _mark(self, name: bytes, line: bytes, mark: Mark) -> None:
        self._journal.marked(name, self.by_name[name][line], mark)
        self._remember(name, line, mark)

    def _remember(self, name: bytes, line: bytes, mark: Mark) -> None:
        self._marks.setdefault(name, {})[line] = mark
        if mark.deadline:
            self._leases_made += 1
            heapq.heappush(self._deadlines, (mark.deadline, self._leases_made, name, line))
        if len(self._deadlines) > self._sweep_at:
            live = (each for each in self._deadlines if self._deadline_of(*each[2:]) == each[0])
            self._deadlines = sorted(live)
            self._sweep_at = 2 * len(self._deadlines) + 1000

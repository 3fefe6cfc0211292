"""The queues in memory, and the log of their uncommitted changes.

Queues change in four ways only: `insert`, `delete`, `update` and `drop`. Each takes effect at once,
and appends to the log what it did and what was there before. The data file writes its statements
from that log. The store then empties it, with `keep` if the commit worked and with `undo` if not.
A queue exists only while it has a line.
"""

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, filterfalse
from typing import Literal, NamedTuple

from runutils.lq.stores.base import LINE_MEMORY, Lines

# About how many bytes these take: an entry of the heap of deadlines, and a queue with no lines.
_DEADLINE_MEMORY = 80
_QUEUE_MEMORY = 1000


class State(NamedTuple):
    """A line's lease or delay, count of expiries and report, in the data file's column order."""

    expiries: int = 0
    # When its lease or delay ends and it goes to `source`; 0 if it has neither.
    deadline: float = 0
    source: bytes = b""
    tries: int = 0
    dead: bytes = b""
    # None unless it has a lease. No token matches a lease whose holder is empty.
    holder: bytes | None = None
    report: bytes = b""
    # Of a worker's lease, also once it has lapsed: as in Lease, and when it was granted.
    host: bytes = b""
    started: float = 0
    # The holder who may still reclaim the line, and whether it was added again since it was leased.
    lapsed_holder: bytes = b""
    is_added_again: bool = False

    def memory(self) -> int:
        """About how many bytes a line takes for having this state."""
        if self is NO_STATE:
            return 0
        # Lines that are delayed together share one state, and take only a dict entry each.
        if self.holder is None and not (self.report or self.expiries or self.host):
            return 50
        return (300 if self.deadline else 230) + len(self.report) + len(self.host)


NO_STATE = State()


@dataclass
class Bookmark:
    """Lets takes from one queue skip the lines already known to be leased in another."""

    # Every line from position `start` up to `end` has such a lease, except those at `freed`.
    start: int
    end: int
    freed: list[int]

    def free(self, position: int) -> None:
        """Note that the line at this position has lost its lease in the other queue."""
        at = bisect_left(self.freed, position)
        if self.start <= position < self.end and self.freed[at : at + 1] != [position]:
            self.freed.insert(at, position)


class Queue:
    """A line's position is a number that gives its order, and is its row in the data file.

    A removed line leaves an empty slot until `compact`, so it is cheap to put it back.
    """

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.positions: dict[bytes, int] = {}
        self.states: dict[bytes, State] = {}
        # The lines in order, and the position of each slot. Slots before `head` mean nothing.
        self.slots: list[bytes | None] = []
        self.order = array("q")
        self.head = 0
        self.memory = _QUEUE_MEMORY + len(name)
        # One for each queue whose takes must skip the lines that are leased in this one.
        self.bookmarks: dict[bytes, Bookmark] = {}

    def lines_from(self, slot: int) -> Iterator[bytes]:
        slots = self.slots
        return (line for at in range(slot, len(slots)) if (line := slots[at]) is not None)

    def state(self, line: bytes) -> State:
        return self.states.get(line, NO_STATE)

    def slot_of(self, position: int) -> int:
        return bisect_left(self.order, position, self.head)

    def line_at(self, position: int) -> bytes | None:
        at = self.slot_of(position)
        return self.slots[at] if at < len(self.order) and self.order[at] == position else None

    def is_leased(self, line: bytes) -> bool:
        return self.state(line).holder is not None

    def is_delayed(self, line: bytes) -> bool:
        state = self.state(line)
        return state.holder is None and state.deadline > 0

    def is_held_by(self, holder: bytes, line: bytes) -> bool:
        """Whether the line is leased to `holder` or, if that is NO_LEASE, has no lease."""
        return self.state(line).holder == (holder or None)

    def bookmark_for(self, source: "Queue") -> Bookmark:
        """Return the source's bookmark. It starts afresh if lines were put in front of it."""
        first, bookmark = source.order[source.head], self.bookmarks.get(source.name)
        if not bookmark or first < bookmark.start:
            bookmark = self.bookmarks[source.name] = Bookmark(first, first, [])
        return bookmark

    def not_leased_in(self, other: "Queue") -> Iterator[bytes]:
        """Yield the lines that have no lease in `other`, in order."""
        bookmark, at = other.bookmark_for(self), 0
        while at < len(bookmark.freed):
            line = self.line_at(bookmark.freed[at])
            if line is None or other.is_leased(line):
                del bookmark.freed[at]
            else:
                at += 1
                yield line
        slots, slot = self.slots, self.slot_of(bookmark.end)
        while slot < len(slots) and ((line := slots[slot]) is None or other.is_leased(line)):
            bookmark.end = self.order[slot] + 1
            slot += 1
        yield from filterfalse(other.is_leased, self.lines_from(slot))

    def compact(self) -> None:
        """Give back the memory of removed lines. Earlier changes cannot be undone after this."""
        is_used = [line is not None for line in self.slots]
        self.slots = list(compress(self.slots, is_used))
        self.order, self.head = array("q", compress(self.order, is_used)), 0
        self.positions, self.states = dict(self.positions), dict(self.states)


Kind = Literal["insert", "delete", "update", "drop"]
States = Iterable[tuple[bytes, State]]
# An entry of the log. It is a plain tuple, as each request makes one and a NamedTuple is slower.
Change = tuple[
    Kind,
    Queue,
    Lines,  # The lines that changed. A drop lists none, as its queue still has them.
    Sequence[int],  # Their positions.
    States,  # Their states before the change.
    int,  # The queue's head before the change.
    int,  # The queue's memory before the change.
]


class LoggedQueues:
    """All the queues by name, with their deadlines and their use of memory."""

    def __init__(self) -> None:
        self.by_name: dict[bytes, Queue] = {}
        self.log: list[Change] = []
        # The queues whose waiters may now have something to take.
        self.to_serve: dict[bytes, None] = {}
        # A heap of deadline, position and queue name. Entries that no longer hold stay until they
        # reach the top, or until `_stale` says that they may be half of it.
        self.deadlines: list[tuple[float, int, bytes]] = []
        self._stale = 0
        self._memory = self.memory_freed = 0
        # The range of the positions given out so far.
        self._lowest = self._highest = 0

    def memory_used(self) -> int:
        return self._memory + len(self.deadlines) * _DEADLINE_MEMORY

    def restore(self, position: int, name: bytes, line: bytes, state: State) -> bool:
        """Put a stored line behind the others. Return False if the queue has it already."""
        queue = self.by_name.get(name) or self._create(name)
        if line in queue.positions:
            return False
        queue.positions[line] = position
        queue.slots.append(line)
        queue.order.append(position)
        self._lowest, self._highest = min(self._lowest, position), max(self._highest, position)
        self._count_memory(queue, LINE_MEMORY + len(line))
        if state is not NO_STATE:
            self._set_state(queue, line, state)
        return True

    def _count_memory(self, queue: Queue, size: int) -> None:
        queue.memory += size
        self._memory += size
        if size < 0:
            self.memory_freed -= size

    def _create(self, name: bytes) -> Queue:
        queue = self.by_name[name] = Queue(name)
        self._memory += queue.memory
        return queue

    def _set_state(self, queue: Queue, line: bytes, state: State) -> None:
        old = queue.state(line)
        queue.states[line] = state
        if state is NO_STATE:
            del queue.states[line]
        self._count_memory(queue, state.memory() - old.memory())
        if old.deadline:
            self._stale += 1
        if state.deadline:
            heapq.heappush(self.deadlines, (state.deadline, queue.positions[line], queue.name))

    def drop(self, name: bytes) -> int:
        """Remove a queue, and return the number of lines that it had."""
        if (queue := self.by_name.pop(name, None)) is None:
            return 0
        self.log.append(("drop", queue, [], [], queue.states.items(), queue.head, queue.memory))
        self._count_memory(queue, -queue.memory)
        self._stale += len(queue.states)
        self.to_serve.update(dict.fromkeys(queue.bookmarks))
        return len(queue.positions)

    def insert(self, name: bytes, lines: Lines, first: bool = False) -> int:
        """Add lines, all different and none of them in the queue, and return their number."""
        if not lines:
            return 0
        queue = self.by_name.get(name) or self._create(name)
        if first:
            slot, positions = queue.head, range(self._lowest - len(lines), self._lowest)
            self._lowest = positions.start
        else:
            slot = len(queue.slots)
            positions = range(self._highest + 1, self._highest + 1 + len(lines))
            self._highest += len(lines)
        self.log.append(("insert", queue, lines, positions, (), queue.head, queue.memory))
        queue.positions.update(zip(lines, positions, strict=True))
        queue.slots[slot:slot] = lines
        queue.order[slot:slot] = array("q", positions)
        self._count_memory(queue, len(lines) * LINE_MEMORY + sum(map(len, lines)))
        self.to_serve[name] = None
        return len(lines)

    def delete(self, queue: Queue, lines: Lines) -> dict[bytes, State]:
        """Remove lines, all different and all in the queue, and return the states that they had."""
        if not lines:
            return {}
        positions: list[int] = []
        states: dict[bytes, State] = {}
        slots, head, size = queue.slots, queue.head, 0
        self.log.append(("delete", queue, lines, positions, states.items(), head, queue.memory))
        for line in lines:
            positions.append(position := queue.positions.pop(line))
            size += LINE_MEMORY + len(line)
            slots[head if slots[head] is line else queue.slot_of(position)] = None
            while slots[head] is None and queue.positions:
                head += 1
            if line in queue.states:
                states[line] = queue.states[line]
                self._set_state(queue, line, NO_STATE)
        queue.head = head
        self._count_memory(queue, -size)
        if not queue.positions:
            self.drop(queue.name)
        elif states:
            self._unblock(queue, states)
        return states

    def _unblock(self, queue: Queue, lines: Iterable[bytes]) -> None:
        """Let these lines be taken where they were skipped for their leases in `queue`."""
        for name, bookmark in list(queue.bookmarks.items()):
            if (source := self.by_name.get(name)) is None:
                del queue.bookmarks[name]
                continue
            for line in filter(source.positions.__contains__, lines):
                bookmark.free(source.positions[line])
                self.to_serve[name] = None

    def update(self, queue: Queue, states: States) -> None:
        """Give states to lines, all different and all in the queue. This must end no lease."""
        lines, old_states, memory = [], [], queue.memory
        for line, state in states:
            if state != (old := queue.state(line)):
                lines.append(line)
                old_states.append(old)
                self._set_state(queue, line, state)
        if lines:
            positions = list(map(queue.positions.__getitem__, lines))
            before = zip(lines, old_states, strict=True)
            self.log.append(("update", queue, lines, positions, before, queue.head, memory))
            self.to_serve[queue.name] = None

    def _line_due(self, deadline: float, position: int, name: bytes) -> bytes | None:
        """The line that an entry of `deadlines` stands for, or None if the entry is stale."""
        queue = self.by_name.get(name)
        if queue is None or (line := queue.line_at(position)) is None:
            return None
        return line if queue.state(line).deadline == deadline else None

    def due_by(self, time: float) -> Iterator[tuple[Queue, bytes]]:
        """Yield the lines whose deadlines are no later than `time`, for the caller to delete."""
        while self.deadlines and self.deadlines[0][0] <= time:
            deadline, position, name = heapq.heappop(self.deadlines)
            if (line := self._line_due(deadline, position, name)) is not None:
                yield self.by_name[name], line

    def due_before(self, time: float) -> list[tuple[Queue, bytes]]:
        """Return the lines whose deadlines are before `time`, earliest first, changing nothing."""
        entries = sorted({entry for entry in self.deadlines if entry[0] < time})
        return [
            (self.by_name[name], line)
            for deadline, position, name in entries
            if (line := self._line_due(deadline, position, name)) is not None
        ]

    def undo(self) -> None:
        """Undo all the changes in the log."""
        while self.log:
            kind, queue, lines, positions, states, head, memory = self.log.pop()
            queue.head = head
            if kind == "insert":
                for line in lines:
                    del queue.positions[line]
                slot = queue.slot_of(positions[0])
                del queue.slots[slot : slot + len(lines)]
                del queue.order[slot : slot + len(lines)]
            elif kind == "delete":
                for line, position in zip(lines, positions, strict=True):
                    queue.positions[line] = position
                    queue.slots[queue.slot_of(position)] = line
            for line, state in states:
                self._set_state(queue, line, state)
            queue.memory = memory
            self.by_name[queue.name] = queue
            if not queue.positions:
                del self.by_name[queue.name]
        self.to_serve.clear()
        self._memory = sum(queue.memory for queue in self.by_name.values())
        for queue in self.by_name.values():
            queue.bookmarks.clear()

    def keep(self) -> None:
        """Make the logged changes final, and give back the memory that they left unused."""
        while self.log:
            _, queue, _, _, _, _, _ = self.log.pop()
            if len(queue.slots) > 2 * len(queue.positions) + 64 and queue.positions:
                queue.compact()
        if self._stale > len(self.deadlines) // 2 + 500:
            live = {each for each in self.deadlines if self._line_due(*each) is not None}
            self.deadlines, self._stale = sorted(live), 0

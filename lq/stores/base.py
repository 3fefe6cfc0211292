"""The interface that every store implements. Each operation is atomic.

Besides its place in a queue, a line may have a lease or a delay, a count of expiries, and a report.
A report is the JSON object in which a worker says how the line's last run went. To a store it is
bytes with no tab, CR or newline, and empty if there is none.

A worker's lease is one that names a host. It outlasts an outage in two ways. A store that has been
away lets it run for GRACE at least, so that its worker is heard before the line goes to another.
And if it does expire, it has only lapsed: the line remembers the holder while it stays in NAME or
NAME.failed. A take, touch or removal in NAME.running that names the holder and the line first
reclaims it, which undoes the expiry. If the line was also added again, it stays in NAME as well.

Where lines come with their reports, each is behind its report and a tab. Before the tab there may
be a CR and a second JSON object: the `host` and `seconds` of a worker's lease, or the holder whose
lease has `lapsed`, unless the line was added again.

A line that is delayed for NAME stays out of NAME, whatever adds it, unless it comes from
NAME.delayed, NAME.failed or a lease from NAME.
"""

import os
from asyncio import Future
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, Protocol

from runutils.common.cli import exits, messages
from runutils.lq.history import Revision

Lines = list[bytes]


class Parts(NamedTuple):
    """A long list of lines, which is produced a part at a time as the client reads it."""

    parts: AsyncIterator[Lines]
    # The memory that it holds until it has been read, and that which it shares with the queues.
    memory: int = 0
    shared: int = 0
    # Its size with a newline after each line, if that is known in advance.
    length: int | None = None


Result = int | Lines | Parts
# A store answers at once if it can, as a future costs a turn of the event loop.
Outcome = Result | Future[Result]

# The lines of the queue NAME run in NAME.running, wait out a delay in NAME.delayed, and end in
# NAME.done or NAME.failed.
RUNNING, DELAYED, DONE, FAILED = b".running", b".delayed", b".done", b".failed"
# As a holder, this selects the lines that have no lease.
NO_LEASE = b""

# The bytes of memory that a stored line takes, besides its own length.
LINE_MEMORY = 160
# About how much memory the lines of one part take.
PART_SIZE = 128 * 1024
# The seconds for which workers' leases last at least, after an outage. Workers try a server that is
# away at least once a second.
GRACE = 3.0
# A timer that is this late shows that the server was stopped, which counts as being away. It never
# does twice in a row, or no lease would end on a server that is always busy.
STALL = 0.25


class Unavailable(Exception):
    """The store failed. The message says why, and whether anything may have changed."""


class Lease(NamedTuple):
    """The terms of a lease: unless it is renewed in time, the line returns to its source."""

    seconds: float
    # After this many expiries the line goes to the queue `dead` instead; 0 means never.
    tries: int = 0
    dead: bytes = b""
    # The token by which the client that takes the lease shows that it is still its own.
    holder: bytes = b""
    # The worker's machine as a JSON value, or empty if this is no worker's lease.
    host: bytes = b""


class Placement(NamedTuple):
    """Where `add` puts lines."""

    # In front of the queue's lines, in the order given. One that it holds already moves there.
    first: bool = False
    # Keep them in NAME.delayed for this many seconds, and then add them to the end of NAME.
    delay: float = 0
    # Leave out those that are in NAME.running, NAME.delayed, NAME.done or NAME.failed.
    only_new: bool = False


AT_THE_END = Placement()


class Take(NamedTuple):
    """A request to remove lines from `source` and, if there is a `target`, add them to that.

    - With a `lease`, lines that have a lease in another queue `target` are passed over.
    - A line keeps its report if it gets a lease or a delay, or leaves a lease. Otherwise it starts
      afresh.
    - A line leased from NAME that arrives in NAME.done or NAME.failed, by a take or by its last
      expiry, leaves the other of those two.
    """

    source: bytes
    target: bytes | None = None
    # How many lines to take. None means one, or all of `among` if that is given.
    most: int | None = None
    lease: Lease | None = None
    among: Lines | None = None
    # Take only lines that are leased to this holder, which may be NO_LEASE.
    holder: bytes | None = None
    # As in Placement, but the lines also leave `target` if they wait there. It excludes `lease`.
    delay: float = 0
    # The report that the lines get in `target`.
    report: bytes | None = None
    # Return each line behind its report and a tab.
    with_reports: bool = False


class Wait(NamedTuple):
    """How long a take may wait for a line when there is none."""

    # Completes when the wait times out, the client disconnects, or the server is stopping.
    over: Future[None]
    # Whether the client is still connected. It may know of a disconnect before `over` does.
    is_present: Callable[[], bool]

    def is_over(self) -> bool:
        return self.over.done() or not self.is_present()


class Statistics(NamedTuple):
    """What a store reports for monitoring."""

    sizes: dict[bytes, int]
    # The lines that have a lease, outside the queues of delayed lines.
    leases: int
    # The leases that have run out since this server started.
    expiries: int
    # This server's clients that wait for a line.
    waiters: int


@dataclass
class Timeline:
    """What lets clients notice that a store has gone back in time. lq/history.py explains it."""

    # The latest change that is stored, as text. Empty if there is none, or if none is counted.
    revision: str = ""
    # It is no older than the latest answer of `sizes`.
    history: list[Revision] = field(default_factory=list)
    # When this server itself last found changes missing, by the monotonic clock.
    went_back_at: float | None = None


class Store(Protocol):
    # How many copies of the text of added lines may be in memory until the operation is done.
    copies_in_flight: int = 1
    # Letters and digits that last as long as the queues do, so that clients notice their loss.
    identity: str = ""
    timeline: Timeline
    # Sets memory aside for a reply until the result is closed, or raises Unavailable. A take calls
    # it before removing many lines. The server replaces it with one that enforces --max-memory.
    reserve: Callable[[int], ExitStack] = staticmethod(lambda _size: ExitStack())

    async def open(self) -> None:
        """Get ready to serve, or raise Failure."""
        return

    async def close(self) -> None:
        """Release the store's resources. No operation is called after this."""

    def memory_used(self) -> int:
        """About how many bytes of this process's memory the queues take."""
        return 0

    def memory_freed(self) -> int:
        """How much of that memory has been given up since the start."""
        return 0

    async def check(self) -> None:
        """Raise Unavailable if the store cannot take changes now."""
        return

    async def statistics(self) -> Statistics:
        """Count the lines, leases, expiries and waiters."""

    def sizes(self) -> Outcome:
        """Return a line `name count` for each queue, sorted by name."""

    def clear(self) -> Outcome:
        """Remove every queue, and return the number of lines removed."""

    def lines(
        self, name: bytes, among: Lines | None, most: int | None = None, with_reports: bool = False
    ) -> Outcome:
        """Return all the queue's lines, or those of `among` that it holds, in `among`'s order.

        A long list comes as Parts. It has each line that stays in the queue while it is read, once
        and in order, and none that arrives later. One that leaves meanwhile may be missing.
        """

    def add(self, name: bytes, lines: Lines, placement: Placement = AT_THE_END) -> Outcome:
        """Add the lines that the queue does not hold yet, and return how many those were."""

    def replace(self, name: bytes, lines: Lines) -> Outcome:
        """Replace the queue's contents with these lines, and return its new size."""

    def remove(self, name: bytes, among: Lines | None, holder: bytes | None = None) -> Outcome:
        """Remove all the queue's lines, or those in `among`, and return how many were removed."""

    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        """Shift or move lines, and return them. With `wait`, wait for one if there is none."""

    def touch(
        self, name: bytes, lines: Lines, seconds: float, holder: bytes | None = None
    ) -> Outcome:
        """Make these lines' leases expire `seconds` from now. Return the lines that had one."""


def memory_for(count: int, size: int) -> int:
    """About how many bytes it takes to add that many lines, of that total size, and keep them."""
    # While a dict grows, its old table and its new one both exist.
    return count * (LINE_MEMORY + 30) + size


async def in_parts(lines: Iterable[bytes]) -> AsyncIterator[Lines]:
    """Yield the lines in lists that each take about PART_SIZE of memory."""
    part: Lines = []
    size = 0
    for line in lines:
        part.append(line)
        size += LINE_MEMORY + len(line)
        if size >= PART_SIZE:
            yield part
            part, size = [], 0
    yield part


def abort(error: BaseException) -> NoReturn:
    """Exit after a failure that cannot be undone, before anything half done is committed."""
    try:
        is_memory = isinstance(error, MemoryError)
        cause = "out of memory; lower --max-memory" if is_memory else exits.explain(error)
        messages.say(f"cannot be sure of the queues' state: {cause}")
    finally:
        os._exit(exits.FAILED)


def size_lines(sizes: dict[bytes, int]) -> Lines:
    """Return the reply to `sizes`: a line `name count` for each queue, sorted by name."""
    return [b"%s %d" % item for item in sorted(sizes.items())]

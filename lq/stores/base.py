"""The interface that every store implements. Each operation is atomic."""

from abc import ABC, abstractmethod
from asyncio import Future
from collections.abc import Callable
from typing import NamedTuple

Lines = list[bytes]
Result = int | Lines
# A store answers at once if it can, as a future costs a turn of the event loop.
Outcome = Result | Future[Result]


class Unavailable(Exception):
    """The store failed. The message says why, and whether anything may have changed."""


class Lease(NamedTuple):
    """The terms of a lease: unless it is renewed in time, the line returns to its source."""

    seconds: float
    # After this many expiries the line goes to the queue `dead` instead; 0 means never.
    tries: int = 0
    dead: bytes = b""


class Take(NamedTuple):
    """A request to remove lines from `source` and, if there is a `target`, add them to that."""

    source: bytes
    target: bytes | None = None
    # How many lines to take. None means one, or all of `among` if that is given.
    most: int | None = None
    lease: Lease | None = None
    among: Lines | None = None


class Wait(NamedTuple):
    """Lets a take wait for a line when there is none, and tells it when to give up."""

    # Completes when the wait times out, the client disconnects, or the server is stopping.
    over: Future[None]
    # Whether the client is still connected. It may know of a disconnect before `over` does.
    is_present: Callable[[], bool]


class Store(ABC):
    async def open(self) -> None:  # noqa: B027
        """Get ready to serve, or raise Failure."""

    async def close(self) -> None:  # noqa: B027
        """Release the store's resources. No operation is called after this."""

    @abstractmethod
    def sizes(self) -> Outcome:
        """Return a line `name count` for each queue, sorted by name."""

    @abstractmethod
    def clear(self) -> Outcome:
        """Remove every queue, and return the number of lines removed."""

    @abstractmethod
    def lines(self, name: bytes, among: Lines | None) -> Outcome:
        """Return all the queue's lines, or those of `among` that it holds, in `among`'s order."""

    @abstractmethod
    def add(self, name: bytes, lines: Lines) -> Outcome:
        """Append the lines that the queue does not hold yet, and return how many those were."""

    @abstractmethod
    def replace(self, name: bytes, lines: Lines) -> Outcome:
        """Replace the queue's contents with these lines, and return its new size."""

    @abstractmethod
    def remove(self, name: bytes, among: Lines | None) -> Outcome:
        """Remove all the queue's lines, or those in `among`, and return how many were removed."""

    @abstractmethod
    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        """Shift or move lines, and return them. With `wait`, wait for one if there is none."""

    @abstractmethod
    def touch(self, name: bytes, lines: Lines, seconds: float) -> Outcome:
        """Make these lines' leases expire `seconds` from now. Return the lines that had one."""


def size_lines(sizes: dict[bytes, int]) -> Lines:
    return [b"%s %d" % item for item in sorted(sizes.items())]

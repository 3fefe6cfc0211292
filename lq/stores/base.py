"""The queue operations, wherever the queues are kept. Each is atomic."""

from abc import ABC, abstractmethod
from asyncio import Future
from collections.abc import Callable
from typing import NamedTuple

Lines = list[bytes]
Result = int | Lines
# A store answers at once if it can, as a future costs a turn of the event loop.
Outcome = Result | Future[Result]


class Unavailable(Exception):
    """The store could not do it; the message says why, and whether anything may have changed."""


class Lease(NamedTuple):
    seconds: float
    # On its `tries`th expiry a line goes to `dead`; 0 is never.
    tries: int = 0
    dead: bytes = b""


class Take(NamedTuple):
    """A shift, or with a target a move."""

    source: bytes
    target: bytes | None = None
    # None is one line, or all of those in `among`.
    most: int | None = None
    lease: Lease | None = None
    among: Lines | None = None


class Wait(NamedTuple):
    """A client's readiness to wait for a line."""

    # Done when its time is up, it has left, or the server is stopping.
    over: Future[None]
    # Looks at the socket itself, for a departure that the event loop has yet to see.
    is_present: Callable[[], bool]


class Store(ABC):
    async def open(self) -> None:  # noqa: B027
        """Get ready to serve, or raise Failure."""

    async def close(self) -> None:  # noqa: B027
        """No more will be asked."""

    @abstractmethod
    def sizes(self) -> Outcome:
        """`name count` for each queue, by name."""

    @abstractmethod
    def clear(self) -> Outcome:
        """Remove every queue. How many lines that was."""

    @abstractmethod
    def lines(self, name: bytes, among: Lines | None) -> Outcome:
        """All its lines, or those given that it has, in the order given."""

    @abstractmethod
    def add(self, name: bytes, lines: Lines) -> Outcome:
        """How many were new."""

    @abstractmethod
    def replace(self, name: bytes, lines: Lines) -> Outcome:
        """Its new size."""

    @abstractmethod
    def remove(self, name: bytes, among: Lines | None) -> Outcome:
        """Remove all its lines, or those given. How many."""

    @abstractmethod
    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        """The lines taken."""

    @abstractmethod
    def touch(self, name: bytes, lines: Lines, seconds: float) -> Outcome:
        """Renew leases. The lines that had one."""


def size_lines(sizes: dict[bytes, int]) -> Lines:
    return [b"%s %d" % item for item in sorted(sizes.items())]

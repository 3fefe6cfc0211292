"""Keeps the queues, and the bodies and replies in flight, within --max-memory.

A connection opens a claim for each body, grows it as bytes arrive, pins it once the body is whole,
and releases it when the store has answered. A long reply has a reservation until it has been sent.
All sizes are estimates. A full server must still let clients take and remove lines, so only bodies
that add lines are held to the limit itself. The rest share some headroom above it.
"""

import os
import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from runutils.common.cli.sizes import KIB, MIB
from runutils.lq.server.http import HttpError
from runutils.lq.stores.base import Store, Unavailable, memory_for

# What a line costs, besides its text, in a body that only names lines.
_PER_NAMED_LINE = 64
# A body that names lines is never refused below this cost, which any connection's buffer has too.
_NEGLIGIBLE = 64 * KIB
# What the interpreter, its libraries and the connections take.
_OWN_USE = 48 * MIB


@dataclass(eq=False)
class Claim:
    """The memory that one request's body takes, from its first byte until the store is done."""

    # Whether the body's lines are to stay in the store.
    adds: bool
    # Its Content-Length, or 0 if it is chunked.
    length: int
    # Refuses the request, and releases this claim.
    evict: Callable[[HttpError], None]
    size: int = 0


class Budget:
    """When uploads do not all fit, the one that began first goes on, so that one finishes."""

    def __init__(self, store: Store, limit: int, longest_line: int) -> None:
        self._store = store
        self._limit = limit
        self._headroom = max(limit // 4, 4 * min(longest_line, 4 * MIB))
        # The memory of bodies that add lines, of those that only name some, and of replies.
        self._adding = self._naming = self._replying = 0
        # The memory of the lines that replies share with the queues, and what the store had freed
        # when they began to. What it frees after that may live on in those replies.
        self._shared = self._freed_before = 0
        # The claims of adding bodies that are still arriving, oldest first.
        self._arriving: dict[Claim, None] = {}

    def open(self, adds: bool, length: int, evict: Callable[[HttpError], None]) -> Claim:
        """Start a claim, or raise HttpError if a body of that length cannot fit now."""
        # The length is not set aside, or a slow client could hold memory that it does not use.
        claim = Claim(adds, length, evict)
        self.grow(claim, 0, 0)
        if adds:
            self._arriving[claim] = None
        return claim

    def grow(self, claim: Claim, count: int, size: int) -> None:
        """Cover `count` lines in `size` bytes, or raise HttpError if the body cannot fit."""
        needed = self._cost(claim, count, size)
        in_the_end = self._cost(claim, count, max(size, claim.length))
        if in_the_end > (room := self._room_for(claim)):
            # Once a body cannot fit even alone, it must not push out those that can.
            younger = self._younger_than(claim)
            if in_the_end > room + sum(other.size for other in younger):
                raise self._refusal(claim)
            while needed > self._room_for(claim):
                other = younger.pop()
                other.evict(self._refusal(other))
        self._resize(claim, needed)

    def pin(self, claim: Claim) -> None:
        """Note that the body has arrived, so that it can no longer be evicted."""
        self._arriving.pop(claim, None)

    def release(self, claim: Claim) -> None:
        self.pin(claim)
        self._resize(claim, 0)

    def reserve(self, size: int, shared: int = 0, force: bool = False) -> ExitStack:
        """Count a reply until the result is closed. Refuse one that cannot fit, unless forced."""
        headroom = max(self._headroom, self._store.memory_used() // 4)
        if size > max(self._free(), headroom - self._replying) and not force:
            raise Unavailable(
                f"no room for this reply in {self._limit} bytes (--max-memory); "
                "try later, or ask for fewer lines with n"
            )
        if not self._shared:
            self._freed_before = self._store.memory_freed()
        self._count_reply(size, shared)
        reservation = ExitStack()
        reservation.callback(self._count_reply, -size, -shared)
        return reservation

    def _count_reply(self, size: int, shared: int) -> None:
        self._replying += size
        self._shared += shared

    def _free(self) -> int:
        """Return how much of the limit is unused. It is negative while headroom is in use."""
        kept_alive = min(self._shared, self._store.memory_freed() - self._freed_before)
        in_flight = self._adding + self._naming + self._replying + kept_alive
        return self._limit - self._store.memory_used() - in_flight

    def _cost(self, claim: Claim, count: int, size: int) -> int:
        if claim.adds:
            return max(memory_for(count, size), size * self._store.copies_in_flight)
        return count * _PER_NAMED_LINE + size

    def _resize(self, claim: Claim, size: int) -> None:
        if claim.adds:
            self._adding += size - claim.size
        else:
            self._naming += size - claim.size
        claim.size = size

    def _room_for(self, claim: Claim) -> int:
        """Return the largest size that this claim may have."""
        free = self._free()
        if claim.adds:
            return claim.size + free
        return max(claim.size + max(free, self._headroom - self._naming), _NEGLIGIBLE)

    def _younger_than(self, claim: Claim) -> list[Claim]:
        """Return the uploads that began after this one and hold memory, oldest first."""
        if claim not in self._arriving:
            return []
        claims = list(self._arriving)
        return [other for other in claims[claims.index(claim) + 1 :] if other.size]

    def _refusal(self, claim: Claim) -> HttpError:
        cause = f"no room for these lines in {self._limit} bytes (--max-memory)"
        advice = "try later, or send fewer" if claim.adds else "send fewer"
        return HttpError(503, f"{cause}; {advice}")


def default_max_memory() -> int:
    """Return most of what we may use. The rest is for growing tables, replies and other bodies."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rlimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    # No limit is -1 or a huge number, depending on the system.
    allowed = min(size for size in (physical, *rlimits, *cgroup_limits(Path("/"))) if size > 0)
    return max((allowed - _OWN_USE) * 7 // 10, allowed // 8)


def cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of our cgroup and those above it. Only Linux has any."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        # A line is ID:CONTROLLERS:GROUP, and in version 2 it names no controllers.
        controllers, _, group = membership.partition(":")[2].partition(":")
        if not controllers:
            mount, files = "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount, files = "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        # A container may have its own group mounted as the top one, so any level may be missing.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            for file in files:
                with suppress(OSError, ValueError):
                    yield int((root / mount / level / file).read_bytes())

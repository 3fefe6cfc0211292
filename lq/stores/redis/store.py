"""The Redis store, which several servers can share.

Each operation is one run of a Lua script, whose main part is store.lua. The queues are in Redis
alone, so the crash of a server loses only its clients' connections.

A script cannot block. So a take that finds no line leaves a ticket in Redis, and waits here. The
run that later adds a line publishes the oldest ticket to its server, which then tries the take
again. A wake-up can be lost, so each server also checks now and then that its tickets are listed.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from runutils.common.cli import exits, messages
from runutils.lq.stores import base
from runutils.lq.stores.base import (
    Lines,
    Outcome,
    Parts,
    Placement,
    Result,
    Take,
    Unavailable,
    Wait,
)
from runutils.lq.stores.redis.client import Client, Request, split
from runutils.lq.stores.redis.errors import Misconfigured, Unreachable

# Seconds between checks that our waiters are still listed, in case a wake-up was lost.
FALLBACK_POLL_INTERVAL = 5.0
# The fields after the source, in a plain shift of one line. Such shifts share a run of the script.
_SHIFTS_OF_ONE = Take(b"")[1:], Take(b"", most=1)[1:]


class Waiter(NamedTuple):
    queue: bytes
    woken: asyncio.Event


class RedisStore(base.Store):
    # Ours, and those that asyncio makes on the way to the socket.
    copies_in_flight = 4

    def __init__(self, url: str, prefix: bytes) -> None:
        self._client = Client(url, prefix, self._on_message)
        self._call = self._client.call
        self.timeline = self._client.stamps.timeline
        self._numbers = count()
        # By ticket: the id under which Redis lists each.
        self._waiters: dict[bytes, Waiter] = {}
        self._leases_changed = asyncio.Event()
        self._watches_leases = False
        self._expiries = 0

    @property
    def identity(self) -> str:  # type: ignore[override]
        return self._client.stamps.identity

    async def open(self) -> None:
        jobs = self._client.run(), self._renew_tickets(), self._expire_for_waiters()
        self._tasks = [asyncio.create_task(job) for job in jobs]
        # Subscribe before serving, or Redis would skip our waiters as those of a dead server.
        await self._client.has_tried.wait()
        try:
            if self._client.outage:
                raise self._client.outage
            if not await self._call("inspect"):
                messages.say(
                    "warning: cannot tell if Redis evicts queues: our user's ACL needs +info"
                )
        except Misconfigured as error:
            await self.close()
            raise exits.Failure(str(error)) from None
        except Unavailable as error:
            messages.say(f"{str(error).partition(';')[0]}; answering 503 until it is back")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def check(self) -> None:
        await self._call("check")

    async def statistics(self) -> base.Statistics:
        sizes, leases = await self._call("statistics")
        return base.Statistics(dict(sizes), leases, self._expiries, len(self._waiters))

    def sizes(self) -> Outcome:
        async def run() -> Result:
            return base.size_lines(dict(await self._call("sizes")))

        return asyncio.create_task(run())

    def clear(self) -> Outcome:
        return self._call("clear")

    def lines(
        self, name: bytes, among: Lines | None, most: int | None = None, with_reports: bool = False
    ) -> Outcome:
        request = {"name": name, "with_reports": with_reports, "room": base.PART_SIZE}
        if among is not None:
            return self._call("lines", among=among, most=most, **request)

        async def parts(text: bytes, after: bytes, last: bytes) -> AsyncIterator[Lines]:
            left = most
            while after:
                yield (lines := split(text))
                if left:
                    left -= len(lines)
                reply = self._call("part", after=after, last=last, most=left, **request)
                text, after, last = await reply
            yield split(text)

        async def run() -> Result:
            text, after, last = await self._call("part", most=most, **request)
            return Parts(parts(text, after, last), 2 * len(text)) if after else split(text)

        return asyncio.create_task(run())

    def add(self, name: bytes, lines: Lines, placement: Placement = base.AT_THE_END) -> Outcome:
        return self._call("add", name=name, lines=lines, **placement._asdict())

    def replace(self, name: bytes, lines: Lines) -> Outcome:
        return self._call("replace", name=name, lines=lines)

    def remove(self, name: bytes, among: Lines | None, holder: bytes | None = None) -> Outcome:
        return self._call("remove", name=name, among=among, holder=holder)

    def touch(
        self, name: bytes, lines: Lines, seconds: float, holder: bytes | None = None
    ) -> Outcome:
        return self._call("touch", name=name, among=lines, seconds=seconds, holder=holder)

    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        if wait is None and take[1:] in _SHIFTS_OF_ONE:
            return self._call("shift", name=take.source)
        request = take._asdict()
        request["name"] = request.pop("source")
        if lease := request.pop("lease"):
            request |= zip(("seconds", "tries", "dead", "new_holder", "host"), lease, strict=True)
        # Tasks start in the order in which they are made, so takes reach Redis in order.
        return asyncio.create_task(self._wait(request, wait) if wait else self._take(request))

    async def _take(self, request: Request, **waiter: Any) -> Result:
        """If the lines need more memory than the call allowed, reserve that and call again."""
        reply: Any = await self._call("take", room=base.PART_SIZE, **request, **waiter)
        while isinstance(reply, list) and reply and isinstance(reply[0], int):
            # A list of one number is the size needed. Allow more, as the queue may be growing.
            with self.reserve(room := reply[0] * 9 // 8):
                reply = await self._call("take", room=room, **request, **waiter)
        return reply  # type: ignore[no-any-return]

    async def _wait(self, request: dict[str, Any], wait: Wait) -> Result:
        """Take lines, trying again at each wake-up, until there are some or the wait is over."""
        ticket, woken = b"%s %d" % (self._client.server_id, next(self._numbers)), asyncio.Event()
        self._waiters[ticket] = Waiter(request["name"], woken)
        wait.over.add_done_callback(lambda _over: woken.set())
        try:
            reply = await self._take(request, ticket=ticket)
            # A number means no line yet. It is our arrival time, sent back to keep our turn.
            while isinstance(reply, int):
                if not self._watches_leases:
                    self._leases_changed.set()
                await _wait_for(woken, None)
                if wait.is_over():
                    await self._call("leave", ticket=ticket, **request)
                    return []
                # Every waiter is woken again when Redis is back.
                with suppress(Unreachable):
                    reply = await self._take(request, ticket=ticket, arrival=reply)
            return reply
        finally:
            del self._waiters[ticket]

    def _on_message(self, message: bytes | None) -> None:
        """Act on what the script has published. None means that we may have missed anything."""
        if message is None:
            for waiter in self._waiters.values():
                waiter.woken.set()
            self._leases_changed.set()
        elif message in self._waiters:
            self._waiters[message].woken.set()
        elif message == b"lease":
            self._leases_changed.set()
        elif expired := re.fullmatch(rb"expired (\d+)", message):
            self._expiries += int(expired[1])

    async def _renew_tickets(self) -> None:
        """Wake the waiters that Redis no longer lists, and those that wait for particular lines.

        The others do not look for themselves, as they would find lines out of turn.
        """
        while True:
            await asyncio.sleep(FALLBACK_POLL_INTERVAL)
            by_queue: dict[bytes, Lines] = {}
            for ticket, waiter in self._waiters.items():
                by_queue.setdefault(waiter.queue, []).append(ticket)
            calls = [self._call("renew", name=name, tickets=by_queue[name]) for name in by_queue]
            for reply in await asyncio.gather(*calls, return_exceptions=True):
                for ticket in reply if isinstance(reply, list) else ():
                    self._on_message(ticket)

    async def _expire_for_waiters(self) -> None:
        """While clients are waiting, call the script whenever a lease is due to expire.

        Leases expire only when the script runs, and there may be no other request to run it.
        """
        pause: float | None = None
        has_just_stalled = False
        while True:
            began = time.monotonic()
            await _wait_for(self._leases_changed, pause)
            is_late = pause is not None and time.monotonic() > began + pause + base.STALL
            has_just_stalled = is_late and not has_just_stalled
            if has_just_stalled:
                self._client.was_away = True
            self._watches_leases, pause = bool(self._waiters), None
            if self._waiters:
                try:
                    asked = time.monotonic()
                    milliseconds = await self._call("next_expiry")
                    # We may have been stopped during the call, and not during the wait.
                    if time.monotonic() > asked + base.STALL and not has_just_stalled:
                        has_just_stalled = self._client.was_away = True
                    pause = None if milliseconds < 0 else milliseconds / 1000
                except Unavailable:
                    pause = FALLBACK_POLL_INTERVAL


async def _wait_for(event: asyncio.Event, timeout: float | None) -> None:
    """Wait until the event is set or the timeout passes, and clear the event."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    event.clear()

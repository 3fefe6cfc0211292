"""The store that many servers share. Its logic is in redis_store.lua; here is the waiting."""

import asyncio
from contextlib import suppress
from itertools import count

from common.cli import exits
from lq.stores.base import Lines, Outcome, Result, Store, Take, Unavailable, Wait, size_lines
from lq.stores.redis_link import Link, Misconfigured

# A waiter looks for itself this often, in case its wake-up went astray.
SAFETY_LOOK = 5.0


def _pack(lines: Lines | None) -> bytes:
    """None is empty, and any list starts with a newline and has no repeats."""
    return b"" if lines is None else b"\n" + b"\n".join(dict.fromkeys(lines))


def _unpack(reply: int | bytes) -> Result:
    return reply if isinstance(reply, int) else reply.split(b"\n") if reply else []


class RedisStore(Store):
    def __init__(self, url: str, prefix: bytes) -> None:
        self._link = Link(url, prefix)
        self._numbers = count()
        # Each waiter's ticket, and what wakes it.
        self._waiters: dict[bytes, asyncio.Event] = {}
        self._first_looks: set[asyncio.Task[int | bytes]] = set()
        self._subscribed = asyncio.Event()
        self._leases_changed = asyncio.Event()
        self._watches_leases = False
        self._background: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        patience = SAFETY_LOOK
        try:
            await self._link.call("next_expiry")
        except Misconfigured as error:
            raise exits.Failure(str(error)) from None
        except Unavailable as error:
            exits.say(f"{str(error).partition(';')[0]}; answering 503 until it is back")
            patience = 0
        duties = (self._link.listen(self._on_message), self._expire_for_waiters())
        self._background = [asyncio.create_task(duty) for duty in duties]
        # A waiter whose server cannot be woken yet would lose its turn.
        await _wait_for(self._subscribed, patience)

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        await self._link.close()

    def _run(self, operation: str, *arguments: bytes | float) -> Outcome:
        async def run() -> Result:
            return _unpack(await self._link.call(operation, *arguments))

        return asyncio.create_task(run())

    def sizes(self) -> Outcome:
        async def run() -> Result:
            # Calls on different connections overtake each other. This one shows a client
            # that the waiters who came before it have their places.
            if self._first_looks:
                await asyncio.wait(self._first_looks)
            return size_lines(dict(await self._link.call("sizes")))

        return asyncio.create_task(run())

    def clear(self) -> Outcome:
        return self._run("clear")

    def lines(self, name: bytes, among: Lines | None) -> Outcome:
        return self._run("lines", name, _pack(among))

    def add(self, name: bytes, lines: Lines) -> Outcome:
        return self._run("add", name, _pack(lines))

    def replace(self, name: bytes, lines: Lines) -> Outcome:
        return self._run("replace", name, _pack(lines))

    def remove(self, name: bytes, among: Lines | None) -> Outcome:
        return self._run("remove", name, _pack(among))

    def touch(self, name: bytes, lines: Lines, seconds: float) -> Outcome:
        return self._run("touch", name, _pack(lines), seconds * 1000)

    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        lease = take.lease
        terms = (lease.seconds * 1000, lease.tries, lease.dead) if lease else (b"", 0, b"")
        request = (take.source, _pack(take.among), take.target or b"", take.most or b"", *terms)
        if wait is None:
            return self._run("take", *request, b"")
        return asyncio.create_task(self._wait_and_take(request, wait))

    async def _wait_and_take(self, request: tuple[bytes | float, ...], wait: Wait) -> Result:
        ticket = b"%s %d" % (self._link.server_id, next(self._numbers))
        woken = self._waiters[ticket] = asyncio.Event()
        wait.over.add_done_callback(lambda _over: woken.set())
        first_look = asyncio.create_task(self._link.call("take", *request, ticket, b""))
        self._first_looks.add(first_look)
        first_look.add_done_callback(self._first_looks.discard)
        try:
            reply = await first_look
            # A number in reply is our place in line, which we keep from one look to the next.
            while isinstance(reply, int):
                if not self._watches_leases:
                    self._leases_changed.set()
                await self._sleep(woken, wait)
                if wait.over.done() or not wait.is_present():
                    await self._link.call("leave", *request[:2], ticket)
                    return []
                reply = await self._link.call("take", *request, ticket, reply)
            return _unpack(reply)
        finally:
            del self._waiters[ticket]

    async def _sleep(self, woken: asyncio.Event, wait: Wait) -> None:
        """While Redis is away, a look could only fail; its return wakes us."""
        await _wait_for(woken, SAFETY_LOOK)
        while self._link.outage and not wait.over.done():
            await _wait_for(woken, None)

    def _on_message(self, message: bytes | None) -> None:
        if message is None:
            self._subscribed.set()
            for woken in self._waiters.values():
                woken.set()
        elif message in self._waiters:
            self._waiters[message].set()
        if message in (None, b"lease"):
            self._leases_changed.set()

    async def _expire_for_waiters(self) -> None:
        """Any operation returns overdue lines first, but a waiter needs someone to make one."""
        pause = None
        while True:
            await _wait_for(self._leases_changed, pause)
            self._watches_leases, pause = bool(self._waiters), None
            if self._waiters:
                try:
                    milliseconds = await self._link.call("next_expiry")
                    pause = None if milliseconds < 0 else milliseconds / 1000
                except Unavailable:
                    pause = SAFETY_LOOK


async def _wait_for(event: asyncio.Event, timeout: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    event.clear()

"""The connections to Redis: one runs the Lua script, and the other receives wake-ups.

Calls are sent in the order in which they are made, and all that are waiting share a round trip. A
call is repeated once, on a new connection, only if Redis says that it has not run: the script was
missing, or the primary has become a replica. A call whose reply is lost is never repeated, as it
might take a second line. Its caller learns that it may or may not have been done.
"""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from redis import exceptions
from redis.asyncio import Connection, ConnectionPool, Redis
from redis.asyncio.client import PubSub

from runutils.common.cli import messages
from runutils.lq.stores.base import Lines, Unavailable, abort
from runutils.lq.stores.redis.address import Address, Settings, new_connection
from runutils.lq.stores.redis.errors import (
    DEMOTED,
    FAULTS,
    Misconfigured,
    Unreachable,
    cause_of,
    explain,
)
from runutils.lq.stores.redis.stamps import Stamps

_SCRIPT = b"".join(
    Path(__file__).with_name(f"{part}.lua").read_bytes()
    for part in ("writes", "history", "waiters", "queues", "store")
)
_RESUBSCRIBE_PAUSE = 0.25
_CANCEL_INTERVAL = 0.1
_SENTINEL_POLL_INTERVAL = 1.0

Request = dict[str, bytes | float | Lines | None]


def _encode(request: Request) -> Iterator[bytes | str | float]:
    """Yield each field's name and value, leaving out those that are None, False or 0."""
    for name, value in request.items():
        if isinstance(value, list):
            yield from (name, b"\n".join(dict.fromkeys(value)))
        elif value is True:
            yield from (name, 1)
        elif value or isinstance(value, bytes):
            yield from (name, value)


def split(text: bytes) -> Lines:
    return text.split(b"\n") if text else []


async def _first_error(*jobs: Callable[[], Coroutine[None, None, None]]) -> BaseException:
    """Run the jobs until one fails, and end the others."""
    tasks = [asyncio.create_task(job()) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        return [error for task in done if (error := task.exception())].pop()
    finally:
        # A TaskGroup cancels only once, and on Python 3.11 `redis` may swallow that as it sends.
        while pending := [task for task in tasks if task.cancel()]:
            await asyncio.wait(pending, timeout=_CANCEL_INTERVAL)


@dataclass
class Call:
    """One run of the script. Only a shift can have several callers, who get a line each."""

    operation: str
    request: Request
    replies: list[asyncio.Future[Any]] = field(default_factory=list)
    is_repeat: bool = False

    def answer(self, result: Any) -> None:
        """Give each caller the result, or its own line of a shift, or the exception."""
        result = split(result) if isinstance(result, bytes) else result
        for at, reply in enumerate(self.replies):
            if reply.done():
                continue
            if isinstance(result, BaseException):
                reply.set_exception(result)
            else:
                reply.set_result(result[at : at + 1] if self.operation == "shift" else result)


class Client:
    """Passes each wake-up to `on_message`, and None after subscribing, as some may be missed."""

    def __init__(self, url: str, prefix: bytes, on_message: Callable[[bytes | None], None]) -> None:
        self._address = Address(url.strip())
        self._prefix, self._on_message = prefix, on_message
        self.server_id = os.urandom(8).hex().encode()
        # Whether workers may have failed to reach Redis through us since its latest reply.
        self.was_away = True
        self.stamps = Stamps()
        # Where the latest connection led.
        self._primary: Settings | None = None
        self._connection: Connection | None = None
        self._waiting: deque[Call] = deque()
        self._sent: deque[Call] = deque()
        self._has_calls = asyncio.Event()
        # Why we are not subscribed; None when we are. It holds once `has_tried` is set.
        self.outage: Unavailable | None = Misconfigured()
        self.has_tried = asyncio.Event()

    def call(self, operation: str, **request: Any) -> asyncio.Future[Any]:
        """Queue an operation of store.lua. The future gets its reply, or Unavailable.

        A reply that is text comes as a list of lines. Shifts of one queue in a row share a run.
        """
        call = self._waiting[-1] if operation == "shift" and self._waiting else None
        if not call or call.is_repeat or (call.operation, call.request) != (operation, request):
            self._waiting.append(call := Call(operation, request))
            self._has_calls.set()
        call.replies.append(asyncio.Future())
        return call.replies[-1]

    async def run(self) -> None:
        """Keep both connections until cancelled. A job that raises Unavailable renews them."""
        try:
            while True:
                error = await _first_error(self._send_calls, self._listen, self._poll_sentinels)
                if not isinstance(error, Unavailable):
                    abort(error)
                self._report(error)
                self._primary = None
        finally:
            await self._address.close()

    async def _poll_sentinels(self) -> None:
        """Leave a primary that the sentinels have replaced: it may hang, or go on taking writes."""
        while self._address.sentinels:
            await asyncio.sleep(_SENTINEL_POLL_INTERVAL)
            try:
                primary = await self._address.find()
            except Unavailable:
                continue
            if self._primary not in (primary, None):
                raise Unavailable("the sentinels name a new primary")

    async def _send_calls(self) -> None:
        """Send the calls in order. Those that are waiting share a round trip."""
        try:
            while True:
                await self._has_calls.wait()
                is_demoted = False
                try:
                    is_demoted = await self._round_trip(await self._connect())
                except FAULTS as error:
                    self._fail(error)
                    await self._disconnect()
                if not self._waiting:
                    self._has_calls.clear()
                if is_demoted:
                    self._address.distrust_sentinel()
                    if not self.outage:
                        raise Unavailable("Redis is no longer the primary")
        finally:
            self._fail_sent(ConnectionError("the connection was given up"))
            await self._disconnect()

    async def _connect(self) -> Connection:
        """Return the open connection, or a new one to the primary with the script loaded."""
        # An idle connection is readable only if Redis has closed it.
        with suppress(*FAULTS):
            if self._connection and not await self._connection.can_read():
                return self._connection
        await self._disconnect()
        self.was_away = True
        self._primary = await self._address.find()
        self._connection = connection = new_connection(self._primary)
        self.stamps.on_new_connection()
        await connection.send_command("SCRIPT", "LOAD", _SCRIPT)
        self._command = "EVALSHA", await connection.read_response(), 0, self._prefix
        return connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.disconnect(nowait=True)

    async def _round_trip(self, connection: Connection) -> bool:
        """Send the waiting calls and answer them. Return whether Redis has become a replica."""
        self._sent, self._waiting = self._waiting, deque()
        command = *self._command, self.stamps.new_era()
        outage = ("was_away", 1) if self.was_away else ()
        commands = connection.pack_commands(
            (*command, len(call.replies), call.operation, *outage, *_encode(call.request))
            for call in self._sent
        )
        await connection.send_packed_command(commands, check_health=False)
        repeats, is_demoted = 0, False
        while self._sent:
            try:
                stamp, result = await connection.read_response()
                self.stamps.read(stamp)
                if outage:
                    self.was_away = False
            except exceptions.ResponseError as error:
                result = explain(error, was_sent=True)
                if isinstance(error, DEMOTED):
                    is_demoted = True
                has_not_run = isinstance(error, (exceptions.NoScriptError, *DEMOTED))
                if has_not_run and not self._sent[0].is_repeat:
                    self._sent[0].is_repeat = True
                    self._waiting.insert(repeats, self._sent.popleft())
                    repeats += 1
                    continue
            self._sent.popleft().answer(result)
        if repeats or is_demoted:
            await self._disconnect()
        return is_demoted

    def _fail_sent(self, error: BaseException) -> None:
        while self._sent:
            self._sent.popleft().answer(explain(error, was_sent=True))

    def _fail(self, error: BaseException) -> None:
        """Fail the calls that were sent, and those that wait unless they still have a chance."""
        had_sent = bool(self._sent)
        self._fail_sent(error)
        # After a cut the others may try a new connection. After a timeout they have waited enough.
        if had_sent and not isinstance(error, exceptions.TimeoutError):
            return
        self._address.distrust_sentinel()
        while self._waiting:
            fault = Unreachable(cause_of(error)) if had_sent else explain(error, was_sent=False)
            self._waiting.popleft().answer(fault)

    async def _listen(self) -> None:
        """Stay subscribed to wake-ups, and keep `outage` up to date."""
        while True:
            try:
                pool = ConnectionPool(**await self._address.find())
                async with Redis.from_pool(pool) as redis, redis.pubsub() as subscription:
                    await self._subscribe(redis, subscription)
                    # Check that Redis is ready: it accepts subscribers even while loading its data.
                    await self.call("next_expiry")
                    self._report(None)
                    self._on_message(None)
                    while True:
                        message = await subscription.get_message(timeout=None)
                        if message and message["type"] == "message":
                            self._on_message(message["data"])
            except FAULTS as error:
                self._report(explain(error, was_sent=False))
            await asyncio.sleep(_RESUBSCRIBE_PAUSE)

    async def _subscribe(self, redis: Redis, subscription: PubSub) -> None:
        # Log in now, so that a later refusal can only be about the channels.
        await subscription.connect()  # type: ignore[no-untyped-call]
        timeout = redis.connection_pool.connection_kwargs["socket_timeout"]
        try:
            for name in (self.server_id, b"all"):
                await redis.publish(channel := b"%swake:%s" % (self._prefix, name), b"")
                await subscription.subscribe(channel)
                if not await subscription.get_message(timeout=timeout):
                    raise exceptions.TimeoutError("Timeout subscribing")
        except exceptions.NoPermissionError:
            pattern = re.sub(r"[][*?\\]", r"\\\g<0>", os.fsdecode(self._prefix))
            raise Misconfigured(
                f"our Redis user may not publish or subscribe: its ACL needs &{pattern}* +@pubsub"
            ) from None

    def _report(self, outage: Unavailable | None) -> None:
        """Log an outage once, and again if it turns out to need an administrator."""
        needs_help = isinstance(outage, Misconfigured) and type(self.outage) is not Misconfigured
        if outage and (self.outage is None or needs_help):
            messages.say(f"{str(outage).partition(';')[0]}; reconnecting")
        self.outage = outage
        self.has_tried.set()

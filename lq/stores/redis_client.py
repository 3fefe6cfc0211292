"""The connection to Redis or Valkey: runs the Lua script, and receives its notifications."""

import asyncio
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from common.cli import exits
from lq.stores.base import Unavailable

# Defaults, which the URL's query may override. A script over a million lines takes seconds.
_DEFAULTS = {
    "max_connections": 32,
    "timeout": 30,
    "socket_connect_timeout": 5,
    "socket_timeout": 30,
}
_SCRIPT = b"".join(
    Path(__file__).with_name(f"redis_{part}.lua").read_bytes()
    for part in ("writes", "waiters", "queues", "store")
)
_RESUBSCRIBE_PAUSE = 0.25
_FAULTS = (exceptions.RedisError, OSError)


class Misconfigured(Unavailable):
    """Redis rejects our settings, such as the password, so retrying will not help."""


def _check_url(url: str) -> None:
    """Raise ValueError for a URL that redis-py would silently misread.

    It would take part of an unescaped password for the address, and an invalid database for 0.
    """
    parts = urlsplit(url)
    if parts.scheme == "unix":
        is_valid = bool(parts.path and not parts.hostname)
    else:
        is_valid = bool(parts.hostname and re.fullmatch(r"/?\d*/?", parts.path))
    if not is_valid or "#" in url or "@" in parts.path + parts.query:
        raise ValueError


def _pool(url: str) -> BlockingConnectionPool:
    try:
        _check_url(url)
        settings: dict[str, Any] = _DEFAULTS | dict(parse_url(url))
        # Never retry: repeating a call whose reply was lost could take a second line.
        settings |= {"retry": Retry(NoBackoff(), 0), "retry_on_timeout": False}
        settings |= {"retry_on_error": [], "decode_responses": False}
        pool = BlockingConnectionPool(**settings)
        pool.make_connection()  # type: ignore[no-untyped-call]  # Refuses unknown settings.
    except (ValueError, TypeError, AttributeError, exceptions.RedisError):
        # The library's message may quote the password.
        raise exits.Failure(
            "invalid --store: expected redis://[[user]:password@]host[:port][/db], rediss://..."
            " or unix:///path, with any of @ : / ? # in the password percent-encoded"
        ) from None
    return pool


class RedisClient:
    def __init__(self, url: str, prefix: bytes) -> None:
        self.server_id = os.urandom(8).hex().encode()
        # Why we are not subscribed; empty when we are.
        self.outage = "Redis has not answered yet"
        self._prefix = prefix
        self._pool = _pool(url.strip())
        self._redis = Redis(connection_pool=self._pool)
        self._script = self._redis.register_script(_SCRIPT)

    async def call(self, operation: str, *arguments: bytes | float) -> Any:
        """Run one operation of redis_store.lua and return its reply, or raise Unavailable."""
        try:
            return await self._script(args=[self._prefix, operation, *arguments])
        except _FAULTS as error:
            raise _explain(error) from None

    async def listen(self, on_message: Callable[[bytes | None], None]) -> None:
        """Pass each notification to `on_message`, reconnecting as needed, until cancelled.

        After each (re)subscription it is called with None, as notifications may have been missed.
        """
        channels = [b"%swake:%s" % (self._prefix, name) for name in (self.server_id, b"all")]
        while True:
            try:
                # Check that Redis is ready: it accepts subscribers even while loading its data.
                await self.call("next_expiry")
                async with self._redis.pubsub() as subscription:
                    await subscription.subscribe(*channels)
                    while True:
                        message = await subscription.get_message(timeout=None)
                        if message and message["type"] == "message":
                            on_message(message["data"])
                        elif message and message["channel"] == channels[-1]:
                            self.outage = ""
                            on_message(None)
            except (Unavailable, *_FAULTS) as error:
                cause = str(error if isinstance(error, Unavailable) else _explain(error))
                if not self.outage:
                    exits.say(f"{cause.partition(';')[0]}; reconnecting")
                self.outage = cause
            await asyncio.sleep(_RESUBSCRIBE_PAUSE)

    async def close(self) -> None:
        await self._pool.disconnect()


def _explain(error: BaseException) -> Unavailable:
    # Redis quotes the arguments of a command that it lacks, and those may be the password.
    cause = re.split(" script: |, with args beginning", str(error))[0]
    text = " ".join(cause.split()).rstrip(".") or "no answer"
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        return Misconfigured(f"Redis refused our user or password: {text}")
    if isinstance(error, exceptions.ResponseError):
        if text.startswith(("LQFORMAT", "DB index")):
            return Misconfigured(f"cannot use Redis: {text.removeprefix('LQFORMAT ')}")
        if isinstance(error, exceptions.OutOfMemoryError) or "OOM " in text:
            return Unavailable(f"Redis is out of memory: {text}; nothing was changed")
        return Unavailable(f"Redis refused: {text}")
    if isinstance(error, exceptions.BusyLoadingError) or "connecting to" in text:
        return Unavailable(f"Redis is unavailable: {text}; nothing was changed")
    return Unavailable(f"Redis is unavailable: {text}; the request may or may not have been done")

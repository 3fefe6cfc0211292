"""Where Redis is: reads the URL of --store, and asks the sentinels if it names any."""

import re
from collections import deque
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import exceptions
from redis.asyncio import Connection, ConnectionPool, Redis
from redis.asyncio.connection import parse_url

from runutils.common.cli import exits
from runutils.lq.stores.redis.errors import DENIED, FAULTS, Misconfigured, Unreachable, cause_of

Settings = dict[str, Any]

# Defaults, which the URL's query may override. A script over a million lines takes seconds.
_DEFAULTS = {"socket_connect_timeout": 5, "socket_timeout": 30}
# What it may not set. Repeating a call whose reply was lost could take a second line.
_IGNORED = re.compile("retry.*|max_connections|timeout|decode_responses")
_FOR_SENTINELS = {"db": 0, "socket_timeout": 2, "socket_connect_timeout": 2}
_SENTINEL_PORT = 26379
_SENTINEL_URL = re.compile(
    r"(?i)(?P<scheme>rediss?)\+sentinel://(?P<user>[^/?#]*@)?(?P<hosts>[^/?#@]+)"
    r"/(?P<service>[^/?#@]+)(?P<rest>.*)"
)


def _read_url(url: str) -> Settings:
    """Raise ValueError also for a URL that redis-py would silently misread.

    It would take part of an unescaped password for the address, and an invalid database for 0.
    """
    parts = urlsplit(url)
    if parts.scheme == "unix":
        is_valid = bool(parts.path and not parts.hostname)
    else:
        is_valid = bool(parts.hostname and re.fullmatch(r"/?\d*/?", parts.path))
    if not is_valid or "#" in url or "@" in parts.path + parts.query:
        raise ValueError
    given = parse_url(url).items()
    return _DEFAULTS | {name: value for name, value in given if not _IGNORED.fullmatch(name)}


def new_connection(settings: Settings) -> Connection:
    connection: Connection = ConnectionPool(**settings).make_connection()  # type: ignore[no-untyped-call]
    return connection


class Address:
    def __init__(self, url: str) -> None:
        # The one to ask first is in front.
        self.sentinels: deque[Redis] = deque()
        try:
            parts = _SENTINEL_URL.fullmatch(url)
            self._settings = self._read_sentinels(parts) if parts else _read_url(url)
            new_connection(self._settings)  # Refuses unknown settings.
        except (ValueError, TypeError, AttributeError, exceptions.RedisError):
            # The library's message may quote the password.
            expected = (
                "redis[s]+sentinel://[[user]:password@]host[:port][,host[:port]...]/service[/db]"
                if "sentinel" in url.partition(":")[0].lower()
                else "redis://[[user]:password@]host[:port][/db], rediss://...,"
                " redis+sentinel://... or unix:///path"
            )
            raise exits.Failure(
                f"invalid --store: expected {expected},"
                " with any of @ : / ? # in the password percent-encoded"
            ) from None

    def _read_sentinels(self, parts: re.Match[str]) -> Settings:
        """Note the sentinels, and return the settings for the primary."""
        self._service = unquote(parts["service"])
        for host in parts["hosts"].split(","):
            settings = _read_url(f"{parts['scheme']}://{parts['user'] or ''}{host}{parts['rest']}")
            login = {key: settings.pop(f"sentinel_{key}", None) for key in ("username", "password")}
            own: Settings = {"port": _SENTINEL_PORT} | settings | login | _FOR_SENTINELS
            self.sentinels.append(Redis.from_pool(ConnectionPool(**own)))
        return settings

    async def find(self) -> Settings:
        """Return the settings with which to connect to the primary, or raise Unavailable."""
        refusals, faults = [], []
        for sentinel in list(self.sentinels):
            try:
                primary = await sentinel.execute_command(  # type: ignore[no-untyped-call]
                    "SENTINEL", "get-master-addr-by-name", self._service
                )
            except DENIED as error:
                refusals.append(f"a sentinel refused our sentinel_password: {cause_of(error)}")
            except exceptions.ResponseError as error:
                refusals.append(f"--store names a server that is no sentinel: {cause_of(error)}")
            except FAULTS as error:
                faults.append(cause_of(error))
            else:
                if primary:
                    # Stay with a sentinel that answers.
                    self.sentinels.rotate(-self.sentinels.index(sentinel))
                    return self._settings | {"host": primary[0].decode(), "port": int(primary[1])}
                refusals.append(f"the sentinels know no service '{self._service}'")
        if refusals:
            raise Misconfigured(refusals[0])
        if faults:
            raise Unreachable(f"no sentinel answers: {faults[0]}")
        return self._settings

    def distrust_sentinel(self) -> None:
        """Ask another sentinel first next time, as no primary was where this one said."""
        self.sentinels.rotate(-1)

    async def close(self) -> None:
        for sentinel in self.sentinels:
            await sentinel.aclose()

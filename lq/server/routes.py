"""The table of routes, and what each asks of the store.

The worker's routes go by the convention that the lines of NAME run in NAME.running, and end in
NAME.done or NAME.failed.
"""

import json
import os
from asyncio import Future
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from runutils.lq.server import guards, query, replies
from runutils.lq.server.http import Head, HttpError
from runutils.lq.server.replies import Reply
from runutils.lq.server.service import Service
from runutils.lq.stores.base import (
    FAILED,
    NO_LEASE,
    RUNNING,
    Lease,
    Lines,
    Outcome,
    Placement,
    Take,
    Unavailable,
    Wait,
)

Answer = Outcome | Reply | Awaitable[Reply]

_REPORTED = ("attempts", "status", "host", "seconds", "error")
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


class Route(NamedTuple):
    # Called with the body's lines, or None if there is no body.
    handler: Callable[["Request", Lines | None, Wait | None], Answer]
    # The names that its query may have.
    parameters: tuple[str, ...] = ()
    # The original LQ's routes ignore foreign parameters, as a script may add one to defeat a cache.
    is_strict: bool = False
    # Whether the body's lines stay in the store.
    adds: bool = False


def _find_route(method: bytes, path: bytes) -> tuple[Route, list[bytes]]:
    """Return the route and the queues that a path names. Queues and verbs take turns in it."""
    segments = path.split(b"/")[1:]
    if not path.startswith(b"/") or (path != b"/" and not all(segments)):
        raise HttpError(404)
    words = [query.queue_name(unquote_to_bytes(segment)) for segment in segments if segment]
    queues = words[::2]
    words[::2] = [b"*"] * len(queues)
    pattern = b"/" + b"/".join(words)
    # The count keeps an encoded verb such as `to%2F*` from matching a route with two queues.
    if (method, pattern) not in ROUTES or pattern.count(b"*") != len(queues):
        raise HttpError(404)
    return ROUTES[method, pattern], queues


class Request:
    """A request up to its body. Making one checks its headers, and may raise HttpError."""

    def __init__(self, service: Service, head: Head, is_other_user: bool) -> None:
        guards.check(service, head, is_other_user)
        self.service, self.store, self.head = service, service.store, head
        method = b"GET" if head.method == b"HEAD" else head.method
        path, _, text = head.path.partition(b"?")
        if path.startswith(b"/-/") and (method, path) in ROUTES:
            # Health and metrics name no queue, and ignore any query.
            route, queues, text = ROUTES[method, path], Lines(), b""
        else:
            route, queues = _find_route(method, path)
        self.route, self.queues = route, queues
        self.query = query.parse(text, route.parameters, route.is_strict, method == b"DELETE")
        if method == b"PUT" and b"content-range" in head.headers:
            raise HttpError(400, "a PUT replaces the whole queue, so it takes no Content-Range")
        service.settings.limits.check_body(head.length or 0)
        if head.headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            raise HttpError(415, "send the lines uncompressed, with no Content-Encoding")
        # Whether no bytes mean an empty list rather than no body, as from `--data-binary "$unset"`.
        self.sends_lines = b"content-type" in head.headers or head.length is None


# Clients send the same request again and again.
admit = lru_cache(maxsize=256)(Request)


def _clear(request: Request, lines: Lines | None, _wait: Wait | None) -> Answer:
    if lines:
        raise HttpError(400, "DELETE / takes no lines; is the queue's name missing?")
    if lines is None and not request.sends_lines:
        return request.store.clear()
    return 0  # An empty list of lines names nothing to remove.


def _list(request: Request, lines: Lines | None, _wait: Wait | None) -> Answer:
    return request.store.lines(request.queues[0], lines, request.query.get("n"))


async def _list_json(request: Request, lines: Lines | None, _wait: Wait | None) -> Reply:
    entries = request.store.lines(
        request.queues[0], lines, request.query.get("n"), with_reports=True
    )
    return await replies.as_json(await _result(entries))


def _add(request: Request, lines: Lines | None, _wait: Wait | None) -> Answer:
    get = request.query.get
    placement = Placement(get("first", False), get("delay", 0), get("new", False))
    if placement.first and placement.delay:
        raise HttpError(400, "first and delay are mutually exclusive")
    return request.store.add(request.queues[0], lines or [], placement)


def _replace(request: Request, lines: Lines | None, _wait: Wait | None) -> Answer:
    return request.store.replace(request.queues[0], lines or [])


def _remove(request: Request, lines: Lines | None, _wait: Wait | None) -> Answer:
    among = [] if lines is None and request.sends_lines else lines
    return request.store.remove(request.queues[0], among, request.query.get("holder"))


def _shift(request: Request, _lines: Lines | None, wait: Wait | None) -> Answer:
    return request.store.take(Take(request.queues[0], None, request.query.get("n")), wait)


def _move(request: Request, lines: Lines | None, wait: Wait | None) -> Answer:
    get, (source, target) = request.query.get, request.queues
    seconds, tries, dead, holder = get("lease"), get("tries", 0), get("dead"), get("holder")
    if (tries or dead is not None) and not (seconds and tries and dead):
        raise HttpError(400, "tries and dead go together, and with a lease")
    if lines is None and request.sends_lines:
        # This may be an acknowledgement whose line went missing, so it takes no leased line.
        if holder:
            lines = []
        else:
            holder = NO_LEASE
    move = Take(source, target, get("n"), among=lines, holder=holder)
    if not seconds:
        return request.store.take(move, wait)
    return _lease(request, move, dead or b"", wait, is_work="host" in request.query)


def _touch(request: Request, lines: Lines | None, _wait: Wait | None) -> Answer:
    if not (seconds := request.query.get("lease")):
        raise HttpError(400, "touch needs ?lease=DUR")
    return request.store.touch(request.queues[0], lines or [], seconds, request.query.get("holder"))


def _work(request: Request, _lines: Lines | None, wait: Wait | None) -> Awaitable[Reply]:
    """Lease lines into NAME.running, and say how many attempts each has had."""
    get, (name,) = request.query.get, request.queues
    if not get("lease"):
        raise HttpError(400, "work needs ?lease=DUR")
    take = Take(name, name + RUNNING, get("n"), with_reports=True)
    return _lease(request, take, name + FAILED if get("tries") else b"", wait, is_work=True)


async def _settle(request: Request, lines: Lines | None, _wait: Wait | None) -> Reply:
    """Move the body's lines out of NAME.running with a report, and with a lease take the next."""
    get, (name,) = request.query.get, request.queues
    if (suffix := get("to")) is None:
        raise HttpError(400, "settle needs ?to=done, failed or waiting")
    if suffix and get("delay"):
        raise HttpError(400, "delay goes with to=waiting")
    if (get("n") or get("tries")) and not get("lease"):
        raise HttpError(400, "n and tries go with a lease")
    move = Take(
        source=name + RUNNING,
        target=name + suffix,
        among=lines or [],
        holder=get("holder"),
        delay=get("delay", 0),
        report=_report(request.query),
    )
    settling = request.store.take(move)
    # Asked for at once, so that the two share a commit, or a round trip to Redis. The request has
    # succeeded once the lines are settled, even if none could be taken.
    taken = Reply([])
    if get("lease"):
        with suppress(Unavailable):
            taken = await _work(request, None, None)
    settled = await _result(settling)
    return Reply(taken.body, taken.headers + b"LQ-Settled: %d\r\n" % len(settled))


def _report(given: query.Query) -> bytes | None:
    """Return the report that a request to settle makes, or None if the lines keep their own."""
    facts = {key: value for key in _REPORTED if (value := given.get(key)) is not None}
    # With a lease, a host alone is that of the next lease.
    if not facts or (given.get("lease") and list(facts) == ["host"]):
        return None
    facts["ended"] = datetime.now(UTC).isoformat(timespec="milliseconds")
    return _compact_json(facts).encode()


async def _lease(
    request: Request, take: Take, dead: bytes, wait: Wait | None, *, is_work: bool
) -> Reply:
    """Take lines under a lease with a new holder, which the reply names."""
    holder = request.query.get("new_holder") or os.urandom(12).hex().encode()
    host = _compact_json(request.query.get("host")).encode() if is_work else b""
    lease = Lease(request.query["lease"], request.query.get("tries", 0), dead, holder, host)
    lines = await _result(request.store.take(take._replace(lease=lease), wait))
    return replies.as_lease(lines, holder, take.with_reports)


async def _result(outcome: Outcome) -> Any:
    return await outcome if isinstance(outcome, Future) else outcome


_LEASING = ("lease", "n", "tries", "host", "new_holder")
# A star stands for a queue's name.
ROUTES = {
    (b"GET", b"/"): Route(lambda request, *_: request.service.sizes()),
    (b"DELETE", b"/"): Route(_clear),
    (b"GET", b"/*"): Route(_list, ("n",)),
    (b"POST", b"/*"): Route(_add, adds=True),
    (b"PUT", b"/*"): Route(_replace, adds=True),
    (b"DELETE", b"/*"): Route(_remove, ("holder",)),
    (b"POST", b"/*/shift"): Route(_shift, ("n", "wait")),
    (b"POST", b"/*/to/*"): Route(_move, (*_LEASING, "dead", "wait", "holder")),
    (b"POST", b"/*/touch"): Route(_touch, ("lease", "holder")),
    (b"GET", b"/*/json"): Route(_list_json, ("n",), is_strict=True),
    (b"POST", b"/*/add"): Route(_add, ("first", "delay", "new"), is_strict=True, adds=True),
    (b"POST", b"/*/work"): Route(_work, (*_LEASING, "wait"), is_strict=True),
    (b"POST", b"/*/settle"): Route(
        _settle, ("to", "delay", "holder", *_REPORTED, *_LEASING), is_strict=True
    ),
    (b"GET", b"/-/health"): Route(lambda request, *_: request.service.health()),
    (b"GET", b"/-/metrics"): Route(lambda request, *_: request.service.metrics()),
}

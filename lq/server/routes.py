"""Maps a request's method, path and query to an operation on the store."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from common.cli import durations, exits
from common.cli.options import whole_number
from lq.server.http import Head, HttpError
from lq.server.query import Query
from lq.stores.base import Lease, Lines, Outcome, Store, Take, Wait

# Called with the body's lines or None if there is no body, the wait, and a new lease's holder.
Action = Callable[[Lines | None, Wait | None, bytes], Outcome]

_MOST = 2**31 - 1
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Route(NamedTuple):
    """The store operation for a request. Requests with the same headers share one route."""

    action: Action
    # How many seconds it may wait for a line.
    wait: float = 0
    grants_lease: bool = False
    # Whether the body's lines stay in the store.
    adds: bool = False


def queue_name(name: bytes) -> bytes:
    if _CONTROL.search(name.decode(errors="replace")):
        shown = exits.printable(os.fsdecode(name))
        raise HttpError(400, f"a queue's name may not hold a control character: '{shown}'")
    return name


def find(store: Store, head: Head) -> Route:
    path, _, query_text = head.path.partition(b"?")
    segments = path.split(b"/")[1:]
    if not path.startswith(b"/") or (path != b"/" and not all(segments)):
        raise HttpError(404)
    names = [queue_name(unquote_to_bytes(segment)) for segment in segments if segment]
    query = Query(query_text)
    route = _route(store, head, names, query)
    if head.method == b"DELETE":
        query.refuse(("line", "lines", "n"), "send the lines to delete as the body")
    query.refuse_the_rest()
    return route


def _route(store: Store, head: Head, names: list[bytes], query: Query) -> Route:
    match head.method, *names:
        case (b"GET" | b"HEAD",):
            return Route(lambda _lines, _wait, _holder: store.sizes())
        case (b"DELETE",):
            return _clear(store, head)
        case b"GET" | b"HEAD", name:
            return Route(lambda lines, _wait, _holder: store.lines(name, lines))
        case b"POST", name:
            return Route(lambda lines, _wait, _holder: store.add(name, lines or []), adds=True)
        case b"PUT", name:
            return _replace(store, head, name)
        case b"DELETE", name:
            return _remove(store, head, name, query)
        case b"POST", name, b"shift":
            shift = Take(name, most=_count(query))
            return Route(lambda _lines, wait, _holder: store.take(shift, wait), _wait(query))
        case b"POST", source, b"to", target:
            move = Take(source, target, _count(query), _lease(query), holder=_holder(query))
            return _move(store, head, move, _wait(query))
        case b"POST", name, b"touch":
            return _touch(store, name, query)
    raise HttpError(404)


def _means_to_send_lines(head: Head) -> bool:
    """Whether a body with no bytes is a list of no lines, as from `--data-binary "$unset"`."""
    return b"content-type" in head.headers or head.length is None


def _clear(store: Store, head: Head) -> Route:
    def clear(lines: Lines | None, _wait: Wait | None, _holder: bytes) -> Outcome:
        if lines:
            raise HttpError(400, "DELETE / takes no lines; is the queue's name missing?")
        return store.clear() if lines is None and not _means_to_send_lines(head) else 0

    return Route(clear)


def _replace(store: Store, head: Head, name: bytes) -> Route:
    if b"content-range" in head.headers:
        raise HttpError(400, "a PUT replaces the whole queue, so it takes no Content-Range")
    return Route(lambda lines, _wait, _holder: store.replace(name, lines or []), adds=True)


def _remove(store: Store, head: Head, name: bytes, query: Query) -> Route:
    holder = _holder(query)
    absent: Lines | None = [] if _means_to_send_lines(head) else None
    return Route(lambda lines, *_: store.remove(name, absent if lines is None else lines, holder))


def _move(store: Store, head: Head, move: Take, seconds: float) -> Route:
    unnamed = move
    if _means_to_send_lines(head):
        # This may be an acknowledgement whose line went missing, so it takes no leased line.
        unnamed = move._replace(among=[]) if move.holder else move._replace(holder=b"")

    def act(lines: Lines | None, wait: Wait | None, holder: bytes) -> Outcome:
        take = unnamed if lines is None else move._replace(among=lines)
        if take.lease:
            take = take._replace(lease=take.lease._replace(holder=holder))
        return store.take(take, wait)

    return Route(act, seconds, grants_lease=move.lease is not None)


def _touch(store: Store, name: bytes, query: Query) -> Route:
    seconds, holder = query.get("lease", durations.parse_positive), _holder(query)
    if seconds is None:
        raise HttpError(400, "touch needs ?lease=DUR")
    return Route(lambda lines, *_: store.touch(name, lines or [], seconds, holder))


def new_holder() -> bytes:
    return os.urandom(12).hex().encode()


def _holder(query: Query) -> bytes | None:
    return query.get("holder", _parse_holder)


def _parse_holder(text: str) -> bytes:
    # A token that was cut out of the headers by hand may keep its blank and its CR.
    if not re.fullmatch(r"[-.~\w]+", token := text.strip(), re.ASCII):
        raise ValueError("expected the LQ-Holder header of the reply that granted the lease")
    return token.encode()


def _count(query: Query) -> int | None:
    count = query.get("n", whole_number(1))
    return count and min(count, _MOST)


def _wait(query: Query) -> float:
    return query.get("wait", durations.parse) or 0


def _lease(query: Query) -> Lease | None:
    seconds = query.get("lease", durations.parse_positive)
    tries = query.get("tries", whole_number(1, _MOST))
    dead = query.get("dead", os.fsencode)
    if (tries or dead is not None) and not (seconds and tries and dead):
        raise HttpError(400, "tries and dead go together, and with a lease")
    return None if seconds is None else Lease(seconds, tries or 0, queue_name(dead or b""))

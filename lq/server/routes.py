"""Maps a request's method, path and query to an operation on the store."""

import os
import re
from urllib.parse import unquote_to_bytes

from common.cli import durations, exits
from common.cli.options import whole_number
from lq.server import work_routes
from lq.server.http import Head, HttpError
from lq.server.query import MOST, Query
from lq.server.route import Route
from lq.stores.base import Lease, Lines, Outcome, Placement, Store, Take, Wait

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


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
    if len(names) == 2 and names[1] in (b"add", b"json", b"work", b"settle"):
        query.refuse_all()
    query.refuse_the_rest()
    return route


def _route(store: Store, head: Head, names: list[bytes], query: Query) -> Route:
    match head.method, *names:
        case (b"GET" | b"HEAD",):
            return Route(lambda _lines, _wait, _holder: store.sizes())
        case (b"DELETE",):
            return _clear(store, head)
        case b"GET" | b"HEAD", name:
            most = query.count()
            return Route(lambda lines, _wait, _holder: store.lines(name, lines, most))
        case b"GET" | b"HEAD", name, b"json":
            return work_routes.listing(store, name, query)
        case b"POST", name, b"add":
            return _add(store, name, query)
        case b"POST", name, b"work":
            return work_routes.work(store, name, query)
        case b"POST", name, b"settle":
            return work_routes.settle(store, name, query)
        case b"POST", name:
            return Route(lambda lines, _wait, _holder: store.add(name, lines or []), adds=True)
        case b"PUT", name:
            return _replace(store, head, name)
        case b"DELETE", name:
            return _remove(store, head, name, query)
        case b"POST", name, b"shift":
            shift = Take(name, most=query.count())
            return Route(lambda _lines, wait, _holder: store.take(shift, wait), query.wait())
        case b"POST", source, b"to", target:
            move = Take(source, target, query.count(), _lease(query), holder=query.holder())
            return _move(store, head, move, query.wait())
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


def _add(store: Store, name: bytes, query: Query) -> Route:
    delay = query.get("delay", durations.parse) or 0
    placement = Placement(query.flag("first"), delay, query.flag("new"))
    if placement.first and delay:
        raise HttpError(400, "first and delay are mutually exclusive")
    return Route(lambda lines, *_: store.add(name, lines or [], placement), adds=True)


def _replace(store: Store, head: Head, name: bytes) -> Route:
    if b"content-range" in head.headers:
        raise HttpError(400, "a PUT replaces the whole queue, so it takes no Content-Range")
    return Route(lambda lines, _wait, _holder: store.replace(name, lines or []), adds=True)


def _remove(store: Store, head: Head, name: bytes, query: Query) -> Route:
    holder = query.holder()
    absent: Lines | None = [] if _means_to_send_lines(head) else None
    return Route(lambda lines, *_: store.remove(name, absent if lines is None else lines, holder))


def _move(store: Store, head: Head, move: Take, seconds: float) -> Route:
    unnamed = move
    if _means_to_send_lines(head):
        # This may be an acknowledgement whose line went missing, so it takes no leased line.
        unnamed = move._replace(among=[]) if move.holder else move._replace(holder=b"")

    def act(lines: Lines | None, wait: Wait | None, holder: bytes) -> Outcome:
        take = unnamed if lines is None else move._replace(among=lines)
        return store.take(take.granted_to(holder), wait)

    return Route(act, seconds, grants_lease=move.lease is not None)


def _touch(store: Store, name: bytes, query: Query) -> Route:
    seconds, holder = query.get("lease", durations.parse_positive), query.holder()
    if seconds is None:
        raise HttpError(400, "touch needs ?lease=DUR")
    return Route(lambda lines, *_: store.touch(name, lines or [], seconds, holder))


def new_holder() -> bytes:
    return os.urandom(12).hex().encode()


def _lease(query: Query) -> Lease | None:
    seconds = query.get("lease", durations.parse_positive)
    tries = query.get("tries", whole_number(1, MOST))
    dead = query.get("dead", os.fsencode)
    if (tries or dead is not None) and not (seconds and tries and dead):
        raise HttpError(400, "tries and dead go together, and with a lease")
    return None if seconds is None else Lease(seconds, tries or 0, queue_name(dead or b""))

"""Maps a request's method, path and query to an operation on the store."""

import difflib
import os
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote_to_bytes

from common.cli import durations, exits
from common.cli.options import whole_number
from lq.server.http import Head, HttpError
from lq.stores.base import Lease, Lines, Outcome, Store, Take, Wait

Value = TypeVar("Value")
Action = Callable[[Lines | None, Wait | None], Outcome]

PARAMETERS = ("wait", "n", "lease", "tries", "dead")
_MOST = 2**31 - 1
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_ABSOLUTE_FORM = re.compile(rb"^https?://[^/?]*/?", re.IGNORECASE)


class Route(NamedTuple):
    """The store operation for a request, and how many seconds it may wait for a line."""

    # Called with the body's lines, or with None if the request has no body.
    action: Action
    wait: float = 0


class Query:
    """A request's query parameters, which tracks those that the route has not read."""

    def __init__(self, text: bytes) -> None:
        pairs = parse_qsl(os.fsdecode(text), keep_blank_values=True, errors="surrogateescape")
        self._unused: dict[str, str] = {}
        for name, value in pairs:
            if name in self._unused and name in PARAMETERS:
                raise HttpError(400, f"{name} is given twice")
            self._unused[name] = value

    def get(self, name: str, convert: Callable[[str], Value]) -> Value | None:
        if (text := self._unused.pop(name, None)) is None:
            return None
        try:
            return convert(text)
        except ValueError as error:
            raise HttpError(400, f"invalid {name}: '{text}' ({error})") from None

    def refuse_the_rest(self) -> None:
        """Reject any unread parameter that is one of lq's, or looks like a misspelling of one."""
        # Other names are ignored, as in the original LQ: a script may add one to defeat a cache.
        for name in self._unused:
            if name in PARAMETERS:
                raise HttpError(400, f"{name} does not apply to this request")
            if close := difflib.get_close_matches(name.lower(), PARAMETERS, cutoff=0.7):
                raise HttpError(400, f"unknown parameter: {name} (did you mean {close[0]}?)")


def queue_name(name: bytes) -> bytes:
    if _CONTROL.search(name.decode(errors="replace")):
        shown = exits.printable(os.fsdecode(name))
        raise HttpError(400, f"a queue's name may not hold a control character: '{shown}'")
    return name


def find(store: Store, head: Head) -> Route:
    path, _, query_text = _ABSOLUTE_FORM.sub(b"/", head.target).partition(b"?")
    segments = path.split(b"/")[1:]
    if not path.startswith(b"/") or (path != b"/" and not all(segments)):
        raise HttpError(404)
    names = [queue_name(unquote_to_bytes(segment)) for segment in segments if segment]
    query = Query(query_text)
    route = _route(store, head, names, query)
    query.refuse_the_rest()
    return route


def _route(store: Store, head: Head, names: list[bytes], query: Query) -> Route:
    # An explicitly empty body, as from `curl -XDELETE --data-binary "$unset"`, deletes no lines.
    # Only a request with no body at all deletes every line.
    absent: Lines | None = [] if b"content-type" in head.headers or head.length is None else None
    match head.method, *names:
        case (b"GET" | b"HEAD",):
            return Route(lambda _lines, _: store.sizes())
        case (b"DELETE",):
            return Route(lambda lines, _: _clear(store, lines if lines is not None else absent))
        case b"GET" | b"HEAD", name:
            return Route(lambda lines, _: store.lines(name, lines))
        case b"POST", name:
            return Route(lambda lines, _: store.add(name, lines or []))
        case b"PUT", name:
            return Route(lambda lines, _: store.replace(name, lines or []))
        case b"DELETE", name:
            return Route(lambda lines, _: store.remove(name, absent if lines is None else lines))
        case b"POST", name, b"shift":
            shift = Take(name, most=_count(query))
            return Route(lambda _lines, wait: store.take(shift, wait), _wait(query))
        case b"POST", source, b"to", target:
            move = Take(source, target, _count(query), _lease(query))
            return Route(lambda lines, wait: _move(store, move, lines, wait), _wait(query))
        case b"POST", name, b"touch":
            seconds = query.get("lease", durations.parse_positive)
            if seconds is None:
                raise HttpError(400, "touch needs ?lease=DUR")
            return Route(lambda lines, _: store.touch(name, lines or [], seconds))
    raise HttpError(404)


def _clear(store: Store, lines: Lines | None) -> Outcome:
    if lines:
        raise HttpError(400, "DELETE / takes no lines; is the queue's name missing?")
    return store.clear() if lines is None else 0


def _move(store: Store, move: Take, lines: Lines | None, wait: Wait | None) -> Outcome:
    return store.take(move if lines is None else move._replace(among=lines), wait)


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

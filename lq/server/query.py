"""Reads a request's query parameters, and refuses those that would be ignored by mistake."""

import difflib
import os
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_plus

from runutils.common.cli import durations, messages
from runutils.common.cli.options import whole_number
from runutils.common.streams import output
from runutils.lq.server.http import HttpError
from runutils.lq.stores.base import DONE, FAILED

Query = dict[str, Any]

_MOST = 2**31 - 1
_LONGEST_HOST = 255
_LONGEST_ERROR = 1024
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_FLAG_VALUES = {"": True, "1": True, "true": True, "0": False, "false": False}
_SUFFIXES = {"done": DONE, "failed": FAILED, "waiting": b""}
# A name that resembles one of these is refused. A new parameter must not join them, or scripts
# whose own names resemble it would break.
_SPELL_CHECKED = ("wait", "n", "lease", "tries", "dead")


def queue_name(name: bytes) -> bytes:
    """Return the name, or raise HttpError if no queue may have it."""
    if _CONTROL.search(name.decode(errors="replace")):
        shown = messages.printable(os.fsdecode(name))
        raise HttpError(400, f"a queue's name may not hold a control character: '{shown}'")
    return name


def _holder(text: str) -> bytes:
    # A token that was cut out of the headers by hand may keep its blank and its CR.
    if not re.fullmatch(r"[-.~\w]+", token := text.strip(), re.ASCII):
        raise ValueError("expected the LQ-Holder header of the reply that granted the lease")
    return token.encode()


def _new_holder(text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-f]{24}", text):
        raise ValueError("expected 24 random hex digits in lower case")
    return text.encode()


def _count(text: str) -> int:
    return _MOST if text.strip().lower() == "all" else min(whole_number(1)(text), _MOST)


def _flag(text: str) -> bool:
    if text.lower() not in _FLAG_VALUES:
        raise ValueError("it takes no value")
    return _FLAG_VALUES[text.lower()]


def _suffix(text: str) -> bytes:
    if text not in _SUFFIXES:
        raise ValueError("expected done, failed or waiting")
    return _SUFFIXES[text]


def _error(text: str) -> str | None:
    data = output.last_bytes(text.encode(errors="surrogateescape"), _LONGEST_ERROR)
    return data.decode(errors="surrogateescape") or None


_CONVERTERS: dict[str, Callable[[str], object]] = {
    "attempts": whole_number(0, _MOST),
    "dead": lambda text: queue_name(os.fsencode(text)),
    "delay": durations.parse,
    "error": _error,
    "first": _flag,
    "holder": _holder,
    "host": lambda text: text[:_LONGEST_HOST],
    "lease": durations.parse_positive,
    "n": _count,
    "new": _flag,
    "new_holder": _new_holder,
    "seconds": durations.parse,
    "status": whole_number(0, 255),
    "to": _suffix,
    "tries": whole_number(1, _MOST),
    "wait": durations.parse,
}


# Most of a worker's parameters are the same for each line.
@lru_cache(maxsize=64)
def _decoded(parameter: bytes) -> tuple[str, str]:
    name, _, value = os.fsdecode(parameter).partition("=")
    errors = "surrogateescape"
    return unquote_plus(name, errors=errors), unquote_plus(value, errors=errors)


@lru_cache(maxsize=64)
def _converted(name: str, value: str) -> object:
    try:
        return _CONVERTERS[name](value)
    except ValueError as error:
        raise HttpError(400, f"invalid {name}: '{value}' ({error})") from None


def parse(text: bytes, accepted: Collection[str], is_strict: bool, deletes: bool) -> Query:
    """Return the values of the accepted parameters, or raise HttpError.

    Any other parameter is ignored, except where that could hide a mistake. It is refused if:

    - it looks meant to limit a DELETE, which would otherwise remove every line;
    - the route is strict;
    - it is a common parameter of another route, or resembles one.
    """
    query: Query = {}
    for name, value in map(_decoded, filter(None, text.split(b"&"))):
        if name in query:
            raise HttpError(400, f"{name} is given twice")
        if name in accepted:
            query[name] = value
        elif deletes and name.lower() in ("line", "lines", "n"):
            raise HttpError(400, f"{name} does not apply to this request; send lines as the body")
        elif is_strict or name in (*_SPELL_CHECKED, "holder"):
            raise HttpError(400, f"{name} does not apply to this request")
        elif close := difflib.get_close_matches(name.lower(), _SPELL_CHECKED, cutoff=0.7):
            raise HttpError(400, f"unknown parameter: {name} (did you mean {close[0]}?)")
    return {name: _converted(name, value) for name, value in query.items()}

"""Reads a request's query parameters, and refuses those that would be ignored by mistake."""

import difflib
import os
import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import parse_qsl

from common.cli import durations
from common.cli.options import whole_number
from lq.server.http import HttpError

Value = TypeVar("Value")

MOST = 2**31 - 1
_FLAG_VALUES = {"": True, "1": True, "true": True, "0": False, "false": False}
# A name that resembles one of these is refused. A new parameter must not join them, or scripts
# whose own names resemble it would break.
_SPELL_CHECKED = ("wait", "n", "lease", "tries", "dead")
PARAMETERS = (*_SPELL_CHECKED, "holder")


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

    def flag(self, name: str) -> bool:
        return bool(self.get(name, _parse_flag))

    def holder(self) -> bytes | None:
        return self.get("holder", _parse_holder)

    def count(self) -> int | None:
        return self.get("n", _parse_count)

    def wait(self) -> float:
        return self.get("wait", durations.parse) or 0

    def refuse_all(self) -> None:
        """Reject any unread parameter, on a route that the original LQ's scripts cannot use."""
        for name in self._unused:
            raise HttpError(400, f"{name} does not apply to this request")

    def refuse(self, names: tuple[str, ...], cure: str) -> None:
        """Reject these parameters, in any letter case."""
        for name in self._unused:
            if name.lower() in names:
                raise HttpError(400, f"{name} does not apply to this request; {cure}")

    def refuse_the_rest(self) -> None:
        """Reject any unread parameter that is one of lq's, or looks like a misspelling of one."""
        # Other names are ignored, as in the original LQ: a script may add one to defeat a cache.
        for name in self._unused:
            if name in PARAMETERS:
                raise HttpError(400, f"{name} does not apply to this request")
            if close := difflib.get_close_matches(name.lower(), _SPELL_CHECKED, cutoff=0.7):
                raise HttpError(400, f"unknown parameter: {name} (did you mean {close[0]}?)")


def _parse_holder(text: str) -> bytes:
    # A token that was cut out of the headers by hand may keep its blank and its CR.
    if not re.fullmatch(r"[-.~\w]+", token := text.strip(), re.ASCII):
        raise ValueError("expected the LQ-Holder header of the reply that granted the lease")
    return token.encode()


def _parse_count(text: str) -> int:
    return MOST if text.strip().lower() == "all" else min(whole_number(1)(text), MOST)


def _parse_flag(text: str) -> bool:
    if text.lower() not in _FLAG_VALUES:
        raise ValueError("it takes no value")
    return _FLAG_VALUES[text.lower()]

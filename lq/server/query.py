"""Reads a request's query parameters, and refuses those that would be ignored by mistake."""

import difflib
import os
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import parse_qsl

from lq.server.http import HttpError

Value = TypeVar("Value")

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

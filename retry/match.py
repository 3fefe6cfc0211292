"""Looking for a pattern in output that passes through."""

import os
import re

from common.streams import output
from common.streams.pump import Sink

# Output is searched a window at a time; a match may span the overlap between two.
WINDOW = 1024 * 1024
OVERLAP = 64 * 1024


def compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"bad regular expression: {error}") from None


class Matcher(Sink):
    def __init__(self, pattern: re.Pattern[str], onward: int | Sink) -> None:
        """What it sees goes on to a stream, or to another sink."""
        self.destination = onward if isinstance(onward, int) else onward.destination
        self.matched = False
        self._pattern = pattern
        self._onward = onward
        self._window = bytearray()

    def write(self, data: bytes) -> None:
        if isinstance(self._onward, int):
            output.write(self._onward, data)
        else:
            self._onward.write(data)
        if self.matched:
            return
        self._window += data
        if len(self._window) >= WINDOW:
            # Cut between lines where there are any, so that ^ and $ keep their meaning.
            end = self._window.rfind(b"\n", -OVERLAP) + 1 or len(self._window)
            self._search(self._window[:end])
            overlap = end - OVERLAP
            del self._window[: self._window.find(b"\n", overlap, end - 1) + 1 or overlap]

    def end(self) -> None:
        self._search(self._window)

    def _search(self, data: bytearray) -> None:
        text = os.fsdecode(bytes(data))
        self.matched = self.matched or any(
            self._pattern.search(variant) for variant in {text, text.replace("\r\n", "\n")}
        )

"""Looking for a pattern in output that passes through."""

import os
import re

from common.streams import output
from common.streams.pump import Sink

# Output is searched a window at a time; a match may span the overlap between two.
WINDOW = 1024 * 1024
OVERLAP = 64 * 1024
# Colours and other control sequences, links, and the character set that `tput sgr0` selects.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\([0-B])")


def compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"bad regular expression: {error}") from None


class Matcher(Sink):
    def __init__(
        self,
        pattern: re.Pattern[str] | None,
        delay_pattern: re.Pattern[str] | None,
        onward: int | Sink,
    ) -> None:
        """What it sees goes on to a stream, or to another sink."""
        self.destination = onward if isinstance(onward, int) else onward.destination
        self.matched = False
        # The first group of the delay pattern's last match.
        self.delay: str | None = None
        self._pattern = pattern
        self._delay_pattern = delay_pattern
        self._onward = onward
        self._window = bytearray()

    def write(self, data: bytes) -> None:
        if isinstance(self._onward, int):
            output.write(self._onward, data)
        else:
            self._onward.write(data)
        if self.matched and not self._delay_pattern:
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
        unix = text.replace("\r\n", "\n")
        # The plainest comes first. The others are for a pattern that spells out CR or an escape.
        variants = dict.fromkeys([_ESCAPES.sub("", text).replace("\r\n", "\n"), unix, text])
        if self._pattern and not self.matched:
            self.matched = any(map(self._pattern.search, variants))
        if self._delay_pattern:
            for variant in variants:
                if groups := [each[1] for each in self._delay_pattern.finditer(variant) if each[1]]:
                    self.delay = groups[-1].strip()
                    break


def for_streams(
    pattern: re.Pattern[str] | None, delay_pattern: re.Pattern[str] | None, held: Sink | None
) -> list[Matcher]:
    """One for stdout and one for stderr, or one for both where that keeps their order."""
    matchers = [Matcher(pattern, delay_pattern, held or 1)]
    if held or not output.same_destination(1, 2):
        matchers.append(Matcher(pattern, delay_pattern, 2))
    return matchers

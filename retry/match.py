"""Searching output as it passes: for --match, and for the sleep that --delay-from names."""

import os
import re
import time

from runutils.common.cli import durations, messages
from runutils.common.streams.capture import Sink

# Output is searched a window at a time; a match may span the overlap between two.
WINDOW = 1024 * 1024
OVERLAP = 64 * 1024
# Colours and other control sequences, links, and the character set that `tput sgr0` selects.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\([0-B])")
# As a duration this would be over 30 years. Some servers count in ms, or finer.
_EPOCH_TIME = re.compile(r"([1-9][0-9]{9})((?:[0-9]{3}){0,3}|\.[0-9]+)")
_LONGEST_QUOTE = 60


class Matcher(Sink):
    """Passes a stream on, and searches it."""

    def __init__(
        self, stream: int, pattern: re.Pattern[str] | None, delay_pattern: re.Pattern[str] | None
    ) -> None:
        super().__init__(stream)
        self.matched = False
        # The first group of the delay pattern's last match.
        self._delay: str | None = None
        self._pattern = pattern
        self._delay_pattern = delay_pattern
        self._window = bytearray()

    def write(self, data: bytes) -> None:
        super().write(data)
        self.scan(data)

    def scan(self, data: bytes) -> None:
        """Search more of the stream, without passing it on."""
        if self.matched and not self._delay_pattern:
            return
        self._window += data
        if len(self._window) >= WINDOW:
            self._search_and_slide()

    def _search_and_slide(self) -> None:
        """Search the window, and keep its end as the start of the next.

        Both cuts fall between lines where there are any, so that ^ and $ keep their meaning.
        """
        last_newline = self._window.rfind(b"\n", -OVERLAP)
        end = last_newline + 1 if last_newline >= 0 else len(self._window)
        self._search(self._window[:end])
        first_newline = self._window.find(b"\n", end - OVERLAP, end - 1)
        start = first_newline + 1 if first_newline >= 0 else end - OVERLAP
        del self._window[:start]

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
                    self._delay = groups[-1].strip()
                    break

    def requested_delay(self) -> float | None:
        """The sleep that the stream last asked for, if any."""
        if self._delay is None:
            return None
        try:
            return min(max(_seconds(self._delay), 0), durations.LONGEST)
        except (ValueError, OverflowError):
            problem = f"ignoring '{self._delay[:_LONGEST_QUOTE]}': not a duration or a date"
            messages.say(f"--delay-from: {problem}")
            return None


def _seconds(text: str) -> float:
    """The time from now that an epoch time, a duration or an HTTP date stands for."""
    if epoch := _EPOCH_TIME.fullmatch(text):
        seconds, fraction = epoch.groups()
        return float(f"{seconds}.{fraction.lstrip('.')}") - time.time()
    try:
        return durations.parse(text)
    except ValueError:
        from datetime import UTC
        from email.utils import parsedate_to_datetime

        date = parsedate_to_datetime(text)
        # An HTTP date that names no zone is in GMT.
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()

"""The sleep that an attempt's output asks for, in either form of HTTP's Retry-After."""

import time

from common.cli import durations, exits
from common.process import loop
from retry.match import Matcher

_LONGEST_QUOTE = 60


def requested(matchers: list[Matcher]) -> float | None:
    """The longer of what the streams last asked for, or None if they named no delay."""
    delays = []
    for text in (each.delay for each in matchers if each.delay is not None):
        try:
            delays.append(seconds(text))
        except (ValueError, OverflowError):
            quote = text[:_LONGEST_QUOTE]
            loop.announce(exits.say, f"--delay-from: ignoring '{quote}': not a duration or a date")
    return max(delays, default=None)


def seconds(text: str) -> float:
    try:
        return durations.parse(text)
    except ValueError:
        from datetime import UTC
        from email.utils import parsedate_to_datetime

        date = parsedate_to_datetime(text)
        # An HTTP date that names no zone is in GMT.
        left = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
        return min(max(left, 0), durations.LONGEST)

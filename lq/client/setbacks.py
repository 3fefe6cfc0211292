"""Tells from a server's replies whether its store has gone back in time. See lq/history.py."""

import time

from runutils.lq import history
from runutils.lq.history import Revision


class Setbacks:
    def __init__(self) -> None:
        self.witness = history.Witness()
        self._first_reply_at: float | None = None

    def is_shown_by(self, headers: dict[str, str], seen: list[Revision]) -> bool | None:
        """Judge a reply by what had been seen before its request. None if only a history can tell.

        A server on Redis also says how many milliseconds ago it last missed a change, which may be
        one that we never saw.
        """
        now = time.monotonic()
        self._first_reply_at = self._first_reply_at or now
        if (text := headers.get("lq-history")) is not None:
            age = headers.get("lq-went-back", "")
            is_reported = age.isdecimal() and now - float(age) / 1000 > self._first_reply_at
            return self.witness.misses_any(seen, history.parse(text)) or is_reported
        for latest in history.parse(headers.get("lq-revision", "")):
            self.witness.note(latest)
            if any(each.era != latest.era or each.number > latest.number for each in seen):
                return None
        return False

"""What the replies of Redis say of the store: its identity, its revision and its history."""

import os
import time

from runutils.common.cli import messages
from runutils.lq import history
from runutils.lq.stores.base import Timeline


class Stamps:
    """Reads the stamp that history.lua puts on each reply, in the order of the replies."""

    def __init__(self) -> None:
        self.identity = ""
        self.timeline = Timeline()
        self._witness = history.Witness()
        self.on_new_connection()

    def on_new_connection(self) -> None:
        """Have its first change begin an era, as it may lead to older data."""
        self._connection_id = os.urandom(6).hex()
        # The highest revision that it has seen, counted from its first change.
        self._highest: int | None = None

    def new_era(self) -> str:
        """Return the name that an era gets if the next calls begin one."""
        return f"{self._highest or 'new'}-{self._connection_id}"

    def read(self, stamp: bytes) -> None:
        """Take in a stamp, which has four lines:

        - the store's identity;
        - "changed" if this run changed a queue, and else nothing;
        - the latest revision, if there is one;
        - "eras" and the start of each era, if the operation reports those.
        """
        identity, changed, revision, eras = stamp.decode("ascii", "replace").split("\n")
        if identity != self.identity:
            self.identity, self._witness = identity, history.Witness()
        self.timeline.revision = revision
        if eras:
            self._check(history.parse(f"{revision} {eras}") if revision else [])
        for latest in history.parse(revision):
            self._witness.note(latest)
            if changed or (self._highest and latest.number > self._highest):
                self._highest = latest.number

    def _check(self, found: list[history.Revision]) -> None:
        """Keep the history, and say so if it lacks a change that we have seen."""
        self.timeline.history = found
        if self._witness.misses_any(self._witness.seen(), found):
            self.timeline.went_back_at = time.monotonic()
            messages.say("Redis has gone back in time; lines may be lost, or run again")

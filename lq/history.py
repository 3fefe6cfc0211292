"""How a reader tells that a store has gone back in time, even if it has been written to since.

A store numbers its changes, and stores that number with each change. An era is a run of changes
with a name of its own. One begins with the first change after anything that may have put older data
in place: a start on a data file, or a new connection to Redis. So a change that takes the number of
a lost one is of another era.

Each reply names the store's latest change, its revision, and some also carry the history of eras.
A revision that was seen before a history was asked for must be part of it. Nothing follows from
the order in which replies arrive.
"""

import re
import threading
from typing import NamedTuple

# history.lua keeps as many.
MOST_ERAS = 64
_REVISION = re.compile(r"(\d{1,19}):(\S+)")


class Revision(NamedTuple):
    number: int
    era: str

    def __str__(self) -> str:
        return f"{self.number}:{self.era}"


def parse(text: str) -> list[Revision]:
    """Read a history: the latest revision, and then the first of each era, newest first."""
    return [Revision(int(number), era) for number, era in _REVISION.findall(text)]


def show(history: list[Revision]) -> str:
    return " ".join(map(str, history))


def after_change(history: list[Revision], era: str) -> list[Revision]:
    latest, *starts = history or [Revision(0, "")]
    change = Revision(latest.number + 1, era)
    if era != latest.era:
        starts = [change, *starts][:MOST_ERAS]
    return [change, *starts]


def lacks(history: list[Revision], revision: Revision) -> bool:
    """Whether the change is lost. One from before the oldest era is taken to be there."""
    if not history or revision.number > history[0].number:
        return True
    for start in history[1:]:
        if start.number <= revision.number:
            return start.era != revision.era
    return False


class Witness:
    """Remembers the revisions that replies have named. Any thread may use it."""

    def __init__(self) -> None:
        self._highest: dict[str, int] = {}
        self._lock = threading.Lock()

    def note(self, revision: Revision) -> None:
        with self._lock:
            self._highest[revision.era] = max(revision.number, self._highest.get(revision.era, 0))

    def seen(self) -> list[Revision]:
        with self._lock:
            return [Revision(number, era) for era, number in self._highest.items()]

    def misses_any(self, seen: list[Revision], history: list[Revision]) -> bool:
        """Whether a history lacks any of what had been `seen` before it was asked for.

        Its latest revision stands for those from now on, so a loss is found once.
        """
        with self._lock:
            for revision in seen:
                if self._highest.get(revision.era) == revision.number:
                    del self._highest[revision.era]
        if history:
            self.note(history[0])
        return any(lacks(history, revision) for revision in seen)

"""The jobs that are still to be shown."""

from collections import OrderedDict
from itertools import islice

from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import descriptors

_MOST_HELD = 256


class Backlog:
    """The next few logs are held open, as they may be removed when they end; the rest are names."""

    def __init__(self, queue: Queue, ids: list[str], everything: bool, follows: bool) -> None:
        self.descriptor_limit = descriptors.raise_limit()
        self._queue = queue
        self._follows = follows
        listing = queue.listing()
        self._seen = set(listing)
        self._jobs: OrderedDict[int, str] = OrderedDict()
        self._held: dict[int, Log] = {}
        self._places: dict[str, int] = {}
        self._added = 0
        self._add(list(map(self._checked, ids)) or self._chosen(listing, everything))

    def _checked(self, typed: str) -> str:
        if not (log := self._queue.locate(typed)):
            raise self._queue.no_such_job(typed)
        log.close()
        return typed

    def _chosen(self, listing: list[str], everything: bool) -> list[str]:
        if everything:
            return sorted(filter(is_id, listing))
        names = []
        for log in self._queue.unfinished(listing):
            names.append(log.name)
            log.close()
        if not names and (last := self._queue.newest(listing)):
            names.append(last.name)
            last.close()
        return sorted(names)

    def _add(self, names: list[str]) -> None:
        for name in names:
            self._jobs[self._added] = name
            self._places[name.rpartition("/")[2]] = self._added
            self._added += 1
        self._hold_next()

    def _hold_next(self) -> None:
        for place in islice(self._jobs, min(_MOST_HELD, self.descriptor_limit // 4)):
            if place not in self._held and (log := self._queue.locate(self._jobs[place])):
                self._held[place] = log

    def add_new_jobs(self, arrivals: list[str] | None) -> None:
        """With --follow, add the jobs among `arrivals`, or list the directory if that is None."""
        if self._follows:
            names = self._queue.listing() if arrivals is None else arrivals
            if new := sorted(filter(is_id, set(names) - self._seen)):
                self._seen.update(new)
                self._add(new)

    def names(self) -> list[str]:
        return [name for name, place in self._places.items() if place in self._jobs]

    def take(self) -> Log | None:
        """Remove the next job from the backlog and return its open log, if any is left."""
        while self._jobs:
            place, name = self._jobs.popitem(last=False)
            if log := self._held.pop(place, None) or self._queue.locate(name):
                self._hold_next()
                return log
        return None

    def take_unless_waiting(self, name: str) -> Log | None:
        """Take this job out of turn, if it is in the backlog and has started or ended."""
        if (place := self._places.get(name, -1)) not in self._jobs:
            return None
        if not (log := self._held.get(place) or self._queue.locate(self._jobs[place])):
            return None
        # Nothing would tell us of the start of a job that was named by a path to another queue.
        if "/" not in log.path and not log.is_marked_running() and log.is_unfinished():
            if place not in self._held:
                log.close()
            return None
        del self._jobs[place]
        self._held.pop(place, None)
        self._hold_next()
        return log

"""Whose turn it is: one order and one set of slots, for single jobs and lists alike.

A job starts when the queue is not paused, and fewer jobs than its limit are running or waiting
ahead of it. Whoever changes the schedule holds the queue's lock.

Nothing is written when a job ends. An entry or a slot counts only while its file in the queue is
locked, which also holds after a KILL or a reboot.
"""

import os

from runutils.common.cli import exits
from runutils.common.jobs import jobid, joblog, records
from runutils.common.jobs.queuedir import STATE, Queue

MOST_JOBS = 1000
# The kinds of entry: with no option, with --first, with a condition, and one of C nq.
PLAIN, FIRST, CONDITIONAL, FOREIGN = "plain", "first", "conditional", "foreign"
_SLOT_WIDTH = 32


class Entry:
    """A single job or a list, in the order."""

    def __init__(self, name: str, kind: str, limit: int) -> None:
        self.name = name
        self.kind = kind
        self.limit = limit


class Obstacle:
    """Why a job cannot start: one of these must end, or the queue is paused."""

    def __init__(self, names: list[str], lock: str = "") -> None:
        self.names = names
        # A file in the queue, if nothing else matters until that is unlocked.
        self.lock = lock


def read_count(descriptor: int) -> int:
    """How many lines of a list have yet to start, as its locked file says."""
    text = os.pread(descriptor, 20, 0).strip()
    return int(text) if text.isdigit() else 0


def write_count(descriptor: int, count: int) -> None:
    os.pwrite(descriptor, b"%20d lines wait\n" % count, 0)


class Schedule:
    def __init__(self, queue: Queue, running: frozenset[str] = frozenset()) -> None:
        """`running` has jobs that the caller knows to run, whose locks need no test."""
        self._queue = queue
        self.entries: list[Entry] = []
        # The id last submitted.
        self.last = ""
        # Apart from the entries, this many names up to that one are known to be finished.
        self._checked, self._checked_count = "", 0
        self._has_dropped = False
        for row in map(str.split, queue.read_state("order").splitlines()):
            if len(row) != 3 or not jobid.is_id(name := row[0]) or not row[2].isdecimal():
                continue
            if row[1] == "last":
                self.last = name
            elif row[1] == "checked":
                self._checked, self._checked_count = name, int(row[2])
            else:
                self.entries.append(Entry(name, row[1], int(row[2])))
        text = queue.read_state("slots")
        # The running job in each slot, or "" where it is free.
        self.slots: list[str] = []
        for at in range(0, len(text), _SLOT_WIDTH):
            name = text[at : at + _SLOT_WIDTH].strip()
            runs = name in running or (jobid.is_id(name) and queue.is_locked(name))
            self.slots.append(name if runs else "")

    def save(self) -> None:
        rows = [(self.last, "last", 0), (self._checked, "checked", self._checked_count)]
        rows += [(entry.name, entry.kind, entry.limit) for entry in self.entries]
        self._queue.write_state("order", "".join(f"{a} {b} {c}\n" for a, b, c in rows if a))
        self._has_dropped = False

    def discover(self) -> None:
        """Enter the unfinished jobs that were queued without us, as by C nq."""
        known = {entry.name for entry in self.entries}
        # Comparisons pick the ids of single jobs and lists far faster than parsing would.
        listing = [
            name for name in self._queue.listing() if "," < name < "-" and name[12:13] == "."
        ]
        names = [name for name in listing if name not in known]
        recent = [name for name in names if name > self._checked]
        # If the count is off, C nq may have added an earlier id, with the clock set back.
        for name in sorted(recent if len(names) - len(recent) == self._checked_count else names):
            if jobid.is_id(name) and (log := self._queue.open(name)) is not None:
                self.last = max(self.last, name)
                if joblog.is_locked(log):
                    self.entries.append(Entry(name, FOREIGN, 0))
                    known.add(name)
                os.close(log)
        self._checked = self.last
        self._checked_count = sum(name <= self.last and name not in known for name in names)

    def add(self, ending: object, entry: Entry) -> str:
        """Enter a new job or list. Its id is after all others, even if the clock was set back."""
        stamp = max(records.now(), jobid.milliseconds(self.last) + 1)
        if stamp > jobid.LAST_MILLISECOND:
            raise exits.Failure(f"no id can follow this one; remove it: '{self.last}'")
        self.last = entry.name = jobid.of(stamp, ending)
        # C nq's jobs would not yield, so even --first goes behind them.
        barriers = [each for each in self.entries if entry.kind != FIRST or each.kind == FOREIGN]
        barrier = next((each for each in reversed(barriers) if self._is_alive(each)), None)
        self.entries.insert(self.entries.index(barrier) + 1 if barrier else 0, entry)
        return entry.name

    def _is_alive(self, entry: Entry) -> bool:
        """Drops the entry if it is over. One whose log we may not read is left for others."""
        if self._queue.is_locked(entry.name):
            return True
        here = self._queue.descriptor
        exists = os.access(entry.name, os.F_OK, dir_fd=here)
        if not exists or os.access(entry.name, os.R_OK, dir_fd=here):
            self.entries.remove(entry)
            self._checked_count += exists and entry.name <= self._checked
            self._has_dropped = True
        return False

    def unfinished(self) -> list[str]:
        """The jobs and lists that are not over, oldest first."""
        names = {entry.name for entry in self.entries[:] if self._is_alive(entry)}
        # A line may outlive its runner by a moment.
        names.update(name for name in self.slots if name and jobid.split(name)[0] not in names)
        return sorted(names)

    def _waiting(self, entry: Entry) -> int:
        """How many of its jobs have yet to start."""
        if entry.name in self.slots or not self._is_alive(entry):
            return 0
        if not jobid.is_list(entry.name) or (file := self._queue.open(entry.name)) is None:
            return 1
        with open(file, "rb", buffering=0):
            return read_count(file)

    def _around(self, entry: Entry) -> tuple[list[Entry], list[Entry]]:
        """The entries ahead of it and behind it. It is missing if its log was removed."""
        names = [each.name for each in self.entries]
        if entry.name not in names:
            return [each for each in self.entries if each.name < entry.name], []
        place = names.index(entry.name)
        return self.entries[:place], self.entries[place + 1 :]

    def obstacle(self, entry: Entry) -> Obstacle | None:
        """The scheduler: what keeps the entry's next job from starting now, if anything."""
        jobs_set = self._queue.jobs_set()
        limit = jobs_set or entry.limit
        ahead, behind = self._around(entry)
        blockers: list[str] = []
        for other in reversed(ahead):
            if count := self._waiting(other):
                # Only one with a lower -j of its own, or with a condition, may be passed.
                if other.kind == FIRST or (other.kind == PLAIN and other.limit >= entry.limit):
                    # A single job keeps its record locked until it starts.
                    lock = "" if jobid.is_list(other.name) else f"{STATE}/{other.name}"
                    return Obstacle([other.name], lock)
                blockers += [other.name] * min(count, limit)
                if len(blockers) >= limit:
                    return Obstacle(blockers)
        # A later job that has passed us with its higher -j does not hold us up in turn.
        overtakers = {other.name for other in behind if other.limit > entry.limit}
        for name in filter(None, self.slots):
            if jobs_set or entry.kind == FIRST or jobid.split(name)[0] not in overtakers:
                blockers.append(name)
        if len(blockers) >= limit:
            return Obstacle(blockers[:limit])
        return Obstacle([]) if self._queue.is_paused() else None

    def concerns_others(self, entry: Entry, waiting: int) -> bool:
        """Whether another job may start, now that a list with this many lines left has moved on."""
        ahead, behind = self._around(entry)
        limit = behind and (self._queue.jobs_set() or max(other.limit for other in behind))
        return waiting < (limit or 0) or any(map(self._waiting, ahead))

    def take_slot(self, job_id: str) -> int:
        """Count the job as running, and return its NQSLOT. It runs even if the disk is full."""
        free = [*self.slots, ""].index("")
        self.slots[free : free + 1] = [job_id]
        rows = [f"{name:{_SLOT_WIDTH - 1}}\n" for name in self.slots]
        try:
            if (file := self._queue.open_state("slots", os.O_WRONLY)) is None:
                self._queue.write_state("slots", "".join(rows))  # It is missing, or another user's.
            else:
                with open(file, "wb", buffering=0):
                    os.pwrite(file, rows[free].encode(), free * _SLOT_WIDTH)
            if self._has_dropped:
                self.save()
        except OSError:
            pass
        return free + 1

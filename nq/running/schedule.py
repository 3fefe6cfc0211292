"""Whose turn it is: one order and one set of slots, for single jobs and lists alike.

A job starts when the queue is not paused, and fewer jobs than its limit are running or waiting
ahead of it. Whoever changes the schedule holds the queue's lock.

Nothing is written when a job ends. An entry or a slot counts only while its file in the queue is
locked, which also holds after a KILL or a reboot.

Only those next in line watch the queue. A single job keeps its record locked until it starts, and
a complete list until its last line does. Whoever may not pass it sleeps on that lock, so a start
costs the same however many wait.
"""

import os

from runutils.common.cli import exits
from runutils.common.jobs import jobid, joblog, records
from runutils.common.jobs.queuedir import STATE, Queue
from runutils.nq.running.order import FIRST, FOREIGN, PLAIN, Entry, Order

MOST_JOBS = 1000
_SLOT_WIDTH = 32
# A list's file in the queue has a line with the count, and this one once the list is complete.
_COUNT_LINE = b"%20d lines wait\n"
_COMPLETE_LINE = b"no more will come\n"


class Obstacle:
    """Why a job cannot start: one of these must end, or the queue is paused."""

    def __init__(self, names: list[str], lock: str | None = None) -> None:
        self.names = names
        # A file in the queue, if nothing else matters until that is unlocked.
        self.lock = lock


def read_count(descriptor: int) -> int:
    """How many lines of a list have yet to start, as its locked file says."""
    text = os.pread(descriptor, 20, 0).strip()
    return int(text) if text.isdigit() else 0


def write_count(descriptor: int, count: int) -> None:
    os.pwrite(descriptor, _COUNT_LINE % count, 0)


def mark_complete(descriptor: int) -> None:
    """Say in a list's file that its record stays locked exactly as long as lines wait."""
    os.pwrite(descriptor, _COMPLETE_LINE, len(_COUNT_LINE % 0))


class Schedule(Order):
    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue
        # The file's text as we last saw it. Parsing it again would make each start slower.
        self._loaded: str | None = None
        self._has_dropped = False
        # The running job in each slot, or None where it is free.
        self.slots: list[str | None] = []
        self.refresh()

    def refresh(self, running: frozenset[str] = frozenset()) -> None:
        """Read what has changed. `running` has jobs whose locks need no test, as they are ours."""
        text = self._queue.read_state("order")
        if text != self._loaded:
            Order.__init__(self)
            self.load(text)
            self._loaded, self._has_dropped = text, False
        self.slots = self._read_slots(running)

    def _read_slots(self, running: frozenset[str]) -> list[str | None]:
        text = self._queue.read_state("slots")
        slots: list[str | None] = []
        for at in range(0, len(text), _SLOT_WIDTH):
            name = text[at : at + _SLOT_WIDTH].strip()
            runs = name in running or (jobid.is_id(name) and self._queue.is_locked(name))
            slots.append(name if runs else None)
        return slots

    def save(self) -> None:
        text = self.text()
        self._queue.write_state("order", text)
        self._loaded, self._has_dropped = text, False

    def discover(self) -> None:
        """Enter the unfinished jobs that were queued without us, as by C nq.

        To test every log's lock would be slow. So we remember an id up to which we have `checked`,
        and how many finished logs there were up to it. While that count holds, we test only the
        logs with later ids.
        """
        known = {entry.name for entry in self.entries}
        # Comparisons pick the ids of single jobs and lists far faster than parsing would.
        listing = [
            name for name in self._queue.listing() if "," < name < "-" and name[12:13] == "."
        ]
        names = [name for name in listing if name not in known]
        recent = [name for name in names if name > self.checked]
        # If the count is off, C nq may have added an earlier id, with the clock set back.
        count_holds = len(names) - len(recent) == self.checked_count
        for name in sorted(recent if count_holds else names):
            if jobid.is_id(name) and (log := self._queue.open(name)) is not None:
                self.last = max(self.last, name)
                if joblog.is_locked(log):
                    self.entries.append(Entry(name, FOREIGN, 0))
                    known.add(name)
                os.close(log)
        self.checked = self.last
        self.checked_count = sum(name <= self.last and name not in known for name in names)

    def add(self, ending: object, entry: Entry) -> str:
        """Enter a new job or list. Its id is after all others, even if the clock was set back."""
        stamp = max(records.now(), jobid.milliseconds(self.last) + 1)
        if stamp > jobid.LAST_MILLISECOND:
            raise exits.Failure(f"no id can follow this one; remove it: '{self.last}'")
        self.last = entry.name = jobid.of(stamp, ending)
        self.entries.insert(self._place_for(entry), entry)
        return entry.name

    def _place_for(self, entry: Entry) -> int:
        """Behind the last unfinished entry. With --first, behind C nq's, as those never yield."""
        earlier = [each for each in self.entries if entry.kind != FIRST or each.kind == FOREIGN]
        for other in reversed(earlier):
            if self._is_alive(other):
                return self.entries.index(other) + 1
        return 0

    def _is_alive(self, entry: Entry) -> bool:
        """Drops the entry if it is over. One whose log we may not read is left for others."""
        if self._queue.is_locked(entry.name):
            return True
        here = self._queue.descriptor
        exists = os.access(entry.name, os.F_OK, dir_fd=here)
        if not exists or os.access(entry.name, os.R_OK, dir_fd=here):
            self.entries.remove(entry)
            if exists and entry.name <= self.checked:
                self.checked_count += 1
            self._has_dropped = True
        return False

    def unfinished(self) -> list[str]:
        """The jobs and lists that are not over, oldest first."""
        names = {entry.name for entry in self.entries[:] if self._is_alive(entry)}
        # A line may outlive its runner by a moment.
        names.update(name for name in self.slots if name and jobid.record_of(name) not in names)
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
        """The scheduler: what keeps the entry's next job from starting now, if anything.

        That is the first of these:

        1. A job that waits ahead of it, and that it may not pass.
        2. As many jobs as its limit, among those that it may pass and those that run.
        3. A pause.
        """
        jobs_set = self._queue.jobs_set()
        limit = jobs_set or entry.limit
        ahead, behind = self._around(entry)
        blockers: list[str] = []
        for other in reversed(ahead):
            if not (waiting := self._waiting(other)):
                continue
            if not _may_pass(entry, other):
                return Obstacle([other.name], self._lock_while_waiting(other))
            blockers += [other.name] * min(waiting, limit)
            if len(blockers) >= limit:
                return Obstacle(blockers)
        running = [name for name in self.slots if name]
        if not jobs_set and entry.kind != FIRST:
            # A later job that has passed us with its higher -j does not hold us up in turn.
            overtakers = {other.name for other in behind if other.limit > entry.limit}
            running = [name for name in running if jobid.record_of(name) not in overtakers]
        blockers += running
        if len(blockers) >= limit:
            return Obstacle(blockers[:limit])
        return Obstacle([]) if self._queue.is_paused() else None

    def _lock_while_waiting(self, entry: Entry) -> str | None:
        """The file that is locked until all its jobs have started. A growing list has none."""
        if jobid.is_list(entry.name):
            if (descriptor := self._queue.open(entry.name)) is None:
                return None
            with open(descriptor, "rb", buffering=0) as file:
                if not file.read().endswith(_COMPLETE_LINE):
                    return None
        return f"{STATE}/{entry.name}"

    def concerns_others(self, entry: Entry, waiting: int) -> bool:
        """Whether another job may start, now that a list with this many lines left has moved on."""
        ahead, behind = self._around(entry)
        if behind:
            highest_limit = self._queue.jobs_set() or max(other.limit for other in behind)
            if waiting < highest_limit:
                return True
        return any(map(self._waiting, ahead))

    def free_slot(self) -> int:
        """The lowest slot that no job has, numbered from 1 as in NQSLOT."""
        return [*self.slots, None].index(None) + 1

    def take_slot(self, slot: int, job_id: str) -> None:
        """Count the job as running for as long as its log is locked. Raises OSError."""
        index = slot - 1
        self.slots[index : index + 1] = [job_id]
        if (file := self._queue.open_state("slots", os.O_WRONLY)) is None:
            # It is missing, or another user's.
            self._queue.write_state("slots", "".join(map(_slot_row, self.slots)))
        else:
            with open(file, "wb", buffering=0):
                os.pwrite(file, _slot_row(job_id).encode(), index * _SLOT_WIDTH)
        if self._has_dropped:
            try:
                self.save()
            except OSError:
                return  # The entries that are over do no harm.

    def release_slot(self, job_id: str) -> None:
        """Note that a job's log has been unlocked since the slots were read."""
        self.slots = [None if name == job_id else name for name in self.slots]


def _may_pass(entry: Entry, waiting: Entry) -> bool:
    """Only a job with a lower -j of its own, with a condition, or of C nq may be passed."""
    if waiting.kind == PLAIN:
        return waiting.limit < entry.limit
    return waiting.kind != FIRST


def _slot_row(job_id: str | None) -> str:
    return (job_id or "").ljust(_SLOT_WIDTH - 1) + "\n"

"""What each operation does to the queues in memory: the rules of leases, delays and reports.

base.py states the rules. The Lua script in redis/ implements them a second time, so a change here
needs its twin there. The tests put the same requests to both.
"""

import os
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import filterfalse, islice
from operator import attrgetter, countOf

from runutils.common.cli import messages
from runutils.lq.stores import base
from runutils.lq.stores.base import (
    DELAYED,
    DONE,
    FAILED,
    NO_LEASE,
    RUNNING,
    Lines,
    Parts,
    Placement,
    Result,
    Take,
)
from runutils.lq.stores.queues import NO_STATE, LoggedQueues, Queue, State, States

# The bytes that a list takes for each line that it shares with a queue.
REFERENCE_MEMORY = 8
# After this many expiries in a row, the event loop gets a turn to serve clients.
_EXPIRIES_AT_ONCE = 2000
_EPOCH_OFFSET = time.time() - time.monotonic()
# Stands in for a queue that does not exist. Nothing changes it.
_EMPTY = Queue(b"")


def now() -> float:
    """Return seconds since the epoch, unaffected by changes to the system clock while we run.

    Deadlines are stored in this form so that they are still valid after a restart.
    """
    return time.monotonic() + _EPOCH_OFFSET


def _unique(lines: Lines) -> Lines:
    """The first of each line. A large upload is not copied unless it has repeats."""
    unique = dict.fromkeys(lines)
    return lines if len(unique) == len(lines) else list(unique)


def _report(state: State) -> bytes:
    """A line's report, and what is known of its worker's lease."""
    if state.host and state.holder is not None:
        seconds = max(now() - state.started, 0)
        return b'%s\r{"host":%s,"seconds":%.3f}' % (state.report, state.host, seconds)
    if state.lapsed_holder and not state.is_added_again:
        return b'%s\r{"lapsed":"%s"}' % (state.report, state.lapsed_holder)
    return state.report


def _with_reports(lines: Lines, states: dict[bytes, State]) -> Iterator[bytes]:
    """Yield each line behind its report and a tab. The reports are looked up at once."""
    reports = [_report(states[line]) if line in states else b"" for line in lines]
    return map(b"\t".join, zip(reports, lines, strict=True))


def _select(queue: Queue, among: Lines | None, holder: bytes | None = None) -> Iterable[bytes]:
    """The queue's lines, or those of `among` that it holds, and of those the holder's."""
    if among is None:
        lines = queue.lines_from(queue.head)
    else:
        lines = filter(queue.positions.__contains__, dict.fromkeys(among))
    return lines if holder is None else filter(partial(queue.is_held_by, holder), lines)


def _delayed(state: State, deadline: float, name: bytes) -> State:
    """Add a delay to a state, unless it has a lease, a retry's delay, or one that ends sooner."""
    is_retry = state.deadline and state.report
    is_due_sooner = 0 < state.deadline <= deadline
    if state.holder is not None or is_retry or is_due_sooner:
        return state
    return state._replace(deadline=deadline, source=name)


def _lapsed(state: State, lease: State, is_added_again: bool) -> State:
    """Add to a state what it takes to reclaim the lease that has expired."""
    return state._replace(
        tries=lease.tries,
        dead=lease.dead,
        host=lease.host,
        started=lease.started,
        lapsed_holder=lease.holder or b"",
        is_added_again=is_added_again,
    )


def _reclaimed(lapsed: State, source: bytes, expiries: int, report: bytes) -> State:
    """Return the state of a line that has its lapsed lease back, for the length of the grace."""
    return State(
        expiries=expiries,
        deadline=now() + base.GRACE,
        source=source,
        tries=lapsed.tries,
        dead=lapsed.dead,
        holder=lapsed.lapsed_holder,
        report=report,
        host=lapsed.host,
        started=lapsed.started,
    )


class Queues(LoggedQueues):
    """The arguments and results are those of Store."""

    def _queue(self, name: bytes) -> Queue:
        return self.by_name.get(name, _EMPTY)

    def sizes(self) -> dict[bytes, int]:
        return {name: len(queue.positions) for name, queue in self.by_name.items()}

    def count_leases(self) -> int:
        return sum(
            len(queue.states) - countOf(map(attrgetter("holder"), queue.states.values()), None)
            for name, queue in self.by_name.items()
            if not name.endswith(DELAYED)
        )

    def clear(self) -> int:
        return sum(map(self.drop, list(self.by_name)))

    def lines(
        self, name: bytes, among: Lines | None, most: int | None = None, with_reports: bool = False
    ) -> Result:
        queue = self._queue(name)
        lines = list(islice(_select(queue, among), most))
        entries = _with_reports(lines, queue.states) if with_reports else lines
        length = sum(map(len, lines)) + len(lines)
        if length + len(lines) * base.LINE_MEMORY <= base.PART_SIZE:
            return list(entries)
        # Only references are copied, and they keep the listing atomic.
        references = len(lines) * REFERENCE_MEMORY
        if with_reports:
            return Parts(base.in_parts(entries), memory=2 * references, shared=queue.memory)
        return Parts(base.in_parts(entries), memory=references, shared=queue.memory, length=length)

    def add(self, name: bytes, lines: Lines, placement: Placement = base.AT_THE_END) -> int:
        lines = _unique(lines)
        if placement.only_new:
            for suffix in (RUNNING, DELAYED, DONE, FAILED):
                lines = self._absent(name + suffix, lines)
        else:
            self._note_added_again(name, lines)
        if placement.delay:
            return self._delay(name, self._absent(name, lines), now() + placement.delay)
        lines = self._not_delayed(name, lines)
        return self._put_first(name, lines) if placement.first else self._append(name, lines)

    def _note_added_again(self, name: bytes, lines: Lines) -> None:
        """See that these lines stay in the queue even if their lapsed leases are reclaimed."""
        queue = self._queue(name)
        if queue.states:
            lapsed = [line for line in lines if queue.state(line).lapsed_holder]
            states = ((line, queue.state(line)._replace(is_added_again=True)) for line in lapsed)
            self.update(queue, states)

    def _not_delayed(self, name: bytes, lines: Lines) -> Lines:
        delayed = self._queue(name + DELAYED)
        return list(filterfalse(delayed.is_delayed, lines)) if delayed.states else lines

    def _absent(self, name: bytes, lines: Lines) -> Lines:
        known = self._queue(name).positions
        return list(filterfalse(known.__contains__, lines)) if known else lines

    def _append(self, name: bytes, lines: Lines) -> int:
        return self.insert(name, self._absent(name, lines))

    def _put_first(self, name: bytes, lines: Lines) -> int:
        """Put the lines in front, and return how many are new. The others keep their states."""
        moved = list(_select(self._queue(name), lines))
        states = self.delete(self._queue(name), moved)
        self.insert(name, lines, first=True)
        self.update(self._queue(name), states.items())
        return len(lines) - len(moved)

    def _delay(self, name: bytes, lines: Lines, deadline: float) -> int:
        """Keep the lines in NAME.delayed until the deadline. Return how many had none before."""
        self._append(name + DELAYED, lines)
        queue, shared = self._queue(name + DELAYED), State(deadline=deadline, source=name)
        old = list(map(queue.state, lines))
        new = (shared if state is NO_STATE else _delayed(state, deadline, name) for state in old)
        self.update(queue, zip(lines, new, strict=True))
        return sum(not state.deadline for state in old)

    def replace(self, name: bytes, lines: Lines) -> int:
        lines = self._not_delayed(name, _unique(lines))
        self._note_added_again(name, lines)
        states = self._queue(name).states
        # A line that has run, and waits to run again, keeps its counts.
        kept = [
            (line, state)
            for line in filter(states.__contains__, lines)
            if not (state := states[line]).deadline and (state.report or state.lapsed_holder)
        ]
        self.drop(name)
        size = self.insert(name, lines)
        self.update(self._queue(name), kept)
        return size

    def remove(self, name: bytes, among: Lines | None, holder: bytes | None = None) -> int:
        if among is None and holder is None:
            return self.drop(name)
        self._reclaim(name, among, holder)
        lines = list(_select(self._queue(name), among, holder))
        self.delete(self._queue(name), lines)
        return len(lines)

    def take(self, take: Take) -> Lines:
        self._reclaim(take.source, take.among, take.holder)
        queue = self.by_name.get(take.source)
        if not queue or not (lines := self._choose(queue, take)):
            return []
        states = self.delete(queue, lines)
        if take.target is not None:
            name = take.target + DELAYED if take.delay else take.target
            arriving = lines if take.lease else self._admit(take, take.target, lines, states)
            self._append(name, arriving)
            if arriving and (states or take.lease or take.delay or take.report is not None):
                self.update(self.by_name[name], self._arrivals(take, name, arriving, states))
        # A copy, as the log keeps `lines`.
        return list(_with_reports(lines, states) if take.with_reports else lines)

    def _admit(self, take: Take, target: bytes, lines: Lines, had: dict[bytes, State]) -> Lines:
        """Return the moved lines that are to arrive, so that none both waits and is delayed.

        - Lines that are to be delayed all arrive, and leave `target`.
        - Lines from the target's NAME.failed all arrive, and their delays end.
        - Any other line that is delayed stays out, unless it was leased from `target`.
        """
        if take.delay:
            self.remove(target, lines)
            return lines
        self._note_added_again(target, lines)
        delayed = self._queue(target + DELAYED)
        if not delayed.states or take.source == target:
            return lines
        if take.source == target + FAILED:
            self.remove(delayed.name, lines)
            return lines
        return [
            line
            for line in lines
            if not delayed.is_delayed(line) or had.get(line, NO_STATE).source == target
        ]

    def _reclaim(self, running: bytes, lines: Lines | None, holder: bytes | None) -> None:
        """Undo the expiry of those of the lines whose lease to `holder` has lapsed.

        The expiry left such a line in NAME, or in NAME.failed if it was the last of its tries.
        """
        if not (lines and holder and running.endswith(RUNNING)):
            return
        name = running.removesuffix(RUNNING)
        for line in _unique(self._absent(running, lines)):
            waiting, failed = self._queue(name), self._queue(name + FAILED)
            if (old := waiting.state(line)).lapsed_holder == holder:
                expiries, report = old.expiries - 1, old.report
                if old.is_added_again:
                    self.update(waiting, [(line, NO_STATE)])
                else:
                    self.delete(waiting, [line])
            elif (old := failed.state(line)).lapsed_holder == holder:
                expiries, report = old.tries - 1, b""
                self.delete(failed, [line])
            else:
                continue
            self.insert(running, [line])
            self.update(self.by_name[running], [(line, _reclaimed(old, name, expiries, report))])

    def _choose(self, queue: Queue, take: Take) -> Lines:
        """Return the lines that the take gets from `queue`. It has one of three kinds of source:

        - the lines that it names, in their order;
        - the queue without the lines that a lease rules out, which a bookmark skips quickly;
        - the whole queue, from its head.
        """
        most, holder, target = take.most, take.holder, take.target
        # A line that has a lease in the target cannot get a second.
        leases = self._queue(target) if take.lease and target and target != take.source else _EMPTY
        if take.among is not None:
            if leases.states:
                leases.bookmark_for(queue)  # So that the end of a lease there wakes a waiter here.
            named = _select(queue, take.among, holder)
            return list(islice(filterfalse(leases.is_leased, named), most))
        if leases.states:
            lines = queue.not_leased_in(leases)
        elif holder == NO_LEASE:
            lines = queue.not_leased_in(queue)
        elif holder is None and (most or 1) == 1:
            # The commonest request. The slot at the head is never empty.
            return queue.slots[queue.head : queue.head + 1]  # type: ignore[return-value]
        else:
            lines = queue.lines_from(queue.head)
        if holder is not None:
            lines = filter(partial(queue.is_held_by, holder), lines)
        return list(islice(lines, most or 1))

    def _arrivals(self, take: Take, name: bytes, lines: Lines, had: dict[bytes, State]) -> States:
        """Yield the state that each taken line gets in the queue `name`, given the one it had.

        Its report is the take's, or else the one that it brings, or else the one that it has there
        already. Settling a line clears that last one, which is of an earlier run.

        The rest of its state is the take's lease, or else the take's delay, or else as it was
        there. Settling a line also ends the chance to reclaim it.
        """
        queue, lease, target = self.by_name[name], take.lease, name.removesuffix(DELAYED)
        started = now()
        deadline = started + (lease.seconds if lease else take.delay)
        for line in lines:
            old, state = had.get(line, NO_STATE), queue.state(line)
            was_leased, report = old.holder is not None, take.report
            is_settled = self._settle(line, old, name)
            if report is None:
                brought = old.report if lease or take.delay or was_leased else b""
                report = brought if brought or is_settled else state.report
            # Taking a leased line acknowledges it, which resets its count of expiries.
            expiries = 0 if was_leased else old.expiries
            if lease:
                source, (_, tries, dead, holder, host) = take.source, lease
                state = State(
                    expiries, deadline, source, tries, dead, holder, report, host, started
                )
            elif take.delay and state.holder is None:
                state = State(expiries, deadline, target)
            elif is_settled and state.lapsed_holder:
                state = NO_STATE
            yield line, state if state.report == report else state._replace(report=report)

    def _settle(self, line: bytes, old: State, target: bytes) -> bool:
        """If a leased line arrives in NAME.done or NAME.failed, take it out of the other one.

        Return whether it is such a line.
        """
        done, failed = old.source + DONE, old.source + FAILED
        if old.holder is None or target not in (done, failed):
            return False
        self.remove(failed if target == done else done, [line])
        return True

    def touch(
        self, name: bytes, lines: Lines, seconds: float, holder: bytes | None = None
    ) -> Lines:
        self._reclaim(name, lines, holder)
        queue, end = self._queue(name), now() + seconds
        leased = list(filter(queue.is_leased, _select(queue, lines, holder)))
        self.update(queue, ((line, queue.state(line)._replace(deadline=end)) for line in leased))
        return leased

    def grant_grace(self) -> int:
        """Give the workers time to renew or settle their leases, after an outage. Return 0."""
        end = now() + base.GRACE
        for queue, line in self.due_before(end):
            if (state := queue.state(line)).host and state.holder is not None:
                self.update(queue, [(line, state._replace(deadline=end))])
        return 0

    def expire(self) -> int:
        """End overdue leases and delays, and return how many were leases."""
        leases = 0
        for queue, line in islice(self.due_by(now()), _EXPIRIES_AT_ONCE):
            old = self.delete(queue, [line])[line]
            name = self._send_back(line, old)
            if old.holder is None:
                event = "delay ended"
            else:
                event = "lease expired"
                leases += 1
            messages.log(f"{event}; moved to {os.fsdecode(name)}: {os.fsdecode(line)}")
        return leases

    def _send_back(self, line: bytes, old: State) -> bytes:
        """Add a line whose lease or delay has ended to its source, and return that queue's name.

        If it has used up its tries, it goes to the queue for dead lines instead.
        """
        was_leased = old.holder is not None
        name, report = old.source, old.report
        expiries = old.expiries + 1 if was_leased else old.expiries
        if old.tries and expiries >= old.tries:
            name, expiries, report = old.dead, 0, b'{"expiries":%d}' % expiries
            self._settle(line, old, name)
        was_there = not self._append(name, [line])
        queue = self.by_name[name]
        state = queue.state(line)
        if was_leased and old.host and not state.deadline:
            state = _lapsed(state, old, is_added_again=was_there)
        elif state.lapsed_holder:
            state = state._replace(is_added_again=True)
        if expiries and state.holder is None:
            state = state._replace(expiries=expiries)
        if report:
            state = state._replace(report=report)
        self.update(queue, [(line, state)])
        return name

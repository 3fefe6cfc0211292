"""The store of a single server: queues in memory, their waiters, and the clock for leases."""

import asyncio
import os
from asyncio import Future
from collections import OrderedDict

from common.cli import exits
from lq.stores import queues
from lq.stores.base import Lines, Outcome, Result, Store, Take, Wait, size_lines

# Others get a turn between this many expiries.
_EXPIRIES_AT_ONCE = 5000


class MemoryStore(Store):
    def __init__(self, journal: queues.Journal | None = None) -> None:
        self.queues = queues.Queues(journal or queues.Journal())
        self._waiters: dict[bytes, OrderedDict[Future[Result], tuple[Take, Wait]]] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = 0.0

    async def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def answer(self, result: Result) -> Outcome:
        """Every result passes here, so that a durable store can hold it until the commit."""
        return result

    def answer_waiter(self, future: Future[Result], result: Result) -> None:
        future.set_result(result)

    def sizes(self) -> Outcome:
        sizes = {name: len(queue) for name, queue in self.queues.by_name.items()}
        return self.answer(size_lines(sizes))

    def clear(self) -> Outcome:
        return self.answer(sum(map(self.queues.drop, list(self.queues.by_name))))

    def lines(self, name: bytes, among: Lines | None) -> Outcome:
        return self.answer(self.queues.present(name, among))

    def add(self, name: bytes, lines: Lines) -> Outcome:
        added = self.queues.add(name, lines)
        self.serve_waiters(name)
        return self.answer(added)

    def replace(self, name: bytes, lines: Lines) -> Outcome:
        self.queues.drop(name)
        return self.add(name, lines)

    def remove(self, name: bytes, among: Lines | None) -> Outcome:
        if among is None:
            return self.answer(self.queues.drop(name))
        lines = self.queues.present(name, among)
        self.queues.remove(name, lines)
        return self.answer(len(lines))

    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        lines = self.queues.take(take)
        if wait and not lines:
            return self._enlist(take, wait)
        if lines and take.target is not None:
            self.serve_waiters(take.target)
        return self.answer(lines)

    def touch(self, name: bytes, lines: Lines, seconds: float) -> Outcome:
        renewed = self.queues.touch(name, lines, seconds)
        self.set_alarm()
        return self.answer(renewed)

    def _enlist(self, take: Take, wait: Wait) -> Future[Result]:
        future: Future[Result] = Future()
        self._waiters.setdefault(take.source, OrderedDict())[future] = take, wait

        def give_up(_over: Future[None]) -> None:
            if future in self._waiters.get(take.source, ()):
                self._dismiss(take.source, future, [])

        wait.over.add_done_callback(give_up)
        return future

    def _dismiss(self, name: bytes, future: Future[Result], lines: Lines) -> None:
        del self._waiters[name][future]
        if not self._waiters[name]:
            del self._waiters[name]
        self.answer_waiter(future, lines)

    def serve_waiters(self, name: bytes) -> None:
        """First come, first served. A waiting move may in turn feed the waiters of its target."""
        grown = [name]
        while grown:
            name = grown.pop()
            served: list[tuple[Future[Result], Lines]] = []
            for future, (take, wait) in self._waiters.get(name, {}).items():
                if name not in self.queues.by_name:
                    break
                if wait.over.done() or not wait.is_present():
                    served.append((future, []))
                elif lines := self.queues.take(take):
                    served.append((future, lines))
                    grown += [] if take.target is None else [take.target]
            for future, lines in served:
                self._dismiss(name, future, lines)
        self.set_alarm()

    def set_alarm(self, not_before: float = 0) -> None:
        deadline = self.queues.next_deadline()
        if deadline is None or (self._alarm and self._alarm_at <= deadline and not not_before):
            return
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = deadline
        delay = max(deadline - queues.now(), not_before)
        self._alarm = asyncio.get_running_loop().call_later(delay, self._expire)

    def _expire(self) -> None:
        grown: dict[bytes, None] = {}
        for _ in range(_EXPIRIES_AT_ONCE):
            if not (expired := self.queues.expire_one()):
                break
            line, home = expired
            exits.log(f"lease expired; moved to {os.fsdecode(home)}: {os.fsdecode(line)}")
            grown[home] = None
        self._alarm = None
        for name in grown:
            self.serve_waiters(name)
        self.set_alarm()

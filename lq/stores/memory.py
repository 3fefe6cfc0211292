"""The in-memory store: adds waiting clients and a timer for lease expiry to the queues."""

import asyncio
import os
from asyncio import Future
from collections import OrderedDict

from common.cli import exits
from lq.stores import queues
from lq.stores.base import (
    AT_THE_END,
    Lines,
    Outcome,
    Placement,
    Result,
    Store,
    Take,
    Wait,
    size_lines,
)

# After this many expiries in a row, the event loop gets a turn to serve clients.
_EXPIRIES_AT_ONCE = 5000


class MemoryStore(Store):
    def __init__(self, journal: queues.Journal | None = None) -> None:
        self.queues = queues.Queues(journal or queues.Journal())
        self._waiters: dict[bytes, OrderedDict[Future[Result], tuple[Take, Wait]]] = {}
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._expiry_due = 0.0

    async def close(self) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()

    def answer(self, result: Result) -> Outcome:
        """Return an operation's result. DurableStore overrides this to delay it until a commit."""
        return result

    def answer_waiter(self, future: Future[Result], result: Result) -> None:
        future.set_result(result)

    def sizes(self) -> Outcome:
        sizes = {name: len(queue) for name, queue in self.queues.by_name.items()}
        return self.answer(size_lines(sizes))

    def clear(self) -> Outcome:
        return self.answer(sum(map(self.queues.drop, list(self.queues.by_name))))

    def lines(
        self, name: bytes, among: Lines | None, most: int | None = None, with_reports: bool = False
    ) -> Outcome:
        return self.answer(self.queues.present(name, among))

    def add(self, name: bytes, lines: Lines, placement: Placement = AT_THE_END) -> Outcome:
        added = self.queues.add(name, lines)
        self.serve_waiters(name)
        return self.answer(added)

    def replace(self, name: bytes, lines: Lines) -> Outcome:
        self.queues.drop(name)
        return self.add(name, lines)

    def remove(self, name: bytes, among: Lines | None, holder: bytes | None = None) -> Outcome:
        if among is None:
            return self.answer(self.queues.drop(name))
        lines = self.queues.present(name, among)
        self.queues.remove(name, lines)
        return self.answer(len(lines))

    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        lines = self.queues.take(take)
        if wait and not lines:
            return self._add_waiter(take, wait)
        if lines and take.target is not None:
            self.serve_waiters(take.target)
        return self.answer(lines)

    def touch(
        self, name: bytes, lines: Lines, seconds: float, holder: bytes | None = None
    ) -> Outcome:
        renewed = self.queues.touch(name, lines, seconds)
        self.schedule_expiry()
        return self.answer(renewed)

    def _add_waiter(self, take: Take, wait: Wait) -> Future[Result]:
        future: Future[Result] = Future()
        self._waiters.setdefault(take.source, OrderedDict())[future] = take, wait

        def give_up(_over: Future[None]) -> None:
            if future in self._waiters.get(take.source, ()):
                self._release_waiter(take.source, future, [])

        wait.over.add_done_callback(give_up)
        return future

    def _release_waiter(self, name: bytes, future: Future[Result], lines: Lines) -> None:
        del self._waiters[name][future]
        if not self._waiters[name]:
            del self._waiters[name]
        self.answer_waiter(future, lines)

    def serve_waiters(self, name: bytes) -> None:
        """Give a queue's lines to the clients that wait for them, in order of arrival.

        When a waiter moves lines to another queue, that queue's waiters are served too.
        """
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
                self._release_waiter(name, future, lines)
        self.schedule_expiry()

    def schedule_expiry(self, not_before: float = 0) -> None:
        """Set the timer for the earliest lease deadline, at least `not_before` seconds from now."""
        deadline = self.queues.next_deadline()
        if deadline is None or (
            self._expiry_timer and self._expiry_due <= deadline and not not_before
        ):
            return
        if self._expiry_timer:
            self._expiry_timer.cancel()
        self._expiry_due = deadline
        delay = max(deadline - queues.now(), not_before)
        self._expiry_timer = asyncio.get_running_loop().call_later(delay, self._expire)

    def _expire(self) -> None:
        grown: dict[bytes, None] = {}
        for _ in range(_EXPIRIES_AT_ONCE):
            if not (expired := self.queues.expire_one()):
                break
            line, destination = expired
            exits.log(f"lease expired; moved to {os.fsdecode(destination)}: {os.fsdecode(line)}")
            grown[destination] = None
        self._expiry_timer = None
        for name in grown:
            self.serve_waiters(name)
        self.schedule_expiry()

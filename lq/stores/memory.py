"""The in-memory store: the queues, their waiters, and the timer that ends leases and delays.

Every operation goes through `run`, which never yields to the event loop, and so is atomic. It does
the operation, gives lines to the clients that wait for them, sets the timer, and calls `finish`.
An exception on the way may leave the queues half changed, so it ends the server.
"""

import asyncio
import os
from asyncio import Future
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec

from runutils.lq.stores.base import (
    STALL,
    Lines,
    Outcome,
    Result,
    Statistics,
    Store,
    Take,
    Timeline,
    Wait,
    abort,
    size_lines,
)
from runutils.lq.stores.operations import REFERENCE_MEMORY, Queues, now

# A take of more lines than this must find room for its reply.
_LARGE_TAKE = 1000

Operation = Callable[..., Outcome]
Arguments = tuple[Any, ...]
P = ParamSpec("P")


def no_operation() -> int:
    """Stands in for an operation, where `run` is only to serve the waiters and set the timer."""
    return 0


def _atomic(
    operation: Callable[Concatenate[Queues, P], Result],
) -> Callable[Concatenate["MemoryStore", P], Outcome]:
    """Turn an operation on the queues into a method of the store, which goes through `run`."""
    return lambda store, /, *given, **named: store.run(
        partial(operation, store.queues, *given, **named)
    )


class MemoryStore(Store):
    sizes = _atomic(lambda queues: size_lines(queues.sizes()))
    clear = _atomic(Queues.clear)
    lines = _atomic(Queues.lines)
    add = _atomic(Queues.add)
    replace = _atomic(Queues.replace)
    remove = _atomic(Queues.remove)
    touch = _atomic(Queues.touch)

    def __init__(self) -> None:
        self.identity = os.urandom(12).hex()
        self.timeline = Timeline()
        self.queues = Queues()
        # For each queue, the takes that wait for a line, in order of arrival.
        self._waiters: dict[bytes, OrderedDict[Future[Result], tuple[Take, Wait]]] = {}
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._expiry_due = 0.0
        # DurableStore puts expiries off after a failed commit.
        self._no_expiry_before = 0.0
        self._expiries = 0
        self._has_just_stalled = False

    async def close(self) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()

    def memory_used(self) -> int:
        return self.queues.memory_used()

    def memory_freed(self) -> int:
        return self.queues.memory_freed

    async def statistics(self) -> Statistics:
        waiters = sum(map(len, self._waiters.values()))
        return Statistics(self.queues.sizes(), self.queues.count_leases(), self._expiries, waiters)

    def take(self, take: Take, wait: Wait | None = None) -> Outcome:
        if take.most and (queue := self.queues.by_name.get(take.source)):
            count = min(take.most, len(queue.positions))
            if count > _LARGE_TAKE:
                self.reserve(count * REFERENCE_MEMORY).close()
        if wait is None:
            return self.run(self.queues.take, take)
        return self.run(self._take_or_wait, take, wait)

    def run(self, operation: Operation, *arguments: Any) -> Outcome:
        """Do an operation, and serve the waiters that it helps."""
        try:
            outcome = operation(*arguments)
            if self.queues.to_serve:
                self._serve_waiters()
            if self.queues.deadlines:
                self._schedule_expiry()
            return self.finish(outcome, operation, arguments)
        except Exception as error:
            abort(error)

    def finish(self, outcome: Outcome, operation: Operation, arguments: Arguments) -> Outcome:
        """Make an operation final. DurableStore holds its outcome back until a commit."""
        self.queues.keep()
        return outcome

    def answer_waiter(self, future: Future[Result], lines: Lines, take: Take, wait: Wait) -> None:
        """Give a waiter the lines of its take. DurableStore holds them back until a commit."""
        future.set_result(lines)

    def _take_or_wait(self, take: Take, wait: Wait) -> Outcome:
        if lines := self.queues.take(take):
            return lines
        future: Future[Result] = Future()
        self._waiters.setdefault(take.source, OrderedDict())[future] = take, wait
        wait.over.add_done_callback(lambda _over: self._give_up(take.source, future))
        return future

    def _give_up(self, name: bytes, future: Future[Result]) -> None:
        if future in self._waiters.get(name, ()):
            self._forget(name, future)
            future.set_result([])

    def _forget(self, name: bytes, future: Future[Result]) -> None:
        del self._waiters[name][future]
        if not self._waiters[name]:
            del self._waiters[name]

    def _serve_waiters(self) -> None:
        """Give lines to the clients that wait for them, in order of arrival.

        A waiter's take may help other waiters, and they are served too.
        """
        queues = self.queues
        while queues.to_serve:
            name, _ = queues.to_serve.popitem()
            served = []
            for future, (take, wait) in self._waiters.get(name, {}).items():
                if name not in queues.by_name:
                    break
                if wait.is_over():
                    lines: Lines = []
                elif not (lines := queues.take(take)):
                    continue
                self.answer_waiter(future, lines, take, wait)
                served.append(future)
            for future in served:
                self._forget(name, future)

    def _schedule_expiry(self) -> None:
        """See that the timer goes off by the earliest deadline."""
        due = max(self.queues.deadlines[0][0], self._no_expiry_before, now())
        if self._expiry_timer:
            if self._expiry_due <= due:
                return
            self._expiry_timer.cancel()
        self._expiry_timer = asyncio.get_running_loop().call_later(due - now(), self._expire)
        self._expiry_due = due

    def run_unawaited(self, operation: Operation) -> None:
        """Do an operation that no client asked for. A failed commit is logged where it happens."""
        if isinstance(outcome := self.run(operation), Future):
            outcome.add_done_callback(Future.exception)

    def _expire(self) -> None:
        self._expiry_timer = None
        is_late = now() > self._expiry_due + STALL
        self._has_just_stalled = is_late and not self._has_just_stalled
        if self._has_just_stalled:
            self.run_unawaited(self.queues.grant_grace)
        outcome = self.run(self.queues.expire if now() >= self._no_expiry_before else no_operation)
        if isinstance(outcome, Future):
            outcome.add_done_callback(self._count_expiries)
        elif isinstance(outcome, int):
            self._expiries += outcome

    def _count_expiries(self, outcome: Future[Result]) -> None:
        # A failed commit is reported where it fails, and its expiries are undone.
        if not outcome.exception() and isinstance(count := outcome.result(), int):
            self._expiries += count

"""Leases lines for a worker, renews the leases, and reports each line's result to the server.

Requests are retried in threads, so an unreachable server never holds up commands or signals. One
thread fetches lines while a slot is free, and one renews the leases. Others settle lines, each with
a request that also leases the next. A line counts against --jobs from its lease until the server
has confirmed its outcome.

A lease that runs out is reclaimed by its next renewal or by its settling, unless the line has been
leased again. If we did that ourselves, the reply names the holder that lapsed, and the run that we
have goes on under the new holder.

We choose each holder, so that if a reply is lost we can give back whatever its request leased.
Those lines would else expire, and count against --tries though they never ran.
"""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat
from queue import SimpleQueue
from typing import Literal, NamedTuple

from runutils.common.cli import exits, messages
from runutils.common.process import loop
from runutils.lq.client.connection import ANSWER_TIMEOUT, Reply, Unreachable, counts_of, unfinished
from runutils.lq.client.settings import Settings

# A server that has never answered is more likely a typo than a restart.
FIRST_CONTACT_TIMEOUT = 5.0
GIVE_BACK_TIMEOUT = 5.0
LONGEST_RETRY_PAUSE = 1.0
# How long one request waits for a line. It is less than the minute after which proxies give up.
IDLE_WAIT = 50.0
# The server does not announce that the last line is settled, so --drain polls. Each wait is twice
# the one before, within these bounds, so that a brief last command is not followed by a long one.
SHORTEST_DRAIN_WAIT, DRAIN_WAIT = 0.01, 0.25
MOST_SETTLING_AT_ONCE = 16
MOST_LEASED_AT_ONCE = 1000


class Lease:
    """One line that we hold."""

    def __init__(self, line: bytes, holder: str, attempt: int) -> None:
        self.line, self.holder, self.attempt = line, holder, attempt
        # Whether we still renew it, which we do until it has an outcome.
        self.is_renewed = True
        # Whether the server no longer knows its holder.
        self.is_lost = False
        # Whether a request to settle it has been sent, and whether one has brought the next line.
        self.was_sent = self.has_successor = False
        # Whether it ran out and another holder took the line, so that our command must end.
        self.is_taken = False


class Outcome(NamedTuple):
    """Where a line goes and how its run went, named as in the query of the route `settle`."""

    to: Literal["waiting", "done", "failed"]
    status: int | None = None
    seconds: float | None = None
    error: bytes | None = None
    delay: float | None = None


# For a line that has not had a fair run. It counts as no attempt.
GIVE_BACK = Outcome("waiting")


def _describe(outcome: Outcome) -> str:
    if outcome.to != "waiting":
        return outcome.to
    return "given back" if outcome.status is None else "to be retried"


class Leases:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        # Leased lines whose commands the worker has yet to start.
        self.pending: deque[Lease] = deque()
        self.found_no_queue = False
        self._settings = settings
        self._server, self._name = settings.server, settings.queue
        self._terms: dict[str, object] = {"lease": f"{settings.lease:.9f}"}
        self._terms["host"] = socket.gethostname()
        if settings.tries:
            self._terms["tries"] = settings.tries
        self._say = say
        # Every line that we have leased and whose result the server has yet to confirm.
        self._held: list[Lease] = []
        self._outcomes: SimpleQueue[tuple[Lease, Outcome]] = SimpleQueue()
        # The holders of requests that got no reply.
        self._unanswered: set[str] = set()
        self._holder_changed = threading.Condition()
        self._has_room = loop.Semaphore()
        self._wants_more = True
        # How long the next fetch may wait for a line, and the socket of one that is waiting now.
        self._wait = 0.0
        self._waiting: socket.socket | None = None
        self._has_leased = False
        # None once the server has answered, as we then keep trying for ever.
        self._give_up_at = loop.deadline_after(FIRST_CONTACT_TIMEOUT)
        self._has_reported_outage = False
        self._fetcher = loop.Task(self._fetch_while_wanted)
        self._tasks = [self._fetcher, loop.Task(self._renew_for_ever)]
        # One starts now, as the commands may use up the limit on processes.
        self._tasks.append(loop.Task(self._settle_for_ever))
        self._settlers = 1

    @property
    def has_events(self) -> bool:
        """Whether a line has arrived or a thread has ended, so that the worker should look."""
        return bool(self.pending) or any(task.done for task in self._tasks)

    def check(self) -> bool:
        """Raise the error of any request that failed, and return whether more lines may arrive."""
        for task in [task for task in self._tasks if task.done]:
            self._tasks.remove(task)
            task.check()
        if self._settings.drain:
            self._server.check_store()
        return self._fetcher in self._tasks

    def settle(self, lease: Lease, outcome: Outcome) -> None:
        """Report the outcome in the background, and take the next line in the same request.

        Any thread may call it. Only the first outcome for a lease counts.
        """
        if not lease.is_renewed:
            return
        lease.is_renewed = False
        self._outcomes.put((lease, outcome))
        if self._settlers < min(self._settings.jobs, MOST_SETTLING_AT_ONCE):
            with suppress(exits.Failure):
                self._tasks.append(loop.Task(self._settle_for_ever))
                self._settlers += 1

    def stop_fetching(self) -> None:
        self._wants_more = False
        self._has_room.post()
        if waiting := self._waiting:
            # This ends the wait. Only the sending side is shut, so lines leased to us still arrive.
            with suppress(OSError):
                socket.socket.shutdown(waiting, socket.SHUT_WR)

    def give_back_pending(self) -> None:
        while self.pending:
            self.settle(self.pending.popleft(), GIVE_BACK)

    def close(self) -> None:
        """Give back the lines that never started, and wait until every held line is settled."""
        deadline = loop.deadline_after(GIVE_BACK_TIMEOUT)

        def is_over() -> bool:
            self.give_back_pending()
            return self._fetcher.done and not self._held

        if not loop.wait(is_over, loop.remaining(deadline)) and self._held:
            self._say("the server is away; our lines return when their leases expire")

    @contextmanager
    def _new_terms(self) -> Iterator[dict[str, object]]:
        """Yield the terms for one request, after giving back what unanswered ones have leased."""
        for holder in self._unanswered.copy():
            path = [self._name + b".running", b"to", self._name]
            self._server.request("POST", path, {"holder": holder, "n": "all"})
            self._unanswered.discard(holder)
        holder = os.urandom(12).hex()
        try:
            yield self._terms | {"new_holder": holder}
        except Unreachable:
            self._unanswered.add(holder)
            raise

    def _accept(self, reply: Reply) -> list[Lease]:
        """Hold the lines that a reply grants, and return them. Those not running become pending."""
        holder, lines = reply.headers.get("lq-holder", ""), reply.lines
        # The server leaves each of these lists out if it has nothing to tell.
        attempts = reply.headers.get("lq-attempts")
        earlier = map(int, attempts.split(",")) if attempts else repeat(0)
        leases = [Lease(line, holder, past + 1) for line, past in zip(lines, earlier, strict=False)]
        new = leases
        if lapsed := reply.headers.get("lq-lapsed"):
            pairs = zip(leases, lapsed.split(","), strict=True)
            new = [lease for lease, former in pairs if not self._carry_on(lease, former)]
        self._held.extend(new)
        self.pending.extend(new)
        return leases

    def _carry_on(self, new: Lease, former_holder: str) -> bool:
        """If the lease that lapsed is one of ours, give it the new holder and return True."""
        with self._holder_changed:
            for lease in self._held[:]:
                if (lease.line, lease.holder) == (new.line, former_holder) and not lease.is_lost:
                    lease.holder = new.holder
                    self._holder_changed.notify_all()
                    return True
        return False

    def _lost(self, refused: dict[Lease, str]) -> list[Lease]:
        """Given leases and the holders that were refused, return those that we did not take again.

        The reply that tells of it may still be on its way to another thread.
        """

        def unchanged() -> list[Lease]:
            return [lease for lease, holder in refused.items() if lease.holder == holder]

        with self._holder_changed:
            patience = min(self._settings.lease / 3, LONGEST_RETRY_PAUSE)
            self._holder_changed.wait_for(lambda: not unchanged(), patience)
            for lease in (lost := unchanged()):
                lease.is_lost = True
        return lost

    def _note_waiting(self, waiting: socket.socket) -> None:
        self._waiting = waiting
        if not self._wants_more:
            self.stop_fetching()

    def _fetch_while_wanted(self) -> None:
        while self._wants_more:
            if len(self._held) < self._settings.jobs:
                self._retry(self._fetch)
            else:
                self._has_room.wait()

    def _fetch(self) -> None:
        room = min(self._settings.jobs - len(self._held), MOST_LEASED_AT_ONCE)
        if not self._wants_more or room <= 0:
            return
        try:
            with self._new_terms() as terms:
                reply = self._server.request(
                    "POST",
                    [self._name, b"work"],
                    terms | {"n": room, "wait": self._wait},
                    timeout=ANSWER_TIMEOUT + self._wait,
                    on_sent=self._note_waiting if self._wait else None,
                )
        finally:
            self._waiting = None
        leases = self._accept(reply)
        self._has_leased = self._has_leased or bool(leases)
        loop.wake()
        self._wait = self._next_wait(has_found=bool(leases))
        if self._settings.drain and not self._held:
            self._stop_if_drained()

    def _next_wait(self, has_found: bool) -> float:
        if has_found:
            return 0  # To learn at once if the queue is empty.
        if self._settings.drain:
            return min(max(2 * self._wait, SHORTEST_DRAIN_WAIT), DRAIN_WAIT)
        return IDLE_WAIT

    def _stop_if_drained(self) -> None:
        """Lines that are delayed, or that other workers run, may still come to us."""
        counts = counts_of(self._name, self._server.sizes())
        if not unfinished(counts):
            self.found_no_queue = not (self._has_leased or any(counts.values()))
            self._wants_more = False

    def _settle_for_ever(self) -> None:
        while True:
            lease, outcome = self._outcomes.get()
            try:
                if not lease.is_taken:
                    self._retry(partial(self._settle, lease, outcome))
            finally:
                self._held.remove(lease)
                if len(self._held) < self._settings.jobs:
                    self._has_room.post()
                loop.wake()

    def _settle(self, lease: Lease, outcome: Outcome) -> None:
        """Report an outcome, and ask for the next line. A refusal has one of three causes:

        - We have leased the line again under another holder, and report again with that.
        - An earlier request of ours has settled it, and only the reply was lost.
        - The line is no longer ours, and we say so.
        """
        query = {name: value for name, value in outcome._asdict().items() if value is not None}
        query["holder"] = holder = lease.holder
        if outcome.status is not None:
            query |= {"attempts": lease.attempt, "host": self._terms["host"]}
        with self._new_terms() as terms:
            if self._wants_more and not lease.has_successor:
                query |= terms
            is_repeat, lease.was_sent = lease.was_sent, True
            reply = self._server.request("POST", [self._name, b"settle"], query, [lease.line])
        # The next line takes this one's place, so a second request must not ask for another.
        lease.has_successor = lease.has_successor or bool(reply.lines)
        self._accept(reply)
        if reply.headers.get("lq-settled") != "1":
            loop.wake()
            if not self._lost({lease: holder}):
                self._settle(lease, outcome)
            elif not (is_repeat and self._has_arrived(lease, outcome)):
                self._say(f"no longer ours, so it may run again: '{os.fsdecode(lease.line)}'")
        elif messages.is_verbose():
            self._say(f"{_describe(outcome)}: '{os.fsdecode(lease.line)}'")

    def _has_arrived(self, lease: Lease, outcome: Outcome) -> bool:
        """Whether the line is where a request whose reply was lost would have put it."""
        ends = ("", ".delayed") if outcome.to == "waiting" else (f".{outcome.to}",)
        queues = (self._name + end.encode() for end in ends)
        return any(self._server.request("GET", [name], None, [lease.line]).body for name in queues)

    def _renew_for_ever(self) -> None:
        while True:
            time.sleep(min(self._settings.lease / 3, IDLE_WAIT))
            if self._held:
                self._retry(self._renew)

    def _renew(self) -> None:
        """Renew the leases, with one request for each holder, and try to regain the refused."""
        by_holder: dict[str, list[Lease]] = {}
        for lease in [lease for lease in self._held[:] if lease.is_renewed]:
            by_holder.setdefault(lease.holder, []).append(lease)
        path = [self._name + b".running", b"touch"]
        timeout = min(max(self._settings.lease / 3, 1), ANSWER_TIMEOUT)
        refused: dict[Lease, str] = {}
        for holder, leases in by_holder.items():
            query = {"lease": self._terms["lease"], "holder": holder}
            lines = [lease.line for lease in leases]
            kept = self._server.request("POST", path, query, lines, timeout=timeout).lines
            refused |= {
                each: holder for each in leases if each.is_renewed and each.line not in kept
            }
        for lease in self._lost(refused):
            if lease.is_renewed:
                self._lease_again(lease)

    def _lease_again(self, lease: Lease) -> None:
        """Lease a line again that could not be reclaimed, or see whether another holder took it."""
        running, done, failed = (self._name + end for end in (b".running", b".done", b".failed"))
        query = self._terms | ({"dead": failed} if self._settings.tries else {})
        request = partial(self._server.request, lines=[lease.line])
        if (reply := request("POST", [self._name, b"to", running], query)).body:
            lease.holder, lease.is_lost = reply.headers["lq-holder"], False
        elif any(request("GET", [queue]).body for queue in (running, done, failed)):
            # In a store that has gone back in time, that holder may be one of the past.
            lease.is_taken = lease.is_renewed and not self._server.has_gone_back
            loop.wake()

    def _retry(self, request: Callable[[], object]) -> None:
        """Repeat a request, with growing pauses, until the server answers."""
        pause = 0.05
        while True:
            try:
                request()
            except Unreachable as error:
                if loop.remaining(self._give_up_at) == 0:
                    raise
                has_ever_answered = self._give_up_at is None
                if has_ever_answered and self._wants_more and not self._has_reported_outage:
                    self._has_reported_outage = True
                    self._say(f"{error}; still trying")
                time.sleep(pause)
                # Much less than a lease, so as to renew it in time once the server is back.
                longest = max(self._settings.lease / 6, 0.05)
                pause = min(pause * 2, LONGEST_RETRY_PAUSE, longest)
            else:
                self._give_up_at, self._has_reported_outage = None, False
                return

"""The worker's view of a queue on a server."""

import socket
from contextlib import suppress
from typing import NamedTuple

from common.cli import exits
from lq.client.connection import ANSWER_TIMEOUT, NoSuchRoute, Reply, Server

# The states of a line, and what each adds to the queue's name.
STATES = {
    "waiting": b"",
    "delayed": b".delayed",
    "running": b".running",
    "done": b".done",
    "failed": b".failed",
}


class Terms(NamedTuple):
    """How long a lease lasts, and how often a line's may expire; 0 is no limit."""

    seconds: float
    tries: int


class Lease:
    """One line that we hold."""

    def __init__(self, line: bytes, holder: str, attempt: int) -> None:
        self.line = line
        # Empty if the server is from before there were holders.
        self.holder = holder
        self.attempt = attempt
        self.is_renewed = True
        # Whether it ran out and another holder took the line, so that our command must end.
        self.is_taken = False


class Verdict(NamedTuple):
    """The state that a line goes to, and how its run went. With no status, it did not run."""

    state: str = "waiting"
    status: int | None = None
    seconds: float = 0
    delay: float = 0


class Remote:
    """Any thread may call. A server without the worker's routes is asked by plain moves."""

    def __init__(self, server: Server, name: bytes, terms: Terms, needs_attempts: bool) -> None:
        self.server = server
        self.name = name
        self.terms = terms
        self._needs_attempts = needs_attempts
        self._is_old = False
        self._host = socket.gethostname()
        self._query: dict[str, object] = {"lease": f"{terms.seconds:.9f}"}
        if terms.tries:
            self._query["tries"] = terms.tries
        self._waiting: socket.socket | None = None
        self._is_done_waiting = False

    def lease(self, count: int, wait: float) -> list[Lease]:
        """Lease up to `count` lines, waiting up to `wait` seconds if there are none."""
        path, query = [self.name, b"work"], self._query
        if self._is_old:
            path, query = self._lease_by_move()
        try:
            reply = self.server.request(
                "POST",
                path,
                query | {"n": count, "wait": wait},
                timeout=ANSWER_TIMEOUT + wait,
                on_sent=self._note_waiting if wait else None,
            )
        except NoSuchRoute:
            if self._is_old:
                raise
            if self._needs_attempts:
                self.server.sizes()  # The URL may be at fault instead.
                raise exits.Failure(
                    f"--retries needs a newer lq at {self.server.address}"
                ) from None
            self._is_old = True
            return self.lease(count, wait)
        finally:
            self._waiting = None
        return _leases(reply)

    def _lease_by_move(self) -> tuple[list[bytes], dict[str, object]]:
        dead = {"dead": self._queue("failed")} if self.terms.tries else {}
        return [self.name, b"to", self._queue("running")], {**self._query, **dead}

    def _note_waiting(self, waiting: socket.socket) -> None:
        self._waiting = waiting
        if self._is_done_waiting:
            self.stop_waiting()

    def stop_waiting(self) -> None:
        """Make a waiting `lease` call, and any later one, return at once.

        Only the sending side of the socket is shut, so lines already leased to us still arrive.
        """
        self._is_done_waiting = True
        if waiting := self._waiting:
            with suppress(OSError):
                socket.socket.shutdown(waiting, socket.SHUT_WR)

    def settle(self, lease: Lease, verdict: Verdict, take_next: bool) -> tuple[bool, list[Lease]]:
        """Returns whether the line was still ours, and the next one if it is wanted and there."""
        query = _as_holder(lease.holder)
        if self._is_old or not lease.holder:
            path = [self._queue("running"), b"to", self._queue(verdict.state)]
            return bool(self.server.request("POST", path, query, [lease.line]).body), []
        query["to"] = verdict.state
        if verdict.status is not None:
            query |= {"status": verdict.status, "attempts": lease.attempt, "host": self._host}
            query["seconds"] = f"{verdict.seconds:.3f}"
        if verdict.delay:
            query["delay"] = f"{verdict.delay:.3f}"
        if take_next:
            query |= self._query
        reply = self.server.request("POST", [self.name, b"settle"], query, [lease.line])
        return reply.headers.get("LQ-Settled") == "1", _leases(reply)

    def renew(self, lines: list[bytes], holder: str) -> list[bytes]:
        """Returns those that are still the holder's."""
        query = {"lease": self._query["lease"], **_as_holder(holder)}
        timeout = min(max(self.terms.seconds / 3, 1), ANSWER_TIMEOUT)
        path = [self._queue("running"), b"touch"]
        return self.server.request("POST", path, query, lines, timeout=timeout).lines

    def regain(self, lease: Lease) -> bool:
        """Lease a line again whose lease ran out, if it is still waiting."""
        regained = _leases(self.server.request("POST", *self._lease_by_move(), [lease.line]))
        if regained:
            lease.holder = regained[0].holder
        return bool(regained)

    def has(self, state: str, line: bytes) -> bool:
        return bool(self.server.request("GET", [self._queue(state)], lines=[line]).body)

    def counts(self) -> dict[str, int]:
        """How many lines are in each state."""
        return counts_of(self.name, self.server.sizes())

    def _queue(self, state: str) -> bytes:
        return self.name + STATES[state]


def counts_of(name: bytes, sizes: dict[bytes, int]) -> dict[str, int]:
    return {state: sizes.get(name + suffix, 0) for state, suffix in STATES.items()}


def _as_holder(holder: str) -> dict[str, object]:
    return {"holder": holder} if holder else {}


def _leases(reply: Reply) -> list[Lease]:
    holder, lines = reply.headers.get("LQ-Holder", ""), reply.lines
    attempts = reply.headers.get("LQ-Attempts", "").replace(",", " ").split() or ["0"] * len(lines)
    return [Lease(line, holder, int(made) + 1) for line, made in zip(lines, attempts, strict=False)]

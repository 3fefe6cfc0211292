"""What sqlock needs from a lock server, and the part of it that the SQL servers share.

The keeper calls a back end in this order: `acquire`, `claim`, then `is_held` for as long as the
command runs, and `release`. With --interval it also calls `start_run` before the command, and
`record_run` after a success, or with --count-failed before the command. Both are called under the
lock, so no two hosts can find the interval over at once.
"""

import os
from typing import NamedTuple, Protocol

from runutils.common.state import keys
from runutils.common.system import processes
from runutils.sqlock.client import Client

TABLE = "sqlock_runs"

# The time between heartbeats: while `wait_for_hangup` watches the session, and otherwise.
SLOW_HEARTBEAT, FAST_HEARTBEAT = 1.0, 0.2


class HoldingSession(NamedTuple):
    """The session that has a lock, as far as the server knows. Times are in epoch seconds."""

    host: str | None = None
    # The holder, as a refusal names it.
    name: str | None = None
    # When it took the lock, and the time of our question, both by the server's clock.
    since: float | None = None
    now: float = 0

    @property
    def age(self) -> float | None:
        return None if self.since is None else max(self.now - self.since, 0)


class Backend(Protocol):
    """One session, which the server ends after the lease's worth of silence.

    Making it, and any call, may raise Failure or block for ever, so the caller sets deadlines.
    """

    def acquire(self, wait: bool) -> bool:
        """Take the lock; with `wait`, try for about a second."""

    def claim(self, pid: int) -> None:
        """Once we have the lock: let others find out that it is held for this local process."""

    def is_claimed_by(self, pid: int) -> bool:
        """Whether the lock is held for this local process."""

    def holder(self) -> HoldingSession | None:
        """Who has the lock, found without taking it; None if it is free."""

    def is_held(self) -> bool:
        """Whether this session still has the lock. It is also the heartbeat."""

    def wait_for_hangup(self) -> None:
        """Return when the session closes, or at once if that cannot be watched."""

    def last_run(self) -> float | None:
        """The start of the last run that was counted, in epoch seconds."""

    def start_run(self) -> float | None:
        """Note the server's time, and return the seconds since `last_run`."""

    def backdate_run(self, seconds: float) -> None:
        """Make the noted time that much earlier."""

    def record_run(self, is_early: bool) -> None:
        """Make the noted time the last run's.

        `is_early` means before the command. The run must then count even if this host dies.
        """

    def release(self) -> None:
        """Free the lock, and end the session."""


class Database(Backend):
    """A back end that speaks SQL. `key` is 64 hex digits, so it is safe in a statement."""

    # SQL for the server's time in epoch microseconds, and for the number of tables named TABLE.
    NOW: str
    TABLE_COUNT: str
    key: str
    client: Client
    # The time that `start_run` noted, in epoch microseconds.
    started: int

    def claim_key(self, pid: int) -> str:
        """The key of a second lock, which names our key and one process of one host.

        The server is asked for it, so it does not matter how a URL spells that server.
        """
        process = processes.find(pid)
        fields = [self.key, os.uname().nodename, str(process.identity if process else pid)]
        return keys.of_fields(fields + processes.scope_of_pids())

    def has_table(self) -> bool:
        return self.client.select(self.TABLE_COUNT) != "0"

    def last_run(self) -> float | None:
        row = f"(SELECT started_us FROM {TABLE} WHERE name = '{self.key}')"
        if not self.has_table():
            return None
        microseconds = self.client.select(row)
        return int(microseconds) / 1e6 if microseconds else None

    def start_run(self) -> float | None:
        self.started = int(self.client.select(self.NOW))
        last = self.last_run()
        return None if last is None else self.started / 1e6 - last

    def backdate_run(self, seconds: float) -> None:
        self.started -= int(seconds * 1e6)

    def wait_for_hangup(self) -> None:
        self.client.wait_for_hangup()

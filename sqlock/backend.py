"""What sqlock needs from a lock server, and the part of it that the SQL servers share."""

import os
from typing import NamedTuple, Protocol

from runutils.common.state import keys
from runutils.common.system import processes
from runutils.sqlock.client import Client

TABLE = "sqlock_runs"

# The time between heartbeats: while `wait_for_hangup` watches the session, and otherwise.
SLOW_HEARTBEAT, FAST_HEARTBEAT = 1.0, 0.2


class Holder(NamedTuple):
    """Who holds a lock, as far as the server knows. Times are in epoch seconds."""

    host: str = ""
    # The holder, as a refusal names it.
    name: str = ""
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

    def holder(self) -> Holder | None:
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
        """Make the noted time the last run's. Early, it must count even if this host then dies."""

    def release(self) -> None:
        """Free the lock, and end the session."""


class Database(Backend):
    """A back end that speaks SQL. `key` is 64 hex digits, so it is safe in a statement."""

    # SQL for the server's time in epoch microseconds, and for the number of tables named TABLE.
    NOW: str
    TABLE_COUNT: str
    key: str
    client: Client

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
        return int(last) / 1e6 if self.has_table() and (last := self.client.select(row)) else None

    def start_run(self) -> float | None:
        self.started = int(self.client.select(self.NOW))
        last = self.last_run()
        return None if last is None else self.started / 1e6 - last

    def backdate_run(self, seconds: float) -> None:
        self.started -= int(seconds * 1e6)

    def wait_for_hangup(self) -> None:
        self.client.wait_for_hangup()

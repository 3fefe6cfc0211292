"""What the policy asks of a lock server."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress

from common.process import processes
from common.state import keys

TABLE = "sqlock_runs"


class Holding:
    """A held lock. `since` is in epoch seconds; it and `age` are None if the server cannot tell."""

    def __init__(self, host: str, since: float | None = None, now: float = 0) -> None:
        self.host = host
        self.since = since
        self.age = None if since is None else max(now - since, 0)


class Backend(ABC):
    """One session. Calls may block for ever, as the caller keeps the deadlines, or raise Failure.

    `key` is 64 hex digits, so it is safe in SQL and in a file name.
    """

    def __init__(self, key: str, lease: float) -> None:
        self.key = key
        self.lease = lease

    @abstractmethod
    def connect(self, with_history: bool) -> None:
        """Open a session that the server ends after `lease` of silence."""

    @abstractmethod
    def acquire(self, wait: bool) -> bool:
        """Take the lock; with `wait`, try for about a second."""

    @abstractmethod
    def claim(self, pid: int) -> None:
        """Once we have the lock: let others find out that it is held for this local process."""

    @abstractmethod
    def is_claimed_by(self, pid: int) -> bool:
        """Whether the lock is held for this local process."""

    def _claim_key(self, pid: int) -> str:
        """The key of a second lock, which names our key and one process of one host.

        The server is asked for it, so it does not matter how a URL spells that server.
        """
        process = processes.find(pid)
        fields = [self.key, os.uname().nodename, str(process.identity if process else pid)]
        with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
            fields += [boot.read(), os.readlink("/proc/self/ns/pid")]
        return keys.of_fields(fields)

    @abstractmethod
    def holder(self) -> str:
        """Who has the lock, as far as the server tells; may be empty."""

    def connect_to_look(self) -> None:
        """Open a session for `holding` and `last_run`, and create nothing."""
        self.connect(with_history=False)

    @abstractmethod
    def holding(self) -> Holding | None:
        """Where and since when the lock is held, found without taking it; None if it is free."""

    def holder_age(self) -> float | None:
        """Once `acquire` has failed: how long the lock has been held, by the server's clock."""
        holding = self.holding()
        return holding.age if holding else None

    @abstractmethod
    def last_run(self) -> float | None:
        """The start of the last run that was counted, in epoch seconds."""

    @abstractmethod
    def is_held(self) -> bool:
        """Whether this session still has the lock. It is also the heartbeat."""

    @abstractmethod
    def start_run(self) -> float | None:
        """Note the server's time, and return the seconds since the last successful start."""

    @abstractmethod
    def record_success(self) -> None:
        """Make the noted time the last successful start."""

    def record_start(self) -> None:
        """The same before the run, so that it counts even if this session is never heard again."""
        self.record_success()

    @abstractmethod
    def release(self) -> None:
        """Free the lock before returning."""

    @abstractmethod
    def close(self) -> None:
        """End the session without blocking, whatever state it is in."""

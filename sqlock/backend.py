"""What the policy asks of a lock server."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress

from common.process import processes
from common.state import keys

TABLE = "sqlock_runs"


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

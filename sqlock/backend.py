"""What the policy asks of a lock server."""

from abc import ABC, abstractmethod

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

    @abstractmethod
    def release(self) -> None:
        """Free the lock before returning."""

    @abstractmethod
    def close(self) -> None:
        """End the session without blocking, whatever state it is in."""

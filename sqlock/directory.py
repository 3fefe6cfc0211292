"""A lock file in a directory that the hosts share."""

import fcntl
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import filelock

from common.state import directories
from sqlock.backend import Backend

_PAUSE_AFTER_ERROR = 0.05


class Directory(Backend):
    """Times are mtimes, which a file server sets by its own clock."""

    def __init__(self, key: str, lease: float, directory: str) -> None:
        super().__init__(key, lease)
        self._path = Path(directory, key)
        self._holder = self._path.with_suffix(".holder")
        self._started = self._path.with_suffix(".started")
        self._succeeded = self._path.with_suffix(".succeeded")
        # A soft lock would stay for ever behind a host that died.
        self._lock = filelock.FileLock(
            self._path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True
        )
        self._locked_file: os.stat_result | None = None
        self._watcher: threading.Thread | None = None

    def connect(self, with_history: bool) -> None:
        directories.make_directory(str(self._path.parent), 0o777)

    def acquire(self, wait: bool) -> bool:
        if wait:
            self._wait_for_release()
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            return False
        self._locked_file = self._path.stat()
        with suppress(OSError):  # It only improves a message.
            _create_anew(self._holder, f"{socket.gethostname()} (pid {os.getppid()})")
        return True

    def _wait_for_release(self) -> None:
        """For a second at most. filelock would poll, and a crowd of waiters starve the holder."""
        if not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        self._watcher.join(1)

    def _watch(self) -> None:
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            time.sleep(_PAUSE_AFTER_ERROR)  # If it lasts, filelock will say what is wrong.

    def holder(self) -> str:
        try:
            return self._holder.read_text(errors="replace")
        except OSError:
            return ""

    def is_held(self) -> bool:
        try:
            return bool(
                self._locked_file and os.path.samestat(self._locked_file, self._path.stat())
            )
        except FileNotFoundError:
            return False

    def start_run(self) -> float | None:
        _create_anew(self._started, "")
        try:
            # Opening makes NFS fetch the time afresh.
            with self._succeeded.open() as last:
                return self._started.stat().st_mtime - os.fstat(last.fileno()).st_mtime
        except FileNotFoundError:
            return None

    def record_success(self) -> None:
        self._started.replace(self._succeeded)

    def release(self) -> None:
        with suppress(OSError):
            self._holder.unlink()
        self._lock.release()

    def close(self) -> None:
        """The lock goes with our process, and a call to a hung file server would block."""


def _create_anew(path: Path, text: str) -> None:
    """Never through a link that someone else left in the shared directory."""
    path.unlink(missing_ok=True)
    with path.open("x") as file:
        file.write(text)

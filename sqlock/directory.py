"""A lock file in a directory that the hosts share."""

import fcntl
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import filelock

from common.process import processes
from common.state import directories, holders
from sqlock import shared_files
from sqlock.backend import Backend, Holding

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
        self._plain_lock: int | None = None
        self._locked_file: os.stat_result | None = None
        self._watcher: threading.Thread | None = None

    def connect(self, with_history: bool) -> None:
        directories.make_directory(str(self._path.parent), 0o777)
        self._directory = self._path.parent.stat()

    def acquire(self, wait: bool) -> bool:
        if wait:
            self._wait_for_release()
        # If the file was removed, its holder is still ending its command.
        if self._watcher and self._watcher.is_alive():
            return False
        with suppress(FileNotFoundError):
            return self._take()
        self._unlock()
        shared_files.restore_directory(self._path.parent, self._directory)
        return self._take()

    def _take(self) -> bool:
        shared_files.create_or_share(self._path)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            return False
        except PermissionError:
            # Another user's file: filelock refuses one in a sticky directory, and one that we may
            # only read. Sharing is the point here, and only NFS needs a lock file to be writable.
            self._plain_lock = self._open()
            try:
                fcntl.flock(self._plain_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._unlock()
                return False
        self._locked_file = self._path.stat()
        with suppress(OSError):  # It only informs.
            self._holder = shared_files.create_anew(self._holder, _describe(os.getppid()))
        return True

    def _open(self) -> int:
        try:
            return os.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        except PermissionError:
            return os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)

    def _unlock(self) -> None:
        self._lock.release()
        if self._plain_lock is not None:
            os.close(self._plain_lock)
            self._plain_lock = None

    def _wait_for_release(self) -> None:
        """For a second at most. filelock would poll, and a crowd of waiters starve the holder."""
        if not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        self._watcher.join(1)

    def _watch(self) -> None:
        try:
            with open(self._open(), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            time.sleep(_PAUSE_AFTER_ERROR)  # If it lasts, filelock will say what is wrong.

    def claim(self, pid: int) -> None:
        """The record of the holder names it already."""

    def is_claimed_by(self, pid: int) -> bool:
        if self._read_holder() != _describe(pid):
            return False
        # Containers may share a host name and a pid, so find the keeper too.
        children = (each.pid for each in processes.living() if each.parent == pid)
        with suppress(FileNotFoundError):
            return any(holders.holds(child, self._path.stat()) for child in children)
        return False

    def holder(self) -> str:
        text = self._read_holder()
        pid = text.rpartition(" ")[2].removesuffix(")")
        if pid.isdecimal() and text == _describe(int(pid)):
            # On this host we can tell if sqlock was KILLed, and name its keeper instead.
            return _describe(holders.live_holder(int(pid), str(self._path)))
        return text

    def connect_to_look(self) -> None:
        with suppress(FileNotFoundError):
            os.scandir(self._path.parent).close()

    def holding(self) -> Holding | None:
        from sqlock import file_status

        return file_status.holding(self._path, self._newest_record())

    def holder_age(self) -> float | None:
        from sqlock import file_status

        return file_status.age(self._path, self._newest_record())

    def last_run(self) -> float | None:
        starts = (last.st_mtime for last in shared_files.versions(self._succeeded))
        return min(starts, key=lambda start: abs(time.time() - start), default=None)

    def _read_holder(self) -> str:
        record = self._newest_record()
        return record[1] if record else ""

    def _newest_record(self) -> tuple[float, str] | None:
        records = []
        for path in shared_files.names(self._path.with_suffix(".holder")):
            with suppress(OSError):
                records.append((path.stat().st_mtime, path.read_text(errors="replace")))
        return max(records, default=None)

    def is_held(self) -> bool:
        try:
            return bool(
                self._locked_file and os.path.samestat(self._locked_file, self._path.stat())
            )
        except FileNotFoundError:
            return False

    def start_run(self) -> float | None:
        self._started = shared_files.create_anew(self._started)
        now = self._started.stat().st_mtime
        ages = (now - last.st_mtime for last in shared_files.versions(self._succeeded))
        return min(ages, key=abs, default=None)

    def record_success(self) -> None:
        shared_files.rename(self._started, self._succeeded)

    def record_start(self) -> None:
        self.record_success()
        # A local disk must have it before the host can crash. Not every file system syncs this.
        with suppress(OSError):
            directory = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def release(self) -> None:
        with suppress(OSError):
            self._holder.unlink()
        self._unlock()

    def close(self) -> None:
        """The lock goes with our process, and a call to a hung file server would block."""


def _describe(pid: int) -> str:
    return f"{socket.gethostname()} (pid {pid})"

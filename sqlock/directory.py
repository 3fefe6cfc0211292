"""A lock file in a directory that the hosts share.

The lock is a flock on KEY, and KEY.holder names the host and the process. For --interval, the
holder creates KEY.started, whose mtime is the run's start, and renames it to KEY.succeeded when the
run counts. A crash in between leaves KEY.started, which the next run replaces. In a sticky
directory nobody can replace another user's file, so those names then get the user's id.
"""

import fcntl
import os
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

from runutils.common.state import directories, holders, locks, replacement
from runutils.common.system import proc
from runutils.common.system.locks import PIDS_ARE_HOST_WIDE
from runutils.sqlock.backend import FAST_HEARTBEAT, Backend, HoldingSession


class Directory(Backend):
    """Times are mtimes, which a file server sets by its own clock. --status creates nothing."""

    def __init__(self, key: str, directory: str) -> None:
        self._path = Path(directory, key)
        self._started = self._path.with_suffix(".started")
        self._succeeded = self._path.with_suffix(".succeeded")
        self._lock = -1
        self._holder_file: holders.HolderFile | None = None
        # Waits for the flock in the kernel, across several calls of `acquire`.
        self._waiter: threading.Thread | None = None

    def acquire(self, wait: bool) -> bool:
        if self._lock < 0:
            self._directory = os.stat(directories.make_directory(str(self._path.parent), 0o777))
            self._lock = self._open(self._path)
        if self._waiter:
            self._waiter.join(1 if wait else 0)
            if self._waiter.is_alive():
                return False
        while holders.try_lock(self._lock):
            if self.is_held():
                return True
            # The file was removed, and its holder has now ended its command.
            os.close(self._lock)
            self._restore_directory()
            self._lock = self._open(self._path)
        if wait:
            self._waiter = threading.Thread(target=fcntl.flock, args=(self._lock, fcntl.LOCK_EX))
            self._waiter.start()
        return False

    def _open(self, path: Path) -> int:
        # The directory's writers need a new file at once, as one may come before our chmod.
        umask = os.umask(0o077)
        os.umask(umask & ~_mode_for_writers(self._directory))
        try:
            descriptor = directories.open_shared(str(path))
        finally:
            os.umask(umask)
        self._share(descriptor)
        return descriptor

    def _share(self, descriptor: int) -> None:
        """Open a file of ours to the directory's writers, as it may be older than their right."""
        with suppress(OSError):
            found = os.fstat(descriptor)
            if found.st_uid == os.geteuid() and found.st_nlink == 1:
                mode = stat.S_IMODE(found.st_mode) | _mode_for_writers(self._directory)
                os.fchmod(descriptor, mode)
                os.fchown(descriptor, -1, self._directory.st_gid)

    def _restore_directory(self) -> None:
        """Make a removed directory again, for the same users."""
        with suppress(FileExistsError):
            self._path.parent.mkdir(parents=True)
            made = os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            with suppress(OSError):
                owner = self._directory.st_uid if os.geteuid() == 0 else -1
                os.fchown(made, owner, self._directory.st_gid)
            os.fchmod(made, stat.S_IMODE(self._directory.st_mode))
            os.close(made)

    def claim(self, pid: int) -> None:
        self._holder_file = holders.HolderFile(
            str(self._path), f"{os.uname().nodename} (pid {pid})"
        )
        self._share(self._holder_file.descriptor)

    def is_claimed_by(self, pid: int) -> bool:
        holder = holders.find(str(self._path))
        return bool(holder and _claimant(holder) == pid)

    def holder(self) -> HoldingSession | None:
        if not (holder := holders.find(str(self._path))):
            return None
        here, name = os.uname().nodename, holder.text
        host = name.rpartition(" (pid ")[0]
        if not host and holder.pid:  # It is no sqlock, but a process that we can see.
            host = here
        if host == here:
            pid = _claimant(holder) or holder.pid
            name = f"{host} (pid {pid})" if pid else host
        now = time.time()
        if self._lock >= 0:  # Unlike --status, --stuck may write, and so learns the server's time.
            with suppress(OSError):
                os.utime(self._lock)
                now = os.fstat(self._lock).st_mtime
        return HoldingSession(host or None, name or None, holder.since, now)

    def is_held(self) -> bool:
        return locks.is_at(self._lock, str(self._path))

    def wait_for_hangup(self) -> None:
        while self.is_held():  # Nothing tells us that another host has removed the file.
            time.sleep(FAST_HEARTBEAT)

    def last_run(self) -> float | None:
        return self._start_nearest(time.time())

    def _start_nearest(self, now: float) -> float | None:
        """The counted start that is nearest to now, among the files of all users."""
        others = self._path.parent.glob(f"{self._path.name}.*.succeeded")
        starts = []
        for path in {self._succeeded, _per_user(self._succeeded), *others}:
            with suppress(FileNotFoundError):
                with suppress(PermissionError):  # Opening makes NFS fetch the time afresh.
                    holders.open_to_read(str(path)).close()
                starts.append(path.stat().st_mtime)
        return min(starts, key=lambda start: abs(now - start), default=None)

    def start_run(self) -> float | None:
        try:
            self._started.unlink(missing_ok=True)
        except PermissionError:
            self._started = _per_user(self._started)
            self._started.unlink(missing_ok=True)
        os.close(self._open(self._started))
        now = self._started.stat().st_mtime
        last = self._start_nearest(now)
        return None if last is None else now - last

    def backdate_run(self, seconds: float) -> None:
        when = self._started.stat().st_mtime_ns - int(seconds * 1e9)
        with suppress(PermissionError):  # A file server may give our files another owner.
            os.utime(self._started, ns=(when, when))

    def record_run(self, is_early: bool) -> None:
        try:
            self._started.replace(self._succeeded)
        except PermissionError:
            self._started.replace(_per_user(self._succeeded))
        if is_early:  # A local disk must have it before the host can crash.
            with suppress(OSError):
                replacement.sync_directory(str(self._path.parent))

    def release(self) -> None:
        if self._holder_file:
            self._holder_file.remove()
        locks.release(self._lock)


def _claimant(holder: holders.Holder) -> int | None:
    """The pid of the sqlock on this host for which the lock is held, if there is one.

    The holder file gives a pid, but that may be another namespace's, or dead. Linux names the
    keeper that has the file locked, so we believe the pid only if it is that keeper's parent.
    Other systems name nobody, but have no namespaces either, so there we believe the file.
    """
    if PIDS_ARE_HOST_WIDE:
        pid = holder.text.removeprefix(f"{os.uname().nodename} (pid ").removesuffix(")")
        return int(pid) if pid.isdecimal() else None
    if holder.pid is None:
        return None
    parent = proc.parent_of(holder.pid)
    return parent if holder.text.endswith(f" {parent})") else None


def _per_user(path: Path) -> Path:
    return path.with_suffix(f".{os.geteuid()}{path.suffix}")


def _mode_for_writers(directory: os.stat_result) -> int:
    if directory.st_mode & stat.S_IWOTH:
        return 0o666
    return 0o660 if directory.st_mode & stat.S_IWGRP else 0o600

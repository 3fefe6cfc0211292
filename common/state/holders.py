"""Who holds the flock on a file.

A holder of ours writes a record, FILE.holder, and keeps a POSIX record lock on that. The kernel
drops such a lock when its owner dies, shows it to every container and NFS client, and gives the
owner's pid as the reader's namespace numbers it. So a record counts only while it is locked.
"""

import fcntl
import io
import os
import time

from runutils.common.cli import exits
from runutils.common.state import directories, locks
from runutils.common.system import proc

SUFFIX = ".holder"
# The bytes of a record that are locked by the holder, and by the guard that may outlive it.
_HOLDER, GUARD = 0, 1
_LONGEST_RECORD = 512
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"
_PROBE_RETRIES, _PROBE_PAUSE = 100, 0.002


class Holder:
    """`pid` is 0 if we cannot see the process. One that left no record has no `text` or `since`."""

    def __init__(self, pid: int, text: str = "", since: float | None = None) -> None:
        self.pid = pid
        self.text = text
        self.since = since


class Record:
    """The record for a lock that we have just taken. It only informs, so no fault is raised."""

    def __init__(self, lock: str, text: str) -> None:
        self._path = lock + SUFFIX
        self.descriptor = -1
        # In a sticky directory another user's stays, and is written over.
        directories.discard(self._path)
        try:
            self.descriptor = directories.open_shared(self._path)
            if os.fstat(self.descriptor).st_nlink == 1:
                directories.set_in_use(self.descriptor, True)
                os.ftruncate(self.descriptor, os.write(self.descriptor, os.fsencode(text)))
                self.lock(_HOLDER)
        except (OSError, exits.Failure):
            return

    def lock(self, byte: int) -> None:
        locks.lock_byte(self.descriptor, byte, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def remove(self) -> None:
        directories.discard(self._path)
        if self.descriptor >= 0:
            os.close(self.descriptor)


def find(lock: str, flocks: dict[tuple[int, int], int] | None = None) -> Holder | None:
    """The holder of a lock file, or None if it is free. Several calls can share `listed_flocks`."""
    try:
        with open_to_read(lock + SUFFIX) as record:
            for byte in _HOLDER, GUARD:
                if (pid := locks.owner_of_byte(record.fileno(), byte)) is not None:
                    text = os.fsdecode(record.read(_LONGEST_RECORD))
                    return Holder(pid, text, os.fstat(record.fileno()).st_mtime)
    except OSError:
        pass
    try:
        return _unrecorded(lock, listed_flocks() if flocks is None else flocks)
    except FileNotFoundError:
        return None


def open_to_read(path: str) -> io.FileIO:
    return io.FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))


def _unrecorded(lock: str, flocks: dict[tuple[int, int], int]) -> Holder | None:
    """A holder such as flock(1)."""
    file = os.lstat(lock)
    if (pid := flocks.get((file.st_dev, file.st_ino))) is not None:
        # The process that took it may have died since, and its pid be a stranger's.
        return Holder(pid if holds(pid, file) else 0)
    # The list leaves out processes that a container cannot see, and misnames btrfs's devices.
    is_unsure = _is_in_container() or any(inode == file.st_ino for _, inode in flocks)
    with open_to_read(lock) as opened:
        # NFS and the BSDs show a flock as a POSIX lock.
        is_shown = locks.owner_of_byte(opened.fileno(), 0) is not None
        return Holder(0) if is_shown or (is_unsure and not _probe(opened.fileno())) else None


def listed_flocks() -> dict[tuple[int, int], int]:
    """Linux's list of flocks: for each device and inode, the pid that took the lock."""

    flocks = {}
    for row in map(bytes.split, proc.read(".", "locks").splitlines()):
        if row[1] == b"FLOCK" and row[5].count(b":") == 2:
            major, minor, inode = row[5].split(b":")
            flocks[os.makedev(int(major, 16), int(minor, 16)), int(inode)] = int(row[4])
    return flocks


def _is_in_container() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") != _INITIAL_PID_NAMESPACE
    except OSError:
        return True


def _probe(descriptor: int) -> bool:
    """Whether nobody has the exclusive lock, found by taking a shared one for an instant."""
    if is_free := locks.try_lock(descriptor, fcntl.LOCK_SH):
        locks.unlock(descriptor)
    return is_free


def try_lock(descriptor: int) -> bool:
    """Take the lock if it is free, without mistaking the probe of a `find` for a holder."""
    for _ in range(_PROBE_RETRIES):
        if locks.try_lock(descriptor):
            return True
        if not _probe(descriptor):
            break
        time.sleep(_PROBE_PAUSE)
    return False


def held_by_ancestor(descriptor: int) -> bool:
    """Whether we or an ancestor hold this file's lock, so that waiting would deadlock."""
    file = os.fstat(descriptor)
    return holds(os.getpid(), file) or any(holds(pid, file) for pid in proc.visible_ancestors())


def holds(pid: int, file: os.stat_result) -> bool:
    """Whether that process has the file open and flocked. Only Linux shows that."""

    try:
        numbers = os.listdir(f"/proc/{pid}/fdinfo")
    except OSError:
        return False
    locked = (each for each in numbers if b"FLOCK" in proc.read(pid, f"fdinfo/{each}"))
    return any(leads_to(f"/proc/{pid}/fd/{number}", file) for number in locked)


def leads_to(path: str, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), file)
    except OSError:
        return False

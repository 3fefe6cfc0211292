"""Who holds the flock on a file.

A holder of ours writes a record, FILE.holder, and keeps a POSIX record lock on that. The kernel
drops such a lock when its owner dies, shows it to every container and NFS client, and gives the
owner's pid as the reader's namespace numbers it. So a record counts only while it is locked.
Only Linux gives that pid, so elsewhere we go by the one in the record.
"""

import fcntl
import io
import os
import time

from runutils.common.cli import exits
from runutils.common.state import directories, locks
from runutils.common.system import locks as kernel
from runutils.common.system import proc

SUFFIX = ".holder"
# The bytes of a record that are locked by the holder, and by the guard that may outlive it.
_HOLDER, GUARD = 0, 1
_LONGEST_RECORD = 512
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
        kernel.lock_byte(self.descriptor, byte, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def remove(self) -> None:
        directories.discard(self._path)
        if self.descriptor >= 0:
            os.close(self.descriptor)


def find(lock: str, flocks: dict[tuple[int, int], int] | None = None) -> Holder | None:
    """The holder of a lock file, or None if it is free. Several calls can share `listed_flocks`."""
    try:
        with open_to_read(lock + SUFFIX) as record:
            for byte in _HOLDER, GUARD:
                if (pid := kernel.owner_of_byte(record.fileno(), byte)) is not None:
                    text = os.fsdecode(os.pread(record.fileno(), _LONGEST_RECORD, 0))
                    if kernel.PIDS_ARE_HOST_WIDE and byte == _HOLDER and text.strip().isdecimal():
                        pid = int(text)
                    return Holder(pid, text, os.fstat(record.fileno()).st_mtime)
    except OSError:
        pass
    try:
        return _unrecorded(lock, kernel.listed_flocks() if flocks is None else flocks)
    except FileNotFoundError:
        return None


def open_to_read(path: str) -> io.FileIO:
    return io.FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))


def _unrecorded(lock: str, flocks: dict[tuple[int, int], int]) -> Holder | None:
    """A holder such as flock(1)."""
    file = os.lstat(lock)
    if (pid := flocks.get((file.st_dev, file.st_ino))) is not None:
        # The process that took it may have died since, and its pid be a stranger's.
        return Holder(pid if kernel.holds(pid, file) else 0)
    # The list leaves out processes that a container cannot see, and misnames btrfs's devices.
    is_unsure = not kernel.lists_every_flock() or any(inode == file.st_ino for _, inode in flocks)
    with open_to_read(lock) as opened:
        # NFS and the BSDs show a flock as a POSIX lock.
        is_shown = kernel.owner_of_byte(opened.fileno(), 0) is not None
        return Holder(0) if is_shown or (is_unsure and not _probe(opened.fileno())) else None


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
    """Whether Linux shows that we or an ancestor hold this file's lock: waiting would deadlock."""
    file = os.fstat(descriptor)
    return any(kernel.holds(pid, file) for pid in (os.getpid(), *proc.visible_ancestors()))

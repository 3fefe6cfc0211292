"""Who holds the flock on a file.

A flock does not say who has it, or since when. So a holder of ours writes FILE.holder just after it
has taken the flock, and then takes a POSIX lock on a byte of that file. It removes the file just
before it lets go. A crash leaves the file, but the kernel drops the POSIX lock. So readers believe
a holder file only while it is locked.

The kernel shows such a lock to every container and NFS client. Linux also gives its owner's pid, as
the reader's namespace numbers it. Elsewhere we go by the pid that is written in the file.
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
# The bytes of a holder file that are locked by the holder, and by the guard that may outlive it.
_HOLDER, GUARD = 0, 1
_LONGEST_TEXT = 512
_PROBE_RETRIES, _PROBE_PAUSE = 100, 0.002


class Holder:
    """The process that has a lock.

    `pid` is None if we cannot see the process. `text` is what it wrote in its holder file, and
    `since` is when, in epoch seconds. One that wrote no such file, as flock(1), has neither.
    """

    def __init__(self, pid: int | None, text: str = "", since: float | None = None) -> None:
        self.pid = pid
        self.text = text
        self.since = since


class HolderFile:
    """FILE.holder for a lock that we have just taken. It only informs, so no fault is raised."""

    def __init__(self, lock: str, text: str) -> None:
        self._path = lock + SUFFIX
        self.descriptor = -1
        # Another user's file in a sticky directory cannot be removed, so we write over it.
        directories.discard(self._path)
        try:
            self.descriptor = directories.open_shared(self._path)
            if os.fstat(self.descriptor).st_nlink == 1:  # Never write through a hard link.
                directories.set_in_use(self.descriptor, True)
                length = os.write(self.descriptor, os.fsencode(text))
                os.ftruncate(self.descriptor, length)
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
    """The holder of a lock file, or None if it is free.

    A caller that asks about many files can read `listed_flocks` once, and pass it as `flocks`.
    """
    if holder := _from_holder_file(lock + SUFFIX):
        return holder
    try:
        return _from_kernel(lock, kernel.listed_flocks() if flocks is None else flocks)
    except FileNotFoundError:
        return None


def open_to_read(path: str) -> io.FileIO:
    """Open a state file, without following a symlink or hanging on a FIFO."""
    return io.FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))


def _from_holder_file(path: str) -> Holder | None:
    """The holder that has this file locked, or else its guard."""
    try:
        with open_to_read(path) as file:
            for byte in _HOLDER, GUARD:
                if (pid := kernel.owner_of_byte(file.fileno(), byte)) is None:
                    continue
                text = os.fsdecode(os.pread(file.fileno(), _LONGEST_TEXT, 0))
                if kernel.PIDS_ARE_HOST_WIDE and byte == _HOLDER and text.strip().isdecimal():
                    pid = int(text)
                return Holder(pid or None, text, os.fstat(file.fileno()).st_mtime)
    except OSError:
        pass
    return None


def _from_kernel(lock: str, flocks: dict[tuple[int, int], int]) -> Holder | None:
    """A holder that wrote no holder file, such as flock(1).

    The probe is the last resort, as it could make a `flock -n` find the lock busy.
    """
    file = os.lstat(lock)
    if (pid := flocks.get((file.st_dev, file.st_ino))) is not None:
        # The process that took it may have died since, and its pid be a stranger's.
        return Holder(pid if kernel.holds(pid, file) else None)
    # The list leaves out processes that a container cannot see, and misnames btrfs's devices.
    is_unsure = not kernel.lists_every_flock() or any(inode == file.st_ino for _, inode in flocks)
    with open_to_read(lock) as opened:
        # NFS and the BSDs show a flock as a POSIX lock.
        if kernel.owner_of_byte(opened.fileno(), 0) is not None:
            return Holder(None)
        if is_unsure and not _probe(opened.fileno()):
            return Holder(None)
    return None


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

"""The cache on disk: DIR/[hash(label)/]KEY.stdout, each entry the raw bytes of one output."""

import errno
import os
import stat
import time

from common.cli import exits
from common.state import directories, locks

SUFFIX = ".stdout"
# Beside an entry NAME: `.NAME.partial` is its next version, and also the lock for writing it.
PARTIAL = ".partial"
# `.NAME.named` says that we wrote NAME although the user chose that name.
NAMED = ".named"


def beside(path: str, suffix: str) -> str:
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name}{suffix}")


class Entry:
    """An entry as it was when opened: replacing it does not disturb a reader."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        status = os.fstat(descriptor)
        self.is_file = stat.S_ISREG(status.st_mode)
        self.size = status.st_size
        self.age = time.time() - status.st_mtime
        self.inode = status.st_ino

    def is_younger_than(self, seconds: float) -> bool:
        return 0 <= self.age < seconds


def open_entry(path: str) -> Entry | None:
    try:
        entry = Entry(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP, errno.EACCES):
            return None  # Missing, or damaged in a way that the next commit mends.
        raise exits.cannot("read the cache entry", path, error) from None
    if not entry.is_file:
        raise exits.Failure(f"the cache entry is not a regular file: '{path}'")
    return entry


class Draft:
    """The next version of an entry, and the sole right to write it."""

    def __init__(self, path: str, user_named: bool) -> None:
        """Wait for whoever is writing the entry now."""
        self.entry_path = path
        self._user_named = user_named
        self._path = beside(path, PARTIAL)
        self._held = True
        while True:
            directories.make_directory(os.path.dirname(path))
            self.descriptor = directories.open_file(self._path, os.O_RDWR, 0o600)
            if not locks.try_lock(self.descriptor):
                self._wait_for_writer()
            # Its holder renames or unlinks a draft before letting go.
            if locks.is_at(self.descriptor, self._path):
                if not os.fstat(self.descriptor).st_size:
                    return
                directories.remove(self._path)  # A killed writer's; its reader may still be on it.
            os.close(self.descriptor)

    def _wait_for_writer(self) -> None:
        from common.state import holders

        if holders.held_by_ancestor(self.descriptor):
            raise exits.Failure(f"a parent process is writing this same entry: '{self.entry_path}'")
        exits.log("waiting for another run of this command")
        locks.lock(self.descriptor)

    def commit(self) -> None:
        if not locks.is_at(self.descriptor, self._path):
            return  # The cache was removed meanwhile.
        try:
            if os.fstat(self.descriptor).st_size:
                os.fsync(self.descriptor)  # Or a power cut could leave the name on half the bytes.
            os.utime(self.descriptor)
            if self._user_named:
                os.close(directories.open_file(beside(self.entry_path, NAMED), os.O_RDONLY, 0o600))
            os.rename(self._path, self.entry_path)
        except OSError as error:
            raise exits.cannot("write the cache entry", self.entry_path, error) from None

    def release(self) -> None:
        """Drop it unless it was committed, and let the next writer in. It stays readable."""
        if self._held:
            self._held = False
            if locks.is_at(self.descriptor, self._path):
                directories.remove(self._path)
            locks.unlock(self.descriptor)


def forget(path: str) -> None:
    directories.remove(path)
    directories.remove(beside(path, NAMED))

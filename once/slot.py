"""One lock file."""

import fcntl
import os
import sys

from common.cli import exits
from common.state import directories, keys, locks
from once import holder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Slot:
    def __init__(self, directory: int, path: str) -> None:
        self.path = path
        self.descriptor = -1
        # The pid of a once that still holds a deleted predecessor of this file.
        self.survivor: int | None = None
        self._directory = directory
        self._byte = int(keys.of_label(os.path.basename(path))[:15], 16)

    def open(self) -> int:
        if not os.path.lexists(self.path):
            self._create()
        # NFS locks only files open for writing; another user's file may not allow that.
        writable = os.access(self.path, os.W_OK) or not os.path.lexists(self.path)
        self.descriptor = directories.open_file(self.path, os.O_RDWR if writable else os.O_RDONLY)
        return self.descriptor

    def try_take(self) -> bool:
        while locks.try_lock(self.open()):
            if self.confirm():
                return True
            if self.survivor is not None:
                return False
        os.close(self.descriptor)
        return False

    def confirm(self) -> bool:
        """Check that the file which we have locked is still the slot's. If not, unlock it."""
        self.survivor = None
        if locks.is_at(self.descriptor, self.path):
            self.survivor = self._mark_directory()
            if self.survivor is None:
                holder.record(self.path)
                return True
        self._let_go()
        return False

    def descriptors(self) -> list[int]:
        return [self.descriptor, self._directory]

    def hold_during(self, wait: "Callable[[], None]") -> None:
        """In the guard of a KILLed once, whose mark on the directory died with it."""
        self._lock_byte(fcntl.LOCK_SH)
        wait()
        self.release()

    def release(self) -> None:
        holder.forget(self.path)
        self._let_go()

    def _create(self) -> None:
        """Create the lock file with an mtime of 0, which takes making it under another name.

        A ratelimit with our directory and label would take a new file for a recent run.
        """
        draft = f"{self.path}.{os.getpid()}.new"
        try:
            os.close(directories.open_file(draft, os.O_RDONLY))
            try:
                os.utime(draft, (0, 0))
                os.link(draft, self.path)
            finally:
                os.unlink(draft)
        except (OSError, exits.Failure):
            return  # Another was first, or else `open` will create it or say what is wrong.

    def _let_go(self) -> None:
        self._lock_byte(fcntl.LOCK_UN)
        locks.release(self.descriptor)

    def _lock_byte(self, mode: int) -> bool:
        try:
            fcntl.lockf(self._directory, mode, 1, self._byte)
        except OSError:
            return False
        return True

    def _mark_directory(self) -> int | None:
        """Deleting a lock file must not let a second holder in, so each also marks the directory.

        A directory takes only shared record locks, but the kernel can name another that has ours.
        """
        if not self._lock_byte(fcntl.LOCK_SH) or sys.platform != "linux" or sys.maxsize < 2**32:
            return None
        # struct flock is type and whence, start, length, pid.
        query = bytearray(32)
        shorts, ints, longs = (memoryview(query).cast(size) for size in ("h", "i", "q"))
        shorts[0], longs[1], longs[2] = fcntl.F_WRLCK, self._byte, 1
        query[:] = fcntl.fcntl(self._directory, fcntl.F_GETLK, bytes(query))
        return None if shorts[0] == fcntl.F_UNLCK else int(ints[6])

"""One lock file, and what is known of its holder."""

import fcntl
import os
import sys
import time

from common import exits, keys, locks, state

_LONGEST_RECORD = 32


def _pids_of(pid: int) -> list[int]:
    """A process in a container knows itself by another pid."""
    from common import processes

    line = processes.read_proc(pid, "status").partition(b"\nNSpid:")[2].partition(b"\n")[0]
    return [pid, *map(int, line.split())]


class Slot:
    def __init__(self, directory: int, path: str) -> None:
        self.path = path
        self.descriptor = -1
        # The pid of a once that still holds a deleted predecessor of this file.
        self.survivor: int | None = None
        self._directory = directory
        self._record = f"{path}.holder"
        self._byte = int(keys.of_label(os.path.basename(path))[:15], 16)

    def open(self) -> int:
        if not os.path.lexists(self.path):
            self._create()
        # NFS locks only files open for writing; another user's file may not allow that.
        writable = os.access(self.path, os.W_OK) or not os.path.lexists(self.path)
        self.descriptor = state.open_file(self.path, os.O_RDWR if writable else os.O_RDONLY)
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
        """With the flock in hand, make sure that it counts. If not, it is released."""
        self.survivor = None
        if locks.is_at(self.descriptor, self.path):
            self.survivor = self._mark_directory()
            if self.survivor is None:
                self._write_record()
                return True
        self._let_go()
        return False

    def release(self) -> None:
        try:
            os.unlink(self._record)
        except OSError:
            pass
        self._let_go()

    def holder(self) -> tuple[int, float] | None:
        """Its pid and age, unless it is a flock(1) or the like, which leaves no record."""
        try:
            descriptor = os.open(self._record, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(descriptor, "rb", buffering=0) as record:
                age = time.time() - os.fstat(descriptor).st_mtime
                pid = int(record.read(_LONGEST_RECORD) or b"")
        except (OSError, ValueError):
            return None
        # A once that was KILLed leaves its record behind.
        return None if self._taken_by_other_than(pid) else (pid, max(age, 0))

    def _taken_by_other_than(self, pid: int) -> bool:
        """Whether Linux says so. It may name nobody, as when the taker has died."""
        try:
            file = os.lstat(self.path)
            with open("/proc/locks", "rb") as table:
                rows = [line.split() for line in table]
        except OSError:
            return False
        name = b"%02x:%02x:%d" % (os.major(file.st_dev), os.minor(file.st_dev), file.st_ino)
        takers = [int(row[4]) for row in rows if row[1] == b"FLOCK" and row[5] == name]
        return any(taker > 0 and pid not in _pids_of(taker) for taker in takers)

    def _create(self) -> None:
        """The file must be old from its first instant, and so is made under another name.

        A ratelimit with our directory and label would take a new file for a recent run.
        """
        draft = f"{self.path}.{os.getpid()}.new"
        try:
            os.close(state.open_file(draft, os.O_RDONLY))
            try:
                os.utime(draft, (0, 0))
                os.link(draft, self.path)
            finally:
                os.unlink(draft)
        except (OSError, exits.Failure):
            return  # Another was first, or else `open` will create it or say what is wrong.

    def _write_record(self) -> None:
        try:
            descriptor = state.open_file(self._record, os.O_WRONLY | os.O_TRUNC)
            with open(descriptor, "wb", buffering=0) as record:
                record.write(b"%d\n" % os.getpid())
        except (OSError, exits.Failure):
            return  # It only improves messages; a full disk must not stop the job.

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

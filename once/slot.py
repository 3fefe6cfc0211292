"""A slot: the right to run, held as a lock file in each state directory."""

import fcntl
import os
import sys

from common.cli import exits
from common.process import descriptors
from common.state import directories, keys, locks
from once import holder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Directory:
    """A state directory, kept open because each holder marks it with a record lock.

    The mark keeps others out when a lock file is deleted, and waiters when the directory is.
    """

    def __init__(self, make: "Callable[[], str]") -> None:
        self.path = directories.despite_removal(make)
        self._make = make
        # The last is the directory now; the others were removed while we waited.
        self._descriptors: list[int] = []

    @property
    def descriptor(self) -> int:
        return self._descriptors[-1]

    def renew(self) -> None:
        """Open the directory, after making it again if it has been removed."""
        if self._descriptors and _is_directory_at(self.descriptor, self.path):
            return
        self._make()
        self._descriptors.append(directories.open_directory(self.path))

    def ended_with_login(self) -> bool:
        parent = os.path.dirname(self.path)
        return directories.is_login_directory(parent) and not os.path.isdir(parent)

    def mark(self, byte: int, mode: int) -> None:
        try:
            fcntl.lockf(self.descriptor, mode, 1, byte)
        except OSError:
            return

    def marked_by(self, byte: int) -> int | None:
        """A directory takes only shared record locks, but Linux can name another that has ours."""
        if sys.platform != "linux" or sys.maxsize < 2**32:
            return None
        for descriptor in self._descriptors:
            # struct flock is type and whence, start, length, pid.
            query = bytearray(32)
            shorts, ints, longs = (memoryview(query).cast(size) for size in ("h", "i", "q"))
            shorts[0], longs[1], longs[2] = fcntl.F_WRLCK, byte, 1
            try:
                query[:] = fcntl.fcntl(descriptor, fcntl.F_GETLK, bytes(query))
            except OSError:
                continue
            if shorts[0] != fcntl.F_UNLCK:
                return int(ints[6])
        return None


def _is_directory_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


class LockFile:
    def __init__(self, directory: Directory, name: str) -> None:
        self.directory = directory
        self.path = f"{directory.path}/{name}"
        self.descriptor = -1
        # The pid of a once that still holds a deleted predecessor of this file.
        self.survivor: int | None = None
        self._byte = int(keys.of_label(name)[:15], 16)

    def open(self) -> int:
        self.descriptor = directories.despite_removal(self._open)
        return self.descriptor

    def try_take(self) -> bool:
        self.survivor = None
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
            directories.despite_removal(self.directory.renew)
            self.mark()
            self.survivor = self.marked_by()
            if self.survivor is None:
                return True
        self.unlock()
        return False

    def marked_by(self) -> int | None:
        return self.directory.marked_by(self._byte)

    def mark(self) -> None:
        self.directory.mark(self._byte, fcntl.LOCK_SH)

    def unlock(self) -> None:
        self.directory.mark(self._byte, fcntl.LOCK_UN)
        locks.release(self.descriptor)

    def _open(self) -> int:
        self.directory.renew()
        if not os.path.lexists(self.path):
            self._create()
        return directories.open_shared(self.path)

    def _create(self) -> None:
        """Create the lock file with an mtime of 0, which takes making it under another name.

        A ratelimit with our directory and label would take a new file for a recent run.
        """
        draft = f"{self.path}.{os.getpid()}.new"
        try:
            os.close(directories.open_shared(draft))
            try:
                os.utime(draft, (0, 0), follow_symlinks=False)
                os.link(draft, self.path, follow_symlinks=False)
            finally:
                os.unlink(draft)
        except (OSError, exits.Failure):
            return  # Another was first, or else `open` will create it or say what is wrong.


class Slot:
    """Its files are taken in order, all or none, so nobody waits while holding one."""

    def __init__(self, places: list[Directory], name: str, job: list[str]) -> None:
        self._job = job
        self.files = [LockFile(directory, name) for directory in places]
        self.path = self.files[-1].path
        self.held: list[LockFile] = []
        # The file that kept us out last.
        self.busy = self.files[0]

    def try_take(self, first_is_held: bool = False) -> bool:
        self.held = self.files[:1] if first_is_held else []
        for file in self.files[len(self.held) :]:
            try:
                taken = file.try_take()
            except exits.Failure:
                if self.held and file.directory.ended_with_login():
                    continue
                raise
            if not taken:
                self.busy = file
                while self.held:
                    self.held.pop().unlock()
                return False
            self.held.append(file)
        for file in self.held:
            directories.set_in_use(file.descriptor, True)
            holder.record(file.path, self._job)
        return True

    def pass_on(self) -> None:
        """Let the command inherit the locks."""
        for file in self.held:
            descriptors.pass_on(file.descriptor)

    def descriptors(self) -> list[int]:
        return [each for file in self.held for each in (file.descriptor, file.directory.descriptor)]

    def hold_during(self, wait: "Callable[[], None]") -> None:
        """In the guard of a KILLed once, whose marks on the directories died with it."""
        for file in self.held:
            file.mark()
        wait()
        self.release()

    def release(self) -> None:
        for file in reversed(self.held):
            holder.forget(file.path)
            directories.set_in_use(file.descriptor, False)
            file.unlock()


def take_free(slots: list[Slot]) -> Slot | None:
    return next((slot for slot in slots if slot.try_take()), None)

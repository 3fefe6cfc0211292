"""A slot: the right to run, held as a lock file in each state directory."""

import fcntl
import os

from runutils.common import suite
from runutils.common.cli import exits, messages
from runutils.common.process import loop
from runutils.common.process.guard import GuardedChild
from runutils.common.process.launch import Command
from runutils.common.state import directories, holders, keys, locks
from runutils.common.system import descriptors
from runutils.common.system import locks as kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Beside the holder's record, which other users may read, this private file names the job.
JOB_SUFFIX = ".command"


class Directory:
    """A state directory, in which each holder also locks one byte that stands for its slot.

    That lock keeps others out if the slot's file is deleted, and waiters if the directory is.
    It is not taken where it would stall a ratelimit or an nq, which flock their directory.
    """

    def __init__(self, make: "Callable[[], str]") -> None:
        self.path = directories.despite_removal(make)
        self._make = make
        self.descriptor = -1
        # That one, and those of directories that were removed while we waited.
        self._descriptors: list[int] = []

    def renew(self) -> None:
        """Open the directory, after making it again if it has been removed."""
        if self._descriptors and kernel.leads_to(self.path, os.fstat(self.descriptor)):
            return
        self._make()
        self.descriptor = directories.open_directory(self.path)
        self._descriptors.append(self.descriptor)

    def is_gone_after_logout(self) -> bool:
        parent = os.path.dirname(self.path)
        return directories.is_login_directory(parent) and not os.path.isdir(parent)

    def owner_of_byte(self, byte: int) -> int | None:
        if not kernel.DIRECTORIES_TAKE_BOTH_KINDS:
            return None
        owners = (kernel.owner_of_byte(descriptor, byte) for descriptor in self._descriptors)
        return next((pid for pid in owners if pid is not None), None)


def find_directories(chosen: str) -> list[Directory]:
    """A login shell locks where cron does as well, which also outlasts a logout."""
    usual = Directory(lambda: directories.directory("once", chosen))
    if chosen or not directories.is_login_directory(os.path.dirname(usual.path)):
        return [usual]
    try:
        crons = Directory(lambda: directories.tmp_directory("once"))
    except exits.Failure as failure:
        messages.log(str(failure))  # cron's once cannot run at all, so there is none to exclude.
        return [usual]
    is_linked = os.path.islink(usual.path) and os.path.realpath(usual.path) == crons.path
    return [crons] if is_linked else [crons, usual]


class LockFile:
    def __init__(self, directory: Directory, name: str) -> None:
        self.directory, self.name = directory, name
        self.path = f"{directory.path}/{name}"
        self.descriptor = -1
        # The pid of a once that still holds a deleted file of this name.
        self.old_holder: int | None = None
        self._byte = int(keys.of_label(name)[:15], 16)

    def open(self) -> int:
        self.descriptor = directories.despite_removal(self._open)
        return self.descriptor

    def try_take(self) -> bool:
        self.old_holder = None
        while holders.try_lock(self.open()):
            if self.confirm():
                return True
            if self.old_holder is not None:
                return False
        os.close(self.descriptor)
        return False

    def confirm(self) -> bool:
        """Check that the file which we have locked is still the slot's. If not, unlock it."""
        self.old_holder = None
        if locks.is_at(self.descriptor, self.path):
            directories.despite_removal(self.directory.renew)
            self.lock_in_directory()
            self.old_holder = self.directory.owner_of_byte(self._byte)
            if self.old_holder is None:
                return True
        self.unlock()
        return False

    def lock_in_directory(self, mode: int = fcntl.LOCK_SH) -> None:
        """A directory takes only shared locks, so `confirm` checks whether another has it too."""
        if kernel.DIRECTORIES_TAKE_BOTH_KINDS:
            kernel.lock_byte(self.directory.descriptor, self._byte, mode)

    def unlock(self) -> None:
        self.lock_in_directory(fcntl.LOCK_UN)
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

    def __init__(self, places: list[Directory], name: str) -> None:
        self.files = [LockFile(directory, name) for directory in places]
        self.held: list[LockFile] = []
        # The file that kept us out last.
        self.busy = self.files[0]

    def try_take(self, first_is_held: bool = False) -> bool:
        self.held = self.files[:1] if first_is_held else []
        for file in self.files[len(self.held) :]:
            try:
                taken = file.try_take()
            except exits.Failure:
                if self.held and file.directory.is_gone_after_logout():
                    continue
                raise
            if not taken:
                self.busy = file
                while self.held:
                    self.held.pop().unlock()
                return False
            self.held.append(file)
        return True

    def run(self, command: Command, label: str) -> int:
        """Record that we hold the slot, run the command under it, and free it."""
        records: dict[LockFile, holders.Record] = {}
        kept: list[int] = []

        def pass_to_command() -> None:
            for file in records:
                descriptors.pass_on(file.descriptor)

        def share_with_guard() -> None:
            # The guard has inherited our flocks, but not our POSIX locks.
            for file, record in records.items():
                file.lock_in_directory()
                record.lock(holders.GUARD)

        def release() -> None:
            for file, record in reversed(records.items()):
                directories.discard(file.path + JOB_SUFFIX)
                record.remove()
                directories.set_in_use(file.descriptor, False)
                file.unlock()

        loop.start()  # From here on, neither a signal nor a stalled stderr keeps us from `release`.
        try:
            for file in self.held:
                directories.set_in_use(file.descriptor, True)
                _write_job(file.path + JOB_SUFFIX, [label, *command.words])
                records[file] = holders.Record(file.path, f"{os.getpid()}\n")
                kept += file.descriptor, file.directory.descriptor, records[file].descriptor
            messages.log(f"acquired {self.files[-1].path}")
            child = GuardedChild(command, kept, pass_to_command, share_with_guard, release)
            return child.finish().exit
        finally:
            release()


def _write_job(path: str, job: list[str]) -> None:
    """`job` is the label, which may be empty, and then the command. No fault here stops it."""
    if any("://" in word or word.startswith(suite.SECRET_SETTINGS) for word in job):
        from runutils.common.cli.secrets import masked_words

        job = masked_words(job)
    directories.discard(path)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as file:
            directories.set_in_use(file.fileno(), True)
            file.write(os.fsencode("\0".join([str(os.getpid()), *job, ""])))
    except OSError:
        return


def take_free(slots: list[Slot]) -> Slot | None:
    return next((slot for slot in slots if slot.try_take()), None)

"""A slot of once's lock, and how it is taken and freed.

A slot is a file in each state directory: one as a rule, and two for a login shell. To take it, once
does this for each file in turn:

1. It takes the flock on the file.
2. It checks that the file is still at its path, as the lock on a deleted file excludes nobody.
3. On Linux it locks a byte of the directory that stands for the file, and checks that nobody else
   has that byte. Whoever has it still runs under a deleted file of the same name.

If a step fails, once frees all that it took, so nobody waits while holding a file. With the whole
slot taken, it writes KEY.command and then KEY.holder, for --list, and starts the command. The guard
and the command inherit the flocks.

A crash frees every lock with its last process. The files that it leaves count for nothing while
they are unlocked, and the next holder replaces them. The lock file itself is never removed.
"""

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

# Other users may read the holder file, so the label and the command are in this private one.
JOB_SUFFIX = ".command"


class Directory:
    """A state directory, in which each holder also locks one byte that stands for its slot.

    That lock keeps everyone out if the slot's file is deleted. If the whole directory is deleted,
    it still keeps out those who had it open. It is taken only on Linux: elsewhere it would stall
    a ratelimit or an nq, which flock their directory.
    """

    def __init__(self, make: "Callable[[], str]") -> None:
        self.path = directories.despite_removal(make)
        self._make = make
        self.descriptor = -1
        # `descriptor`, and those of earlier directories that were removed while we waited.
        self._descriptors: list[int] = []

    def renew(self) -> None:
        """Open the directory, after making it again if it has been removed."""
        if self._descriptors and kernel.leads_to(self.path, os.fstat(self.descriptor)):
            return
        self._make()
        self.descriptor = directories.open_directory(self.path)
        self._descriptors.append(self.descriptor)

    def is_gone_after_logout(self) -> bool:
        """Whether it was in /run/user/UID, which has been removed and which we cannot make."""
        parent = os.path.dirname(self.path)
        return directories.is_login_directory(parent) and not os.path.isdir(parent)

    def owner_of_byte(self, byte: int) -> int | None:
        """The pid of another process that has that byte locked, here or in a removed directory."""
        if not kernel.DIRECTORIES_TAKE_BOTH_KINDS:
            return None
        owners = (kernel.owner_of_byte(descriptor, byte) for descriptor in self._descriptors)
        return next((pid for pid in owners if pid is not None), None)


def find_directories(chosen: str) -> list[Directory]:
    """The directories to lock in, in order. `chosen` is from --dir or its variable.

    A login shell locks first where cron does, so that their runs exclude each other. That lock
    also outlasts a logout.
    """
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
    """A slot's file in one directory."""

    def __init__(self, directory: Directory, name: str) -> None:
        self.directory, self.name = directory, name
        self.path = f"{directory.path}/{name}"
        self.descriptor = -1
        # The pid of a once that still holds a deleted file of this name.
        self.old_holder: int | None = None
        # The byte of the directory that stands for this file: 60 bits of a hash of its name.
        self._byte = int(keys.of_label(name)[:15], 16)

    def open(self) -> int:
        self.descriptor = directories.despite_removal(self._open)
        return self.descriptor

    def try_take(self) -> bool:
        """Take the file's locks if they are free. If it is replaced meanwhile, try the new one."""
        self.old_holder = None
        while holders.try_lock(self.open()):
            if self.confirm():
                return True
            if self.old_holder is not None:
                return False
        os.close(self.descriptor)
        return False

    def confirm(self) -> bool:
        """Finish taking a file whose flock we have: steps 2 and 3. If either fails, unlock it."""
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
        """Lock our byte. A directory takes only shared locks, so `confirm` looks for a rival."""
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
    """The right to run one command. Its files are taken in order, all or none."""

    def __init__(self, places: list[Directory], name: str) -> None:
        self.files = [LockFile(directory, name) for directory in places]
        self.held: list[LockFile] = []
        # The file that kept us out last.
        self.busy = self.files[0]

    def try_take(self, first_is_held: bool = False) -> bool:
        """Take the slot if it is free. `first_is_held` says that a wait has won the first file."""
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
        holder_files: dict[LockFile, holders.HolderFile] = {}
        for_guard: list[int] = []

        def pass_to_command() -> None:
            # The command gets a descriptor numbered 10 or higher, out of a script's way.
            for file in holder_files:
                descriptors.pass_on(file.descriptor)

        def share_with_guard() -> None:
            # The guard has inherited our flocks, but not our POSIX locks.
            for file, holder_file in holder_files.items():
                file.lock_in_directory()
                holder_file.lock(holders.GUARD)

        def release() -> None:
            for file, holder_file in reversed(holder_files.items()):
                directories.discard(file.path + JOB_SUFFIX)
                holder_file.remove()
                directories.set_in_use(file.descriptor, False)
                file.unlock()

        loop.start()  # From here on, neither a signal nor a stalled stderr keeps us from `release`.
        try:
            for file in self.held:
                directories.set_in_use(file.descriptor, True)
                _write_job(file.path + JOB_SUFFIX, [label, *command.words])
                holder_files[file] = holders.HolderFile(file.path, f"{os.getpid()}\n")
                for_guard += file.descriptor, file.directory.descriptor
                for_guard.append(holder_files[file].descriptor)
            messages.log(f"acquired {self.files[-1].path}")
            child = GuardedChild(command, for_guard, pass_to_command, share_with_guard, release)
            return child.finish().exit
        finally:
            release()


def _write_job(path: str, job: list[str]) -> None:
    """Write KEY.command for --list, if we can. `job` is the label, or "", and then the command."""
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

"""A queue's directory: the logs, and beside them `.nq/` with everything else that is known."""

import os
import stat

from runutils.common.cli import exits
from runutils.common.cli.options import Arguments, Option
from runutils.common.jobs import joblog
from runutils.common.state import directories, locks

DIRECTORY = Option("--dir", "DIR", env="NQDIR")
# The options that may stand before the command in a log's first line.
JOB_OPTIONS = (
    Option("-c --remove-log"),
    Option("-q --quiet"),
    Option("-j --jobs", "N", env="NQJOBS"),
    Option("-n --no-stdin"),
    Option("--first"),
    Option("--if-ok"),
    Option("--if-all-ok"),
    DIRECTORY,
)
# The variables that name the directories to which finished logs are moved.
ARCHIVES = ("NQDONEDIR", "NQFAILDIR")
STATE = ".nq"
# An empty directory in `.nq/` that is touched only by nq -k.
_CANCELS = "cancels"


class Queue:
    """An open queue. `with queue:` holds its lock, under which jobs are added and started."""

    def __init__(self, descriptor: int, path: str = ".") -> None:
        """A descriptor of -1 stands for a missing directory, in which nothing opens."""
        self.descriptor = descriptor
        self.path = path
        self.is_missing = descriptor < 0
        self._state = -1

    @classmethod
    def chosen_by(cls, arguments: Arguments, create: bool = False) -> "Queue":
        """Open the directory that --dir or NQDIR names."""
        path = directories.typed_path(arguments.text("--dir") or ".")
        if create:
            directories.make_directory(path, 0o777)
        try:
            return cls(os.open(path, os.O_RDONLY | os.O_DIRECTORY), path)
        except OSError as error:
            if os.path.lexists(path) and not os.path.isdir(path):
                raise exits.Failure(f"not a directory: '{path}'") from None
            if isinstance(error, FileNotFoundError) and not create:
                return cls(-1, path)
            action = "open directory" if os.path.isdir(path) else "create directory, or open one"
            raise exits.cannot(action, path, error) from None

    def __enter__(self) -> None:
        self._lock = os.open(".", os.O_RDONLY, dir_fd=self.descriptor)
        locks.lock(self._lock)

    def __exit__(self, *_exception: object) -> None:
        locks.release(self._lock)

    def listing(self) -> list[str]:
        return [] if self.is_missing else os.listdir(self.descriptor)

    def open(self, name: str) -> int | None:
        return joblog.open_regular(name, self.descriptor)

    def is_locked(self, name: str) -> bool:
        if (descriptor := self.open(name)) is None:
            return False
        with open(descriptor, "rb", buffering=0):
            return joblog.is_locked(descriptor)

    def remove(self, name: str) -> None:
        try:
            os.unlink(name, dir_fd=self.descriptor)
        except FileNotFoundError:
            return
        except OSError as error:
            raise exits.cannot("remove", f"{self.path}/{name}", error) from None

    def no_such_job(self, typed: str) -> exits.Failure:
        return exits.Failure(f"no such job: '{typed}' (in '{self.path}'; see --dir)")

    @property
    def state(self) -> int:
        """The descriptor of `.nq/`, or -1 while there is none."""
        if self._state < 0:
            try:
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                self._state = os.open(STATE, flags, dir_fd=self.descriptor)
            except OSError:
                pass
        return self._state

    def make_state(self) -> None:
        """Under the lock: make `.nq/`, for every user who may write in the queue."""
        if self.state < 0:
            os.mkdir(STATE, 0o700, dir_fd=self.descriptor)
        self._share(self.state)
        if not self.has_state(".gitignore"):
            self.write_state(".gitignore", "*\n")

    def _share(self, directory: int) -> None:
        """Give a directory the queue's permissions."""
        queue, own = os.fstat(self.descriptor), os.fstat(directory)
        # It is never sticky, as users replace each other's order and controls.
        mode = stat.S_IMODE(queue.st_mode) & ~stat.S_ISVTX | stat.S_IRWXU
        if (stat.S_IMODE(own.st_mode), own.st_gid) != (mode, queue.st_gid) or not own.st_uid:
            try:
                os.fchmod(directory, mode)
                os.fchown(directory, queue.st_uid if os.geteuid() == 0 else -1, queue.st_gid)
            except OSError:
                pass  # It is another user's, or we are not in that group.

    def has_state(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.state)

    def open_state(self, name: str, flags: int = os.O_RDONLY) -> int | None:
        return joblog.open_regular(name, self.state, flags | os.O_NOFOLLOW)

    def read_state(self, name: str) -> str:
        if (descriptor := self.open_state(name)) is None:
            return ""
        with open(descriptor, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")

    def create_state(self, name: str, data: bytes, is_shared: bool = False) -> int:
        """Under the lock: put a whole file in place. Returns it locked, and open to append."""
        self.remove(f"{STATE}/new")
        file = joblog.create("new", self.state, data, os.O_RDWR | os.O_APPEND, 0o644)
        if is_shared:
            os.fchmod(file, 0o644)  # Whatever our umask is.
        os.rename("new", name, src_dir_fd=self.state, dst_dir_fd=self.state)
        return file

    def write_state(self, name: str, text: str) -> None:
        os.close(self.create_state(name, text.encode(), is_shared=True))

    def announce_change(self) -> None:
        """Wake whoever watches for a turn."""
        try:
            os.utime(self.state)
        except OSError:
            return

    def open_cancels(self) -> int | None:
        """The directory to watch for cancellations alone, or None if we cannot have it."""
        try:
            if not self.has_state(_CANCELS):
                os.mkdir(_CANCELS, 0o700, dir_fd=self.state)
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            directory = os.open(_CANCELS, flags, dir_fd=self.state)
        except OSError:
            return None
        self._share(directory)
        return directory

    def announce_cancellation(self) -> None:
        """Wake the runners that are far from their turn too."""
        self.announce_change()
        try:
            os.utime(_CANCELS, dir_fd=self.state, follow_symlinks=False)
        except OSError:
            return

    def is_paused(self) -> bool:
        return bool(self.read_state("paused"))

    def jobs_set(self) -> int:
        """How many jobs may run at a time, or 0 if each goes by its own -j."""
        text = self.read_state("jobs").strip()
        return int(text) if text.isdecimal() else 0

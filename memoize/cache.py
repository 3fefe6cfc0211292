"""The cache on disk. An entry is the raw bytes of one stdout, with a file of details beside it.

The details are a line of numbers, some words, any stderr, and any archive of generated paths; see
docs/formats.md. `draft` writes both files and renames them into place. A reader takes no lock, and
checks that the sizes in the details agree with both files. If they do not, the entry is a miss.
"""

import errno
import fcntl
import os
import stat
import time

from runutils.common.cli import exits
from runutils.common.state import directories

SUFFIX = ".stdout"
# Beside an entry NAME: `.NAME.partial` is its next version, and also the lock for writing it.
PARTIAL = ".partial"
# `.NAME.named` says that we wrote NAME although the user chose that name.
NAMED = ".named"
# `.NAME.failure` is an entry too, for --cache-failure. `.NAME.about` holds an entry's details.
FAILURE, DETAILS = ".failure", ".about"
# The next version's details. Removing this file keeps a run under way from storing its output.
NEXT_DETAILS = PARTIAL + DETAILS

# Where release 1.1.0 kept the details of a success without stderr.
_ATTRIBUTE = "user.memoize.about"
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
# How often to open an entry that is replaced while we read its details.
_MOST_ATTEMPTS = 10


class Unusable(Exception):
    """Generated paths cannot be stored, or their archive cannot be trusted. The text says why."""


def beside(path: str, suffix: str) -> str:
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name}{suffix}")


class Entry:
    """An entry as it was when opened: replacing it does not disturb a reader."""

    # The details, as they are for an entry that has none. `Draft.commit` writes them.
    status = 0
    label = ""
    command: list[str] = []
    programs: list[str] = []
    # For the word that names each program, that program's version; see `inputs`.
    versions: dict[str, str] = {}
    # The most that stdin has offered the command without being read; see `inputs`.
    unread = 0
    # The file that holds the stderr, and where. A size of -1 means that it was not kept.
    details_file, stderr_start, stderr_size = -1, 0, -1
    # The archive of generated paths, which follows the stderr: its bytes, and its members.
    archive_size = archive_count = 0

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, _READ)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise exits.Failure(f"the cache entry is not a regular file: '{path}'")
        self.size, self.inode = status.st_size, status.st_ino
        self.age = time.time() - status.st_mtime
        try:
            self.is_intact = self._read_details()
        except (OSError, ValueError):
            self.is_intact = False

    def _read_details(self) -> bool:
        """Returns whether they are whole, and agree with the entry's size."""
        try:
            file = self.details_file = os.open(beside(self.path, DETAILS), _READ)
        except FileNotFoundError:
            from runutils.common.system import files

            try:
                self._decode(files.attribute(self.descriptor, _ATTRIBUTE) or b"")
            except ValueError:
                pass  # Release 1.0.0 kept none.
            return True
        if not os.pread(file, 1, 0).isdigit():
            from runutils.common.process import loop

            loop.call(fcntl.flock, file, fcntl.LOCK_SH)  # See `Draft._rename`.
        head = os.pread(file, 256, 0).partition(b"\n")[0]
        size, _, words_size, *_ = map(int, head.split())
        self.stderr_start = len(head) + 1 + words_size
        if size != self.size or not 0 < self.stderr_start <= os.fstat(file).st_size:
            return False
        self._decode(os.pread(file, self.stderr_start, 0))
        if self.archive_start + self.archive_size == os.fstat(file).st_size:
            return True
        self.status, self.stderr_size, self.archive_size, self.archive_count = 0, -1, 0, 0
        return False

    def _decode(self, details: bytes) -> None:
        """Set the fields from the line of numbers and the words. Raises ValueError if damaged."""
        head, _, rest = details.partition(b"\n")
        _, self.status, _, self.stderr_size, *newer = map(int, head.split())
        # Earlier releases wrote fewer numbers.
        newer += [0] * (5 - len(newer))
        self.unread, program_count, version_count, self.archive_size, self.archive_count = newer
        self.label, *words = map(os.fsdecode, rest.split(b"\0"))
        # The words are the command, the programs' paths, and a word and a version for each program.
        versions_at = len(words) - 2 * version_count
        programs_at = versions_at - program_count
        self.command = words[:programs_at]
        self.programs = words[programs_at:versions_at]
        pairs = words[versions_at:]
        self.versions = dict(zip(pairs[::2], pairs[1::2], strict=True))

    @property
    def archive_start(self) -> int:
        return self.stderr_start + max(self.stderr_size, 0)

    def is_younger_than(self, seconds: float) -> bool:
        return 0 <= self.age < seconds

    def is_in_place(self) -> bool:
        """Whether it is still the file at its path: neither replaced nor forgotten."""
        try:
            return os.lstat(self.path).st_ino == self.inode
        except FileNotFoundError:
            return False

    def close(self) -> None:
        for descriptor in {self.descriptor, self.details_file} - {-1}:
            os.close(descriptor)


def open_entry(path: str) -> Entry | None:
    """The entry at that path, with the details that belong to it, or None if there is none."""
    for _ in range(_MOST_ATTEMPTS):
        try:
            entry = Entry(path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.EACCES):
                return None  # Missing, or damaged in a way that the next commit mends.
            raise exits.cannot("read the cache entry", path, error) from None
        if entry.is_in_place():  # Otherwise the details may be those of its successor.
            return entry
        entry.close()
    return None


def forget(path: str) -> None:
    # The entry goes first, never to be seen without its details, and again if a commit raced us.
    for each in path, beside(path, DETAILS), path, beside(path, NAMED):
        directories.remove(each)

"""The file beside an entry that holds its label, command, status and stderr."""

import os

from common.state import directories
from common.streams import output
from memoize.cache import ABOUT, Entry, beside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from common.streams.spool import Spool


class About:
    def __init__(self, descriptor: int, entry: Entry) -> None:
        """Raises ValueError if the file is damaged, or belongs to another version of the entry."""
        head = os.pread(descriptor, 128, 0).partition(b"\n")[0]
        inode, size, self.status, length, self.stderr_size = map(int, head.split())
        self.descriptor = descriptor
        self.has_stderr = self.stderr_size >= 0
        self.stderr_size = max(self.stderr_size, 0)
        self.stderr_start = len(head) + 1 + length
        whole = self.stderr_start + self.stderr_size
        if (inode, size, whole) != (entry.inode, entry.size, os.fstat(descriptor).st_size):
            raise ValueError
        words = os.pread(descriptor, length, len(head) + 1).split(b"\0")
        self.label, *self.command = map(os.fsdecode, words)


def read(entry: Entry) -> About | None:
    try:
        descriptor = os.open(beside(entry.path, ABOUT), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        return About(descriptor, entry)
    except (OSError, ValueError):
        os.close(descriptor)
        return None


def write(
    path: str, draft: int, status: int, label: str, command: list[str], stderr: "Spool | None"
) -> None:
    """Describe the draft that is about to become the entry at `path`."""
    file, text = os.fstat(draft), b"\0".join(map(os.fsencode, [label, *command]))
    sizes = (file.st_ino, file.st_size, status, len(text), stderr.size if stderr else -1)
    directories.remove(beside(path, ABOUT))
    descriptor = directories.open_file(beside(path, ABOUT), os.O_WRONLY | os.O_EXCL, 0o600)
    try:
        output.write(descriptor, b"%d %d %d %d %d\n" % sizes + text)
        if stderr and stderr.size:
            stderr.send(descriptor)
            os.fsync(descriptor)
    finally:
        os.close(descriptor)

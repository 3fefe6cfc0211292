"""What is known of an entry besides its stdout: its label, command, status and stderr.

It is a file beside the entry. If it only informs, it is an attribute of the entry where it can be.
"""

import os

from common.state import directories, locks
from common.streams import output
from memoize.cache import ABOUT, Entry, beside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from common.streams.spool import Spool

_ATTRIBUTE = "user.memoize.about"


class About:
    def __init__(self, text: bytes, descriptor: int = -1) -> None:
        """`text` is all but the stderr, which follows it in that file. It may raise ValueError."""
        head, _, words = text.partition(b"\n")
        self.size, self.status, _, stderr_size = map(int, head.split())
        self.label, *self.command = map(os.fsdecode, words.split(b"\0"))
        self.descriptor = descriptor
        self.has_stderr = stderr_size >= 0
        self.stderr_start, self.stderr_size = len(text), max(stderr_size, 0)

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def read(entry: Entry) -> About | None:
    try:
        return About(os.getxattr(entry.descriptor, _ATTRIBUTE))
    except (AttributeError, OSError, ValueError):
        pass
    try:
        descriptor = os.open(beside(entry.path, ABOUT), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        head = os.pread(descriptor, 128, 0).partition(b"\n")[0]
        about = About(os.pread(descriptor, len(head) + 1 + int(head.split()[2]), 0), descriptor)
        is_whole = about.stderr_start + about.stderr_size == os.fstat(descriptor).st_size
        # It is written after its entry, so it is ours unless that has been replaced since.
        if is_whole and about.size == entry.size and locks.is_at(entry.descriptor, entry.path):
            return about
    except (OSError, ValueError, IndexError):
        pass
    os.close(descriptor)
    return None


def write(path: str, entry: int, status: int, words: list[str], stderr: "Spool | None") -> None:
    """Describe the new entry at `path`. `words` are the label and the command."""
    text = b"\0".join(map(os.fsencode, words))
    sizes = (os.fstat(entry).st_size, status, len(text), stderr.size if stderr else -1)
    text = b"%d %d %d %d\n" % sizes + text
    if not (status or stderr):
        try:
            os.setxattr(entry, _ATTRIBUTE, text)
            return
        except (AttributeError, OSError):
            pass
    descriptor = directories.open_file(beside(path, ABOUT), os.O_WRONLY | os.O_TRUNC, 0o600)
    try:
        output.write(descriptor, text)
        if stderr and stderr.size:
            stderr.send(descriptor)
            os.fsync(descriptor)
    finally:
        os.close(descriptor)

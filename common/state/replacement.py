"""Replacing a file at once, so that a reader sees the old one or the whole new one."""

import errno
import os

from runutils.common.state import directories
from runutils.common.system import files


class Replacement:
    """The next version of a file: write to `descriptor` inside `with`, and then `commit`.

    Where the system allows, it has no name until then, so that not even KILL leaves it behind.
    A link at the path is replaced, not followed. Every fault is an OSError.
    """

    def __init__(self, path: str, mode: int) -> None:
        """The umask applies to `mode`."""
        self.path = path
        self.directory = os.path.dirname(path) or "."
        self._draft = f"{self.directory}/.runutils-{os.urandom(8).hex()}"
        unnamed = files.open_unnamed(self.directory, mode)
        self._is_named = unnamed is None
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self.descriptor = os.open(self._draft, flags, mode) if unnamed is None else unnamed

    def __enter__(self) -> "Replacement":
        return self

    def __exit__(self, *_exception: object) -> None:
        try:
            if self._is_named:
                os.unlink(self._draft)
        except FileNotFoundError:
            pass  # It was removed with its directory.
        finally:
            os.close(self.descriptor)

    def commit(self, durable: bool = False) -> None:
        """With `durable`, the new version also outlasts a power cut."""
        if durable:
            os.fsync(self.descriptor)
        if not self._is_named:
            files.give_name(self.descriptor, self._draft)
            self._is_named = True
        os.rename(self._draft, self.path)
        self._is_named = False
        if durable:
            sync_directory(self.directory)


def replace(path: str, data: bytes, mode: int, *, for_owner: bool = False) -> None:
    """Put a file with that data at the path. It has exactly that mode, whatever our umask is.

    With `for_owner`, what root puts in a user's directory becomes that user's.
    """
    with Replacement(path, mode) as new:
        os.fchmod(new.descriptor, mode)
        if for_owner:
            directories.share(new.descriptor, path, mode)
        with open(new.descriptor, "wb", closefd=False) as file:
            file.write(data)
        new.commit()


def sync_directory(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # We may not read the directory, or its file system has no such call.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise

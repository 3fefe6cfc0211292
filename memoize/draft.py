"""Writing an entry: one writer at a time, and nothing to see until it is whole."""

import os

from common.cli import exits
from common.state import directories, locks
from memoize.cache import ABOUT, NAMED, PARTIAL, beside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Busy(exits.Failure):
    """Another run is writing the entry, and we cannot wait for it."""


class Draft:
    """The next version of an entry, and the sole right to write it."""

    def __init__(self, locate: "Callable[[], str]", user_named: bool, waits: bool = True) -> None:
        """Wait for whoever is writing the entry now. `locate` gives the entry's path."""
        self._user_named = user_named
        self._held = True
        while True:
            self.descriptor = directories.despite_removal(lambda: self._open(locate()))
            if not locks.try_lock(self.descriptor):
                if not waits:
                    raise Busy("another run is writing this entry")
                self._wait_for_writer()
            # Its holder renames or unlinks a draft before letting go.
            if locks.is_at(self.descriptor, self._path):
                if not os.fstat(self.descriptor).st_size:
                    directories.set_in_use(self.descriptor, True)
                    return
                directories.remove(self._path)  # A killed writer's; its reader may still be on it.
            os.close(self.descriptor)

    def _open(self, entry_path: str) -> int:
        self.entry_path = entry_path
        self._path = beside(entry_path, PARTIAL)
        directory = directories.make_directory(os.path.dirname(entry_path), for_owner=True)
        try:
            return directories.open_file(self._path, os.O_RDWR, 0o600)
        except exits.Failure:
            # Root's output is private, so we can neither wait for its draft nor be served by it.
            if not (_is_roots(self._path) and os.stat(directory).st_uid == os.geteuid() != 0):
                raise
        directories.remove(self._path)
        return directories.open_file(self._path, os.O_RDWR, 0o600)

    def _wait_for_writer(self) -> None:
        from common.state import holders

        if holders.held_by_ancestor(self.descriptor):
            raise Busy(f"a parent process is writing this same entry: '{self.entry_path}'")
        exits.log("waiting for another run of this command")
        locks.lock(self.descriptor)

    def commit(self, path: str) -> bool:
        """Make it the entry at that path. False if the cache has been removed meanwhile."""
        try:
            directories.set_in_use(self.descriptor, False)
            if os.fstat(self.descriptor).st_size:
                os.fsync(self.descriptor)  # Or a power cut could leave the name on half the bytes.
            os.utime(self.descriptor)
            if not locks.is_at(self.descriptor, self._path):
                return False
            if self._user_named:
                os.close(directories.open_shared(beside(path, NAMED), 0o600))
            directories.remove(beside(path, ABOUT))
            os.rename(self._path, path)
            return True
        except (OSError, exits.Failure) as error:
            if not locks.is_at(self.descriptor, self._path):
                return False
            if isinstance(error, OSError):
                raise exits.cannot("write the cache entry", self.entry_path, error) from None
            raise

    def release(self) -> None:
        """Drop it unless it was committed, and let the next writer in. It stays readable."""
        if self._held:
            self._held = False
            if locks.is_at(self.descriptor, self._path):
                directories.remove(self._path)
            locks.unlock(self.descriptor)


def _is_roots(path: str) -> bool:
    return os.path.lexists(path) and os.lstat(path).st_uid == 0

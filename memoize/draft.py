"""Writing an entry: one writer at a time, and nothing to see until it is whole.

A writer locks the entry's `.partial` file, and fills it with the command's output. Beside it, the
file for the next details holds only a note for waiters (see `writer`), and `--forget` cancels the
run by removing that. To commit, the writer fills in the details and renames both files into place.

A writer that is KILLed leaves those two files, unlocked. The next writer or sweep removes them.
"""

import os

from runutils.common.cli import exits
from runutils.common.state import directories, locks
from runutils.common.streams import output
from runutils.memoize import cache
from runutils.memoize.cache import DETAILS, FAILURE, NAMED, NEXT_DETAILS, PARTIAL, beside
from runutils.memoize.lookup import Lookup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runutils.common.streams.spool import Spool

# The archive's size and its count of members have a fixed width, as they are filled in last.
_ARCHIVE_FIELDS = b"%15d %10d"


class _Busy(exits.Failure):
    """Another run is writing the entry, and we cannot wait for it."""


class Draft:
    """The next version of an entry. Its file has a fixed name, as it is also the writers' lock."""

    def __init__(self, lookup: Lookup) -> None:
        self.size = 0
        self.is_writable = self._is_locked = False
        # Why the entry cannot be written, if so. That does not stop the command.
        self.failure = lookup.fault
        self._lookup = lookup
        self._details = -1

    def lock(self, waits: bool) -> bool:
        """Wait for whoever is writing the entry now. Returns False after a failure."""
        try:
            while not (self._is_locked or self.failure):
                self.descriptor = directories.despite_removal(self._open)
                if not locks.try_lock(self.descriptor):
                    if not waits:
                        raise _Busy("another run is writing this entry")
                    self._wait_for_writer()
                if not locks.is_at(self.descriptor, self._path):
                    os.close(self.descriptor)  # Its writer has renamed or removed it.
                elif os.fstat(self.descriptor).st_size:
                    directories.remove(self._path)  # A killed writer's, which may still be read.
                    os.close(self.descriptor)
                else:
                    directories.set_in_use(self.descriptor, True)
                    self._is_locked = True
        except _Busy:
            raise
        except exits.Failure as failure:
            self.failure = failure
        return self._is_locked

    def _open(self) -> int:
        """Open the draft's file, making it and its directory if they are missing."""
        self._lookup.locate()
        self._path = beside(self._lookup.path, PARTIAL)
        self._details_path = beside(self._lookup.path, NEXT_DETAILS)
        directory = directories.make_directory(os.path.dirname(self._path), for_owner=True)
        try:
            return directories.open_file(self._path, os.O_RDWR, 0o600)
        except exits.Failure:
            # Root's output is private, so we can neither wait for its draft nor be served by it.
            is_roots = os.path.lexists(self._path) and os.lstat(self._path).st_uid == 0
            user = os.geteuid()
            if not (is_roots and user != 0 and os.stat(directory).st_uid == user):
                raise
        directories.remove(self._path)
        return directories.open_file(self._path, os.O_RDWR, 0o600)

    def _wait_for_writer(self) -> None:
        from runutils.memoize import writer

        path = self._lookup.path
        if writer.is_ancestor(path, self.descriptor):
            raise _Busy(f"a parent process is writing this same entry: '{path}'")
        writer.wait_for_lock(path, self.descriptor)

    def begin(self, is_refresh: bool) -> None:
        """The command is about to run. From here on, --forget and --clear cancel the draft."""
        try:
            directories.remove(self._details_path)
            self._details = directories.open_file(self._details_path, os.O_RDWR | os.O_EXCL, 0o600)
            locks.lock(self._details)
            directories.set_in_use(self._details, True)
            note = f"{os.getpid()}" if is_refresh else f"{os.getpid()} miss"
            output.write(self._details, note.encode())
            self.is_writable = True
        except exits.Failure as failure:
            self.failure = failure
            self.release()

    def append(self, data: bytes) -> bool:
        """Returns False if the draft takes no more."""
        if self.is_writable:
            try:
                output.write_at(self.descriptor, data, self.size)
                self.size += len(data)
            except OSError as error:
                self.failure = exits.cannot("write the cache entry", self._lookup.path, error)
                self.is_writable = False
        return self.is_writable

    def commit(
        self, status: int, unread: int, versions: dict[str, str], stderr: "Spool | None"
    ) -> bool:
        """Make it the entry. Returns False if it was cancelled, or the cache was removed."""
        lookup, settings = self._lookup, self._lookup.settings
        failure_path = beside(lookup.path, FAILURE)
        try:
            first_byte = self._write_details(status, unread, versions, stderr)
            if not self._rename(failure_path if status else lookup.path, first_byte):
                return False
        except (OSError, exits.Failure) as error:
            if isinstance(error, FileNotFoundError) or not locks.is_at(self.descriptor, self._path):
                return False
            if isinstance(error, OSError):
                raise exits.cannot("write the cache entry", lookup.path, error) from None
            raise
        if settings.file and not (status or stderr or lookup.generated):
            directories.remove(beside(lookup.path, DETAILS))  # Nothing would read them.
        if not status and os.path.lexists(failure_path):
            cache.forget(failure_path)
        return True

    def _write_details(
        self, status: int, unread: int, versions: dict[str, str], stderr: "Spool | None"
    ) -> bytes:
        """Write them with a wrong first byte, and return the right one; see `_rename`."""
        lookup, file = self._lookup, self._details
        texts = [lookup.settings.label, *lookup.settings.command, *lookup.programs]
        texts += [text for pair in versions.items() for text in pair]
        words = b"\0".join(map(os.fsencode, texts))
        stderr_size = stderr.size if stderr else -1
        head = b"%d %d %d %d " % (self.size, status, len(words), stderr_size)
        head += b"%d %d %d " % (unread, len(lookup.programs), len(versions))
        os.lseek(file, 0, os.SEEK_SET)  # The details are longer than the pid that they replace.
        output.write(file, b"?" + head[1:] + _ARCHIVE_FIELDS % (0, 0) + b"\n" + words)
        if stderr and stderr.size:
            stderr.send(file)
        if lookup.generated and not status:
            self._append_archive(lookup.generated.places, fields_at=len(head))
        if stderr_size > 0 or lookup.generated:
            os.fsync(file)
        return head[:1]

    def _append_archive(self, places: list[str], fields_at: int) -> None:
        """Add the generated paths to the details, and fill in the archive's size and count."""
        from runutils.memoize import archive

        start = os.lseek(self._details, 0, os.SEEK_CUR)
        count = archive.store(places, self._details)
        size = os.fstat(self._details).st_size - start
        output.write_at(self._details, _ARCHIVE_FIELDS % (size, count), fields_at)

    def _rename(self, path: str, first_byte: bytes) -> bool:
        """Put the output and its details in place, as one step for readers.

        No call renames two files. So the details go first, locked and with a wrong first byte,
        and become valid once their entry has followed. A reader in between waits for the lock.
        """
        if self.size:
            os.fsync(self.descriptor)  # Or a power cut could leave the name on half the bytes.
        os.utime(self.descriptor)
        for descriptor, name in (self.descriptor, self._path), (self._details, self._details_path):
            directories.set_in_use(descriptor, False)
            if not locks.is_at(descriptor, name):
                return False
        if self._lookup.settings.name:
            os.close(directories.open_shared(beside(path, NAMED), 0o600))
        os.rename(self._details_path, beside(path, DETAILS))
        os.rename(self._path, path)
        if not os.path.lexists(beside(path, DETAILS)):
            cache.forget(path)  # --forget came between the two renames.
            return False
        output.write_at(self._details, first_byte, 0)
        return True

    def release(self) -> None:
        """Drop it unless it was committed, and let the next writer in. It stays readable."""
        if self._is_locked:
            self._is_locked = False
            if locks.is_at(self.descriptor, self._path):
                directories.remove(self._details_path)
                directories.remove(self._path)
            if self._details >= 0:
                locks.release(self._details)
            locks.unlock(self.descriptor)

"""-o: replacing a file with the command's output.

Stdout goes into a new file in the old one's directory. Once the command has succeeded and its
output is known to be whole, the new file is synced, given the old one's permissions, and renamed
over it. So a crash at any point leaves the old contents or the new, and never a part of either.
"""

import errno
import os
import stat

from runutils.common.cli import exits, messages
from runutils.common.process import loop, stack
from runutils.common.process.child import Result
from runutils.common.process.reports import Reports
from runutils.common.state.replacement import Replacement
from runutils.common.streams import output
from runutils.common.streams.capture import Sink
from runutils.common.system import files

# Syncing as we go keeps the last sync short, which a watchdog outside would take for a stall.
MAX_UNSYNCED = 256 * 1024 * 1024
ACL = "system.posix_acl_access"


class OutFile(Sink):
    """Writes straight into `new`, the file's next version, which the caller must enter."""

    kind = stack.KEPT
    holds = True

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = self._synced = 0
        self._has_ended = False
        self._reports = Reports()
        loop.start()  # From here on, a signal lets us clean up.
        with exits.TryingTo("write the output", path):
            # The name as typed goes first, so that the kernel may refuse to follow a link.
            self._old = _replaceable(path)
            self.new = Replacement(os.path.realpath(path), 0o600 if self._old else 0o666)

    def write(self, data: bytes) -> None:
        with exits.TryingTo("write the output", self._path):
            output.write_at(self.new.descriptor, data, self._size)
            self._size += len(data)
            if self._size - self._synced > MAX_UNSYNCED:
                os.fsync(self.new.descriptor)
                self._synced = self._size

    def end(self) -> None:
        self._has_ended = True

    def pause(self) -> None:
        """More may come, so what we have is not whole."""

    def conclude(self, result: Result) -> int:
        """Replace the file if the command ran and succeeded. Returns what spew must exit with."""
        if result.status or result.told_to_end:
            # A command may answer TERM by exiting with 0, half way through.
            return result.exit or -result.told_to_end
        summary = self._reports.summary()
        if summary.outcome not in ("", "cached"):
            messages.log(f"the command did not run; keeping '{self._path}'")
            return 0
        if summary.closed_gate and not self._size:
            cause = f"{summary.closed_gate} did not run its command, and there is no output"
            messages.say(f"not replaced, as {cause}: '{self._path}'")
            return 0
        if not self._has_ended:
            cause = "a background process still holds stdout (RUNUTILS_LINGER sets the wait)"
            raise exits.Failure(f"not replaced, as {cause}: '{self._path}'")
        with exits.TryingTo("write the output", self._path):
            loop.call(os.fsync, self.new.descriptor)  # The slow part, which a signal may end.
            if old := _replaceable(self.new.path) or self._old:
                _copy_access(self.new, old)
            self.new.commit(durable=True)
        messages.log(f"wrote {self._size} bytes to '{self._path}'")
        return 0


def _replaceable(path: str) -> os.stat_result | None:
    """The status of the file there, or None if there is none. Raises if it must stay."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        if os.path.basename(path) in ("", ".", ".."):
            raise
        return None
    if not stat.S_ISREG(old.st_mode):
        raise exits.Failure(f"--output is not a regular file: '{path}'")
    if any(os.path.samestat(old, os.fstat(stream)) for stream in (1, 2)):
        raise exits.Failure(f"--output is also our stdout or stderr: '{path}'")
    if files.is_mount_point(real_path := os.path.realpath(path)):
        cure = "mount its directory instead"
        raise exits.Failure(
            f"--output is a mount point, so it cannot be replaced ({cure}): '{path}'"
        )
    directory = os.stat(os.path.dirname(real_path))
    if directory.st_mode & stat.S_ISVTX and os.geteuid() not in (0, old.st_uid, directory.st_uid):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))  # As the rename would, too late.
    return old


def _copy_access(new: Replacement, old: os.stat_result) -> None:
    """Give the new version the old one's owner, group, ACL and mode, as far as we may."""
    # One at a time, as we may be allowed to set the group but not the owner.
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        try:
            os.fchown(new.descriptor, owner, group)
        except OSError:
            continue
    now, mode = os.fstat(new.descriptor), stat.S_IMODE(old.st_mode)
    if now.st_uid != old.st_uid:
        mode &= ~stat.S_ISUID
    if now.st_gid != old.st_gid:  # Our own group gets no more than others had.
        denied_to_others = ~mode & stat.S_IRWXO
        mode &= ~(stat.S_ISGID | denied_to_others << 3)
    # Having none also removes one that the new file got from its directory.
    files.set_attribute(new.descriptor, ACL, files.attribute(new.path, ACL))
    if stat.S_IMODE(os.fstat(new.descriptor).st_mode) != mode:  # FAT refuses any change.
        os.fchmod(new.descriptor, mode)

"""A job's log, in the format of the original nq, here called C nq.

The job is unfinished while its log is flocked. How it ended is a return code, as in `subprocess`:
its exit status, or -N if signal N killed it.
"""

import errno
import fcntl
import os
import stat

from runutils.common.cli import exits
from runutils.common.state import locks

_PLAIN = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=%@:,./"


def quote(words: list[str]) -> str:
    """Join the words into a line that sh splits into the same words."""
    return " ".join(
        word if word and not word.strip(_PLAIN) else "'" + word.replace("'", "'\\''") + "'"
        for word in words
    )


def header(words: list[str]) -> bytes:
    """The first line, which lets `sh ID` resubmit the job. An empty line follows at its start."""
    return os.fsencode(f"exec nq {quote(words)}\n")


def status_line(returncode: int) -> bytes:
    """The log's last line, which says how the job ended."""
    how = b"killed by signal" if returncode < 0 else b"exited with status"
    return b"\n[%s %d.]\n" % (how, abs(returncode))


def claim_path(archive: str, job_id: str) -> str:
    """The empty file which says that some queue has the record of a log in NQFAILDIR."""
    return f"{archive}/.{job_id}.nq"


def claim(archive: str, job_id: str) -> None:
    os.close(os.open(claim_path(archive, job_id), os.O_CREAT | os.O_NOFOLLOW, 0o666))


def create(
    name: str,
    directory: int,
    data: bytes,
    flags: int = os.O_WRONLY | os.O_APPEND,
    mode: int = 0o666,
) -> int:
    """Make a new file with that data, and return it locked. A failure leaves no file."""
    file = os.open(name, flags | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory)
    try:
        locks.lock(file)
        while data:
            data = data[os.write(file, data) :]
    except OSError:
        os.close(file)
        os.unlink(name, dir_fd=directory)
        raise
    return file


def open_regular(path: str, directory: int | None = None, flags: int = os.O_RDONLY) -> int | None:
    """Returns None if the file is missing, forbidden or not a regular one."""
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK, dir_fd=directory)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENOMEM):
            raise exits.cannot("open", path, error) from None
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return descriptor
    os.close(descriptor)
    return None


def is_locked(descriptor: int) -> bool:
    if not locks.try_lock(descriptor, fcntl.LOCK_SH):
        return True
    locks.unlock(descriptor)  # Older C nq mistakes even a shared lock for a running job.
    return False


def wait(descriptor: int | None, timeout: float | None = None) -> bool:
    """Wait until the file is unlocked, and close it. False if the timeout comes first."""
    if descriptor is not None:
        if not locks.lock(descriptor, timeout, fcntl.LOCK_SH):
            return False
        locks.release(descriptor)
    return True

"""A job's log, in the format of the original nq, here called C nq.

The job is unfinished while its log is flocked. How it ended is a return code, as in `subprocess`:
its exit status, or -N if signal N killed it.
"""

import fcntl
import os
import stat
import time

from common.cli import exits
from common.jobs.jobid import JobId
from common.state import locks

STARTED = b"\n\n"
_EXITED = b"\n[exited with status "
_KILLED = b"\n[killed by signal "
_LONGEST_STATUS_LINE = 32
_STATUS_LINE_TIMEOUT = 1.0
_BLOCK = 64 * 1024
_PLAIN = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=%@:,./"


def quote(words: list[str]) -> str:
    """Join the words into a line that sh splits into the same words."""
    return " ".join(
        word if word and not word.strip(_PLAIN) else "'" + word.replace("'", "'\\''") + "'"
        for word in words
    )


def header(words: list[str]) -> bytes:
    """The first line, which lets `sh JOBID` resubmit the job."""
    return os.fsencode("exec nq " + quote(words))


def status_line(returncode: int) -> bytes:
    """The log's last line, which says how the job ended."""
    return (_KILLED if returncode < 0 else _EXITED) + b"%d.]\n" % abs(returncode)


def status_of(returncode: int) -> int:
    """The status that a shell would report: 128+N for signal N."""
    return exits.SIGNALLED - returncode if returncode < 0 else returncode


class Log:
    """An open log. It stays readable after it has been moved or removed."""

    def __init__(self, path: str, descriptor: int, directory: int | None = None) -> None:
        """`path` is where it was when it was opened, relative to the open `directory` if any."""
        self.path = path
        self.directory = directory
        self.name = path.rpartition("/")[2]
        self.descriptor = descriptor

    @property
    def id(self) -> JobId | None:
        """The job's id, or None if the user gave the path of a file with some other name."""
        return JobId.parse(self.name)

    def close(self) -> None:
        os.close(self.descriptor)

    def is_unfinished(self) -> bool:
        if not locks.try_lock(self.descriptor, fcntl.LOCK_SH):
            return True
        locks.unlock(self.descriptor)  # Older C nq mistakes even a shared lock for a running job.
        return False

    def is_marked_running(self) -> bool:
        """Whether the owner's execute bit is set, as it is from the job's start to its end."""
        return bool(os.fstat(self.descriptor).st_mode & stat.S_IXUSR)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the job is over. Returns False if the timeout comes first."""
        if not locks.lock(self.descriptor, timeout, fcntl.LOCK_SH):
            return False
        locks.unlock(self.descriptor)
        return True

    def wait_for_returncode(self, after_lost: bool = False) -> int | None:
        """Wait until the job is over, and return how it ended, or None if it has no status line.

        C nq writes that line just after it unlocks the log, so we poll for up to a second. Pass
        `after_lost` to skip that if the job before had no status line either: after a reboot many
        logs in a row have none, and each would cost a second.
        """
        self.wait()
        deadline = time.monotonic() + (0 if after_lost else _STATUS_LINE_TIMEOUT)
        while (returncode := self.returncode()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return returncode

    def exec_line(self) -> str:
        """The `exec nq ...` line, which may hold quoted newlines. Empty if the log has none."""
        line = os.pread(self.descriptor, 4096, 0)
        if not line.startswith(b"exec "):
            return ""
        end = 0
        while True:
            if (end := line.find(b"\n", end)) < 0:
                end = len(line)
                if not (more := os.pread(self.descriptor, end, end)):
                    break
                line += more
            elif _ends_quoted(line[:end]):
                end += 1
            else:
                break
        return os.fsdecode(line[:end])

    def returncode(self) -> int | None:
        """How the job ended according to the log's last status line, or None if it has none."""
        end = os.fstat(self.descriptor).st_size
        tail = os.pread(self.descriptor, _LONGEST_STATUS_LINE, max(end - _LONGEST_STATUS_LINE, 0))
        if (
            tail.endswith(b".]\n")
            and (returncode := _parse_status_line(tail, tail.rfind(b"\n["))) is not None
        ):
            return returncode
        # A daemon may have written after the status line, so search backwards for it. But a log
        # still marked as running never got one: any such line in it is the job's own output.
        if self.is_marked_running():
            return None
        first = len(os.fsencode(self.exec_line()))
        while end > first:
            start = max(end - _BLOCK, first)
            block = os.pread(self.descriptor, end - start + _LONGEST_STATUS_LINE, start)
            at = len(block)
            while (at := block.rfind(b"\n[", 0, at)) >= 0:
                if (returncode := _parse_status_line(block, at)) is not None:
                    return returncode
            end = start
        return None


def _parse_status_line(data: bytes, at: int) -> int | None:
    """The return code in the status line at offset `at`, or None if no whole one starts there."""
    line, is_whole, _ = data[at : at + _LONGEST_STATUS_LINE].partition(b".]\n")
    for opening, sign in ((_EXITED, 1), (_KILLED, -1)):
        if is_whole and line.startswith(opening) and (number := line[len(opening) :]).isdigit():
            return sign * int(number)
    return None


def _ends_quoted(text: bytes) -> bool:
    """Whether this shell text stops inside single quotes."""
    quoted = False
    for piece in text.split(b"'")[:-1]:
        quoted = not quoted and not piece.endswith(b"\\")
    return quoted


def open_log(path: str, directory: int | None = None) -> Log | None:
    """Open a log for reading. Returns None if it is missing, unreadable or not a regular file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=directory)
    except OSError as error:
        import errno

        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENOMEM):
            raise exits.cannot("open", path, error) from None
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return Log(path, descriptor, directory)
    os.close(descriptor)
    return None

"""A job's log, in the format that C nq shares. The job is unfinished while the log is flocked."""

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
_LATE_STATUS = 1.0
_BLOCK = 64 * 1024
_PLAIN = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=%@:,./"


def quote(words: list[str]) -> str:
    """As sh reads them back."""
    return " ".join(
        word if word and not word.strip(_PLAIN) else "'" + word.replace("'", "'\\''") + "'"
        for word in words
    )


def header(words: list[str]) -> bytes:
    """The first line, which lets `sh JOBID` resubmit the job."""
    return os.fsencode("exec nq " + quote(words))


def status_line(ending: int) -> bytes:
    """An ending is an exit status, or -N for signal N."""
    return (_KILLED if ending < 0 else _EXITED) + b"%d.]\n" % abs(ending)


def status_of(ending: int) -> int:
    return exits.SIGNALLED - ending if ending < 0 else ending


class Log:
    """An open log. It stays readable after it has been moved or removed."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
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
        locks.unlock(self.descriptor)  # Older C nq takes any lock for a job.
        return False

    def has_run_bit(self) -> bool:
        return bool(os.fstat(self.descriptor).st_mode & stat.S_IXUSR)

    def wait(self, timeout: float | None = None) -> bool:
        if not locks.lock(self.descriptor, timeout, fcntl.LOCK_SH):
            return False
        locks.unlock(self.descriptor)
        return True

    def wait_for_ending(self, after_lost: bool = False) -> int | None:
        """C nq writes the status line a moment after the lock is gone, and gives no sign of it.

        A reboot loses a whole run of jobs, and only the first of them is worth that moment.
        """
        self.wait()
        deadline = time.monotonic() + (0 if after_lost else _LATE_STATUS)
        while (ending := self.ending()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return ending

    def exec_line(self) -> str:
        """The header, which may hold quoted newlines. Empty if the log was truncated."""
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

    def ending(self) -> int | None:
        """From the last status line, which a daemon's output may follow. None if there is none."""
        end = os.fstat(self.descriptor).st_size
        tail = os.pread(self.descriptor, _LONGEST_STATUS_LINE, max(end - _LONGEST_STATUS_LINE, 0))
        if tail.endswith(b".]\n") and (ending := _ending_at(tail, tail.rfind(b"\n["))) is not None:
            return ending
        # Nobody has closed a log that still has its run bit, so a line within is the job's output.
        if self.has_run_bit():
            return None
        first = len(os.fsencode(self.exec_line()))
        while end > first:
            start = max(end - _BLOCK, first)
            block = os.pread(self.descriptor, end - start + _LONGEST_STATUS_LINE, start)
            at = len(block)
            while (at := block.rfind(b"\n[", 0, at)) >= 0:
                if (ending := _ending_at(block, at)) is not None:
                    return ending
            end = start
        return None


def _ending_at(data: bytes, at: int) -> int | None:
    """What the status line that begins there says, if a whole one does."""
    line, is_whole, _ = data[at : at + _LONGEST_STATUS_LINE].partition(b".]\n")
    for opening, sign in ((_EXITED, 1), (_KILLED, -1)):
        if is_whole and line.startswith(opening) and (number := line[len(opening) :]).isdigit():
            return sign * int(number)
    return None


def _ends_quoted(text: bytes) -> bool:
    quoted = False
    for piece in text.split(b"'")[:-1]:
        quoted = not quoted and not piece.endswith(b"\\")
    return quoted


def open_log(path: str, directory: int | None = None) -> Log | None:
    """None if it is gone, not ours to read, or no regular file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=directory)
    except OSError as error:
        import errno

        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENOMEM):
            raise exits.cannot("open", path, error) from None
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return Log(path.rpartition("/")[2], descriptor)
    os.close(descriptor)
    return None

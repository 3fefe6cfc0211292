"""Notes on a job: short texts kept beside its log, whose own format is fixed.

A note is an extended attribute of the log, or else a hidden file `.ID.SUBJECT` next to it. Failing
to write one is no error, as the queue may be read-only or the disk full.
"""

import os

from common.jobs import joblog
from common.jobs.joblog import Log

# Where the job runs, its queue's device and inode, and when it started in epoch milliseconds; the
# id of the job that ran it again; and whether `nq -w --status` has reported its failure.
SUBJECTS = ("directory", "queue", "started", "rerun", "reported")
_LONGEST = 64 * 1024


def _file_of(log: Log, subject: str) -> str:
    folder, name = os.path.split(log.path)
    return os.path.join(folder, f".{name}.{subject}")


def read(log: Log, subject: str) -> str:
    """Empty if there is none, as for a job of C nq."""
    try:
        return os.fsdecode(os.getxattr(log.descriptor, f"user.nq.{subject}"))
    except (AttributeError, OSError):
        pass
    if not (note := joblog.open_log(_file_of(log, subject), log.directory)):
        return ""
    data = os.read(note.descriptor, _LONGEST)
    note.close()
    return os.fsdecode(data)


def write(log: Log, subject: str, text: str) -> bool:
    """Returns whether it was stored."""
    try:
        os.setxattr(log.descriptor, f"user.nq.{subject}", os.fsencode(text))
        return True
    except (AttributeError, OSError):
        pass
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    try:
        with open(
            os.open(_file_of(log, subject), flags, 0o666, dir_fd=log.directory), "wb"
        ) as file:
            file.write(os.fsencode(text))
    except OSError:
        return False
    return True


def copy(log: Log, moved: Log) -> None:
    for subject in SUBJECTS:
        if (text := read(log, subject)) and text != read(moved, subject):
            write(moved, subject, text)


def remove(log: Log) -> None:
    """Call it when the log is removed or has moved."""
    for subject in SUBJECTS:
        try:
            os.unlink(_file_of(log, subject), dir_fd=log.directory)
        except OSError:
            continue

"""The queue directory that nq and nqtail share."""

import os

from common.cli import exits
from common.cli.options import Arguments, Option
from common.jobs import joblog
from common.jobs.jobid import JobId, is_id
from common.jobs.joblog import Log
from common.state import directories

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

DIRECTORY = Option("--dir", "DIR", env="NQDIR")
# The variables that name the directories to which finished logs are moved.
ARCHIVES = ("NQDONEDIR", "NQFAILDIR")
# The note "finished" is written only when it saves testing at least this many locks.
_MIN_FINISHED_FOR_NOTE = 32
_LONGEST_NOTE = 1024 * 1024


class Queue:
    """An open queue directory, which holds one log for each job."""

    is_missing = False

    def __init__(self, descriptor: int, path: str = ".") -> None:
        self.descriptor = descriptor
        self.path = path

    @classmethod
    def chosen_by(cls, arguments: Arguments) -> "Queue":
        """Open the directory that --dir or NQDIR names, creating it if it is missing."""
        path = directories.make_directory(
            directories.typed_path(arguments.text("--dir") or "."), 0o777
        )
        return cls(directories.open_directory(path), path)

    @classmethod
    def looked_at(cls, arguments: Arguments) -> "Queue":
        """Open that directory, creating nothing. One that is missing is an empty queue."""
        path = directories.typed_path(arguments.text("--dir") or ".")
        try:
            return cls(os.open(path, os.O_RDONLY | os.O_DIRECTORY), path)
        except OSError as error:
            if os.path.lexists(path) and not os.path.isdir(path):
                raise exits.Failure(f"not a directory: '{path}'") from None
            if isinstance(error, FileNotFoundError):
                return MissingQueue(-1, path)
            action = "open directory" if os.path.isdir(path) else "open or create directory"
            raise exits.cannot(action, path, error) from None

    def listing(self) -> list[str]:
        return os.listdir(self.descriptor)

    def ids(self) -> list[JobId]:
        """The ids of all the logs in the directory, oldest first."""
        return list(map(JobId, sorted(filter(is_id, self.listing()))))

    def open(self, job_id: str) -> Log | None:
        return joblog.open_log(job_id, self.descriptor)

    def locate(self, typed: str) -> Log | None:
        """Open the log with this id or path, looking in NQDONEDIR and NQFAILDIR too."""
        archives = filter(None, map(os.environ.get, ARCHIVES))
        moved = (f"{place}/{os.path.basename(typed)}" for place in archives)
        return self.open(typed) or next(filter(None, map(joblog.open_log, (typed, *moved))), None)

    def no_such_job(self, typed: str) -> exits.Failure:
        return exits.Failure(f"no such job: '{typed}' (in '{self.path}'; see --dir)")

    def newest(self, listing: list[str]) -> Log | None:
        """Open the newest log among these names that can be read."""
        # The comparison picks the names that start with ",". Checking and sorting thousands of
        # names instead would double the cost of queueing a job.
        names = [name for name in listing if "," < name < "-"]
        while names:
            name = max(names)
            if is_id(name) and (log := self.open(name)):
                return log
            names.remove(name)
        return None

    def unfinished(self, listing: list[str], before: str = "-") -> "Iterator[Log]":
        """Open the unfinished logs that sort before `before`, newest first. The caller closes them.

        To avoid testing every lock each time, the note "finished" holds an id up to which all jobs
        are finished, and the number of names up to it. The note is ignored if that number has
        changed, as C nq can add an earlier id when the clock is set back.
        """
        finished_up_to, _, count = self.read_note("finished").partition(" ")
        recent = [name for name in listing if name > finished_up_to]
        if str(len(listing) - len(recent)) != count:
            recent = listing
        finished: list[str] = []
        for name in sorted((name for name in recent if name < before), reverse=True):
            if is_id(name) and (log := self.open(name)):
                if log.is_unfinished():
                    finished.clear()
                    yield log
                else:
                    finished.append(name)
                    log.close()
        if len(finished) >= _MIN_FINISHED_FOR_NOTE:
            finished_up_to = finished[0]
            self.write_note(
                "finished", f"{finished_up_to} {sum(name <= finished_up_to for name in listing)}"
            )

    def identity(self) -> str:
        """Tells this queue's jobs from another's, in a directory to which both move their logs."""
        status = os.fstat(self.descriptor)
        return f"{status.st_dev}:{status.st_ino}"

    def announce_change(self) -> None:
        """Wake the waiting job that watches the directory."""
        try:
            os.utime(self.descriptor)
        except OSError:
            return

    def read_note(self, subject: str) -> str:
        """Return the note on this subject, which is empty if there is none.

        A note is a short text kept in an extended attribute of the directory, or in a hidden file
        where the file system has no such attributes.
        """
        if note := joblog.open_log(f".nq-{subject}", self.descriptor):
            data = os.read(note.descriptor, _LONGEST_NOTE)
            note.close()
            return os.fsdecode(data)
        try:
            return os.fsdecode(os.getxattr(self.descriptor, f"user.nq.{subject}"))
        except (AttributeError, OSError):
            return ""

    def write_note(self, subject: str, text: str) -> None:
        """Store a note. Failure is ignored, as the queue may be read-only or the disk full."""
        name, here = f".nq-{subject}", self.descriptor
        try:
            if not os.access(name, os.F_OK, dir_fd=here):
                os.setxattr(here, f"user.nq.{subject}", text.encode())
                return
        except (AttributeError, OSError):
            pass
        try:
            draft = f"{name}.{os.getpid()}"
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=here)
            try:
                os.write(descriptor, text.encode())
            finally:
                os.close(descriptor)
                os.rename(draft, name, src_dir_fd=here, dst_dir_fd=here)
        except OSError:
            return


class MissingQueue(Queue):
    """A queue whose directory does not exist, and so holds no logs and no notes."""

    is_missing = True

    def listing(self) -> list[str]:
        return []

    def open(self, job_id: str) -> Log | None:
        return None

    def identity(self) -> str:
        return ""

    def read_note(self, subject: str) -> str:
        return ""


def typed_ids(arguments: Arguments) -> list[str]:
    """The ids on the command line, without any blanks or carriage returns around them."""
    return [word.strip() for word in arguments.operands]

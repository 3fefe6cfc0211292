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
ARCHIVES = ("NQDONEDIR", "NQFAILDIR")
# Fewer finished logs than this are probed each time, and leave no note.
_WORTH_A_NOTE = 32


class Queue:
    def __init__(self, descriptor: int, path: str = ".") -> None:
        self.descriptor = descriptor
        self.path = path

    @classmethod
    def chosen_by(cls, arguments: Arguments) -> "Queue":
        path = directories.make_directory(
            directories.typed_path(arguments.text("--dir") or "."), 0o777
        )
        return cls(directories.open_directory(path), path)

    def listing(self) -> list[str]:
        return os.listdir(self.descriptor)

    def ids(self) -> list[JobId]:
        """Oldest first."""
        return list(map(JobId, sorted(filter(is_id, self.listing()))))

    def open(self, job_id: str) -> Log | None:
        return joblog.open_log(job_id, self.descriptor)

    def locate(self, typed: str) -> Log | None:
        """A log by id or path, here or wherever finished logs are moved."""
        archives = filter(None, map(os.environ.get, ARCHIVES))
        moved = (f"{place}/{os.path.basename(typed)}" for place in archives)
        return self.open(typed) or next(filter(None, map(joblog.open_log, (typed, *moved))), None)

    def no_such_job(self, typed: str) -> exits.Failure:
        return exits.Failure(f"no such job: '{typed}' (in '{self.path}'; see --dir)")

    def newest(self, listing: list[str]) -> Log | None:
        # "-" follows ",". Sorting thousands of names to find the last would double a job's cost.
        names = [name for name in listing if "," < name < "-"]
        while names:
            name = max(names)
            if is_id(name) and (log := self.open(name)):
                return log
            names.remove(name)
        return None

    def unfinished(self, listing: list[str], before: str = "-") -> "Iterator[Log]":
        """The unfinished jobs, newest first. The caller closes them.

        A note says that the N names up to some id are all finished, and spares us probing them
        while there are still N. C nq, with its clock set back, may add an earlier one.
        """
        mark, _, count = self.read_note("finished").partition(" ")
        recent = [name for name in listing if name > mark]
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
        if len(finished) >= _WORTH_A_NOTE:
            mark = finished[0]
            self.write_note("finished", f"{mark} {sum(name <= mark for name in listing)}")

    def read_note(self, subject: str) -> str:
        """Notes are attributes of the directory where it takes them, or else hidden files."""
        if note := joblog.open_log(f".nq-{subject}", self.descriptor):
            data = os.read(note.descriptor, 256)
            note.close()
            return os.fsdecode(data)
        try:
            return os.fsdecode(os.getxattr(self.descriptor, f"user.nq.{subject}"))
        except (AttributeError, OSError):
            return ""

    def write_note(self, subject: str, text: str) -> None:
        """Those who may only read the queue, or find the disk full, do without."""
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


def typed_ids(arguments: Arguments) -> list[str]:
    """Ids that came through a file or a Windows editor may have blanks around them."""
    return [word.strip() for word in arguments.operands]

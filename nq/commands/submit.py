"""nq COMMAND: what the command line and the caller's situation say about a new job."""

import os
import stat

from runutils.common.cli import messages
from runutils.common.cli.options import Arguments, whole_number
from runutils.common.jobs.queuedir import ARCHIVES, Queue
from runutils.common.streams import output
from runutils.common.system import descriptors
from runutils.nq.running import single
from runutils.nq.running.schedule import MOST_JOBS
from runutils.nq.running.submission import PREVIOUS, Submission

# Each job that a loop queues may get a copy of what the loop has yet to read.
_LONGEST_COPY = 1024 * 1024


def limit_of(arguments: Arguments) -> int:
    return arguments.get("--jobs", whole_number(1, MOST_JOBS), 1)


def settings_of_caller() -> dict[str, str]:
    """What a job takes from whoever queues it, and a rerun must have again."""
    os.umask(umask := os.umask(0o077))
    settings = {"umask": f"{umask:03o}"}
    try:
        settings["directory"] = os.getcwd()
    except OSError:
        pass  # It has been removed.
    for variable in ARCHIVES:
        if archive := os.environ.get(variable):
            settings[variable] = os.path.join(settings.get("directory", ""), archive)
            try:
                os.makedirs(archive, exist_ok=True)
            except OSError:
                continue  # If it still fails when the job ends, the log will say so.
    return settings


def submission_of(arguments: Arguments, queue: Queue) -> Submission:
    submission = Submission(queue)
    submission.command = arguments.command()
    submission.options = arguments.words[: -len(submission.command)]
    submission.settings = settings_of_caller() | {"jobs": str(limit_of(arguments))}
    for name in filter(arguments.has, ("--remove-log", "--first", "--if-ok", "--if-all-ok")):
        submission.settings[name[2:]] = PREVIOUS if name == "--if-ok" else ""
    return submission


def _describe_stdin() -> dict[str, str]:
    """Its path and offset, or an empty path if it cannot be opened again. Nothing for none."""
    status = os.fstat(0)
    if os.isatty(0) or descriptors.was_closed(0) or os.path.samestat(status, os.stat(os.devnull)):
        return {}
    try:
        if not stat.S_ISFIFO(status.st_mode) and (path := descriptors.path_of(0)):
            return {"stdin": path, "offset": str(os.lseek(0, 0, os.SEEK_CUR))}
    except OSError:
        pass
    return {"stdin": ""}


def _stop_sharing_stdin() -> None:
    """A file that has been read from may be a loop's, which would lose its place to the job."""
    if not stat.S_ISREG(os.fstat(0).st_mode) or not (offset := os.lseek(0, 0, os.SEEK_CUR)):
        return
    if (own := descriptors.reopen(0)) is not None:
        os.lseek(own, offset, os.SEEK_SET)
    elif (own := _copy_of_stdin(offset)) is None:
        messages.say("the job cannot read stdin, a file that is being read already; use -n or <")
        own = os.open(os.devnull, os.O_WRONLY)  # Reading fails, instead of seeming empty.
    os.dup2(own, 0)
    os.close(own)


def _copy_of_stdin(offset: int) -> int | None:
    """A file with the rest of stdin, or None if that is too long or cannot be stored."""
    import tempfile

    if (size := max(os.fstat(0).st_size - offset, 0)) > _LONGEST_COPY:
        return None
    try:
        with tempfile.TemporaryFile() as copy:
            copy.write(os.pread(0, size, offset))
            copy.seek(0)
            return os.dup(copy.fileno())
    except OSError:
        return None


def tell_if_paused(queue: Queue) -> None:
    """A person who has just queued something would otherwise wait for it in vain."""
    if os.isatty(2) and queue.is_paused():
        messages.say("the queue is paused, so nothing starts until nq --resume")


def submit(arguments: Arguments, queue: Queue) -> str:
    submission = submission_of(arguments, queue)
    if not arguments.has("--no-stdin"):
        submission.settings |= _describe_stdin()
        _stop_sharing_stdin()
    job_id = single.submit(submission, [])
    messages.log(f"queued {job_id} in {queue.path}")
    tell_if_paused(queue)
    if not arguments.has("--quiet"):
        output.write(1, f"{job_id}\n".encode())
    return job_id


def run(queue: Queue, arguments: Arguments) -> int:
    submit(arguments, queue)
    return 0

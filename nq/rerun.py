"""nq --rerun: queueing finished jobs again, from the first lines of their logs."""

import fcntl
import os
import shlex
from typing import NamedTuple

from common.cli import exits
from common.cli.options import STANDARD, Arguments, whole_number
from common.jobs import notes
from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import ARCHIVES, Queue
from common.state import directories, locks
from common.streams import output
from nq import failures, order
from nq.options import MOST_JOBS, OPTIONS
from nq.submit import Submission, submit

_TABLE = (*STANDARD, *OPTIONS)


class Finished(NamedTuple):
    name: str
    line: str
    directory: str
    # Whether it failed or succeeded by itself, and so was not skipped, cancelled or lost.
    has_run: bool
    is_ours: bool


class History:
    """The order in which the jobs that still have logs were queued, and which reran which."""

    def __init__(self, queue: Queue) -> None:
        self._origins: dict[str, str] = {}
        self._before: dict[str, str] = {}
        self._failed: set[str] = set()
        names = set(queue.listing())
        for archive in filter(None, map(os.environ.get, ARCHIVES)):
            names.update(os.listdir(archive) if os.access(archive + "/.", os.R_OK) else ())
        previous = ""
        for name in sorted(filter(is_id, names)):
            if log := queue.locate(name):
                if notes.read(log, "queue") in ("", queue.identity()):
                    self._before[name], previous = previous, name
                    if log.returncode():
                        self._failed.add(name)
                    if successor := notes.read(log, "rerun"):
                        self.add_rerun(name, successor)
                log.close()

    def add_rerun(self, name: str, successor: str) -> None:
        self._origins[successor] = self.origin(name)

    def origin(self, name: str) -> str:
        """The id under which the job was first queued."""
        return self._origins.get(name, name)

    def prerequisite(self, job: Finished) -> str:
        """The origin of the job on which its --if-ok depended, or "" if that log is gone."""
        before = self._before.get(job.name, "")
        # A job that ran after a failure depended on another job, which succeeded with -c.
        return "" if job.has_run and before in self._failed else self.origin(before)


def rerun(queue: Queue, ids: list[str], arguments: Arguments) -> int:
    if bool(ids) == arguments.has("--failed"):
        raise exits.Failure("--rerun takes either job ids or --failed")
    arguments.get("--jobs", whole_number(1, MOST_JOBS), 1)
    if queue.is_missing:
        if ids:
            raise queue.no_such_job(ids[0])
        exits.say(f"no such directory, so nothing has failed: '{queue.path}'")
        return 0
    _make_paths_absolute(queue)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(0, True)
    lock_path = f"{queue.path}/.nq-rerun"
    _lock(lock_path)
    try:
        return _queue_all(queue, ids, arguments)
    finally:
        directories.remove(lock_path)


def _make_paths_absolute(queue: Queue) -> None:
    """They are relative to the caller's directory, which the jobs do not share."""
    here = os.getcwd()
    queue.path = os.path.join(here, queue.path)
    for variable in ("NQDIR", *ARCHIVES):
        if path := os.environ.get(variable):
            path = os.path.expanduser(path) if variable == "NQDIR" else path
            os.environ[variable] = os.path.join(here, path)


def _lock(path: str) -> None:
    """Exclude other reruns until we exit, with a record lock, which jobs do not inherit."""
    while True:
        descriptor = directories.open_file(path, os.O_RDWR)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        if locks.is_at(descriptor, path):
            return
        os.close(descriptor)


def _queue_all(queue: Queue, ids: list[str], arguments: Arguments) -> int:
    here = os.getcwd()
    jobs: dict[str, tuple[str, Finished]] = {}
    for typed in ids or failures.not_rerun(queue):
        if log := queue.locate(typed):
            jobs[log.name] = typed, _read(log)
            log.close()
        elif ids:
            raise queue.no_such_job(typed)
    history = History(queue)
    left_out: set[str] = set()
    for name in sorted(jobs, key=lambda name: (history.origin(name), name)):
        typed, job = jobs[name]
        try:
            if not ids and not job.is_ours:
                raise exits.Failure("it is another user's; name it to run it as yourself")
            words = _words(job, arguments, queue, history, left_out)
            _enter(job, here)
        except exits.Failure as failure:
            exits.say(f"cannot rerun {name}: {failure}")
            left_out.add(history.origin(name))
            continue
        submission = Submission(Arguments(_TABLE, words), queue)
        submission.quiet = True
        # A relative path means what it did in the caller's directory.
        path = os.path.join(here, typed) if "/" in typed else typed
        history.add_rerun(name, new_id := _submit_in_place_of(path, submission, queue))
        os.chdir(here)
        if not arguments.has("--quiet"):
            output.write(1, f"{new_id}\n".encode())
    return exits.FAILED if left_out else 0


def _read(log: Log) -> Finished:
    if log.is_unfinished():
        raise exits.Failure(f"the job is not over yet: '{log.name}'")
    returncode = log.returncode()
    return Finished(
        log.name,
        log.exec_line(),
        notes.read(log, "directory"),
        has_run=returncode is not None and returncode >= 0 and returncode != exits.FAILED,
        is_ours=os.fstat(log.descriptor).st_uid == os.geteuid(),
    )


def _words(
    job: Finished, caller: Arguments, queue: Queue, history: History, left_out: set[str]
) -> list[str]:
    """The job's command line, with the options that still apply."""
    try:
        old = Arguments(_TABLE, shlex.split(job.line)[2:])
        command = old.command()
        old.get("--jobs", whole_number(1, MOST_JOBS), 1)
    except (ValueError, exits.Failure):
        raise exits.Failure("its log does not begin with a command") from None
    words = ["-c"] if old.has("--remove-log") or caller.has("--remove-log") else []
    if source := next((each for each in (caller, old) if each.has("--jobs")), None):
        words += ["-j", source.text("--jobs")]
    if old.has("--if-all-ok"):
        words.append("--if-all-ok")
    if old.has("--if-ok") and (needed := history.prerequisite(job)):
        if needed in left_out:
            raise exits.Failure("it depends on a job that was not rerun")
        last = order.last_submitted(queue)[0]
        if last != needed and history.origin(last) == needed:
            words.append("--if-ok")
    return [*words, *(["--"] if command[0].startswith("-") else []), *command]


def _enter(job: Finished, here: str) -> None:
    if not job.directory:
        exits.say(f"the directory of {job.name} is unknown, so it runs in this one")
    try:
        os.chdir(job.directory or here)
    except OSError as error:
        raise exits.cannot("enter its directory", job.directory, error) from None
    os.environ["PWD"] = job.directory or here


def _submit_in_place_of(path: str, submission: Submission, queue: Queue) -> str:
    def note(text: str) -> bool:
        if not (log := queue.locate(path)):
            return True
        is_stored = notes.write(log, "rerun", text)
        log.close()
        return is_stored

    # With --if-all-ok, the new job may look for failures before we know its id.
    if "--if-all-ok" in submission.words:
        note(os.path.basename(path))
    try:
        new_id = submit(submission)
    except BaseException:
        note("")
        raise
    if not note(new_id):
        exits.say(f"cannot note the rerun, so the job still counts as failed: '{path}'")
    return new_id

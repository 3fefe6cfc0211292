"""nq --rerun: queueing finished jobs again, as they were queued.

The new job's row names the old job, so one write both queues it and stops the old one counting.
"""

import os

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs import jobid
from runutils.common.jobs.history import History, typed_ids, wanted_states
from runutils.common.jobs.queuedir import ARCHIVES, Queue
from runutils.common.jobs.records import Job
from runutils.nq.commands import each, submit
from runutils.nq.running import environments, single
from runutils.nq.running.submission import Submission

_KEPT = "directory umask stdin offset jobs remove-log if-all-ok marker columns"
_FAILED_WAKE = b"ModuleNotFoundError: No module named 'nq'\n"


def run(queue: Queue, arguments: Arguments) -> int:
    ids, states = typed_ids(arguments, queue), wanted_states(arguments)
    if bool(ids) == bool(arguments.has("--failed") or states):
        raise exits.Failure("--rerun takes either job ids or --failed or --state")
    submit.limit_of(arguments)
    if queue.is_missing:
        if ids:
            raise queue.no_such_job(ids[0])
        messages.say(f"no such directory, so nothing has failed: '{queue.path}'")
        return 0
    # These are relative to the caller's directory, which the jobs do not share.
    queue.path = os.path.abspath(queue.path)
    for variable in "NQDIR", *ARCHIVES:
        if path := os.environ.get(variable):
            path = os.path.expanduser(path) if variable == "NQDIR" else path
            os.environ[variable] = os.path.abspath(path)
    with queue:
        queue.make_state()
    # One rerun at a time. Our children keep this lock until their jobs are in the queue.
    each.lock_for_reruns(queue)
    history = History(queue)
    history.scan()
    named = {job: None for typed in ids for job in history.get(typed).jobs}
    jobs = list(named) if ids else _chosen(history, states, arguments.has("--failed"))
    for job in jobs:
        if not job.is_over:
            raise exits.Failure(f"the job is not over yet: '{job.id}'")
    status = Rerun(history, arguments).queue_all(jobs)
    if jobs:
        submit.tell_if_paused(queue)
    return status


def _chosen(history: History, states: set[str], only_failed: bool) -> list[Job]:
    jobs = history.jobs()
    if only_failed:
        jobs = [job for job in history.failures() if not job.is_cancelled]
        for name, record in history.records.items():
            if record.is_cut_short:
                messages.say(f"only {len(record.jobs)} lines of a list were queued: '{name}'")
    chosen = []
    for job in jobs:
        if states and ("rerun" if job.rerun else job.state) not in states:
            continue
        if _ran_unsupervised(history.queue, job):
            messages.say(f"this job ran during an upgrade; name it to run it again: '{job.id}'")
        else:
            chosen.append(job)
    return chosen


def _ran_unsupervised(queue: Queue, job: Job) -> bool:
    """Whether the job is lost only because its supervisor, parked by 2.0.0, could not wake.

    The first job that waits is not parked, so it runs all the same. Only its log tells.
    """
    if job.state != "lost" or not job.started or (log := queue.open(job.id)) is None:
        return False
    with open(log, "rb") as file:
        pieces = iter(lambda: file.readline(1 << 20), b"")
        return any(piece.endswith(_FAILED_WAKE) for piece in pieces)


class Rerun:
    def __init__(self, history: History, arguments: Arguments) -> None:
        self._history = history
        self._arguments = arguments
        self._caller = submit.settings_of_caller()
        self._caller_environment = dict(os.environb)
        # By each job's origin: its new id, or "" if it was left out.
        self._new_ids: dict[str, str] = {}

    def queue_all(self, jobs: list[Job]) -> int:
        status = 0
        for batch in self._batches(jobs):
            try:
                submission = self._prepare(batch[0])
            except exits.Failure as failure:
                more = f" and {len(batch) - 1} more" if batch[1:] else ""
                messages.say(f"cannot rerun {batch[0].id}{more}: {failure}")
                ids, status = [""] * len(batch), exits.FAILED
            else:
                ids = self._queue(submission, batch)
                each.print_ids(ids, self._arguments)
            self._new_ids.update(zip((job.origin for job in batch), ids, strict=True))
        return status

    def _batches(self, jobs: list[Job]) -> list[list[Job]]:
        """In the order in which they were first queued. The lines of a list stay a list."""
        batches: list[list[Job]] = []
        lists: dict[tuple[object, ...], list[Job]] = {}
        for job in sorted(jobs, key=lambda job: (jobid.split(job.origin), job.id)):
            record = job.record
            key = jobid.split(job.origin)[0], record.settings.get("environment"), record.owner
            batch = lists.get(key) if record.is_list else None
            # In a list each line needs the one before, so a gap in a chain starts another list.
            needed = self._history.prerequisite(job)
            if not batch or (needed and needed.origin != batch[-1].origin):
                batch = lists[key] = []
                batches.append(batch)
            batch.append(job)
        return batches

    def _prepare(self, job: Job) -> Submission:
        """Take on the job's environment, directory and so on, for our children to inherit."""
        record, old, arguments = job.record, job.record.settings, self._arguments
        if not arguments.operands and record.owner != os.geteuid():
            raise exits.Failure("it is another user's; name it to run it as yourself")
        if not record.command:
            raise exits.Failure("its log does not begin with a command")
        settings = self._caller | {key: old[key] for key in _KEPT.split() if key in old}
        if arguments.has("--jobs") or not settings.get("jobs", "").isdecimal():
            settings["jobs"] = str(submit.limit_of(arguments))
        if arguments.has("--remove-log"):
            settings["remove-log"] = ""
        if "if-ok" in old:
            settings["if-ok"] = self._new_prerequisite(job)
        self._restore_environment(job, settings)
        _enter(settings)
        options = [f"--{key}" for key in ("remove-log", "if-ok", "if-all-ok") if key in settings]
        options += ["-n"] * record.is_list + ["-j", settings["jobs"]] * (settings["jobs"] != "1")
        new = Submission(self._history.queue)
        new.settings, new.options, new.command = settings, [*options, "--"], record.command
        new.is_rerun = True
        return new

    def _new_prerequisite(self, job: Job) -> str:
        if not (needed := self._history.prerequisite(job)):
            return ""
        if not (job_id := self._new_ids.get(needed.origin, self._history.latest(needed).id)):
            raise exits.Failure("it depends on a job that was not rerun")
        return job_id

    def _restore_environment(self, job: Job, settings: dict[str, str]) -> None:
        """Take on the job's own if it is known and wanted, or else the caller's."""
        old, wants_old = job.record.settings, not self._arguments.has("--new-env")
        _set_environment(self._caller_environment)
        if "environment" not in old or job.record.owner != os.geteuid():
            where = "this one" if "directory" in old else "this one, and in this directory"
            if wants_old or "directory" not in old:
                messages.say(f"the environment of {job.id} is unknown, so it runs in {where}")
        elif wants_old:
            if not (environment := environments.load(old["environment"])):
                raise exits.Failure("its environment is gone; --new-env gives it yours")
            _set_environment(environment)
            for key in ARCHIVES:
                settings.pop(key, None)
                settings |= {key: old[key]} if key in old else {}

    def _queue(self, submission: Submission, batch: list[Job]) -> list[str]:
        links = [each.link_to(job) for job in batch]
        if not batch[0].record.is_list:
            return [single.submit(submission, links)]
        new = each.NewList(submission)
        rows = ((link, ("line", job.line)) for link, job in zip(links, batch, strict=True))
        ids = new.add([field for row in rows for field in row])
        new.close()
        return ids


def _set_environment(environment: dict[bytes, bytes]) -> None:
    os.environb.clear()
    os.environb.update(environment)


def _enter(settings: dict[str, str]) -> None:
    """Take on the directory, stdin and umask of these settings."""
    directory = settings.get("directory", "")
    with exits.TryingTo("enter its directory", directory):
        os.chdir(directory)
    path = settings.get("stdin", os.devnull)
    with exits.TryingTo("open its stdin", path):
        # A pipe's bytes are gone. As from nohup, reading then fails instead of seeming empty.
        stdin = os.open(path, os.O_RDONLY) if path else os.open(os.devnull, os.O_WRONLY)
        if offset := int(settings.get("offset", 0)):
            os.lseek(stdin, offset, os.SEEK_SET)
    os.dup2(stdin, 0)
    os.close(stdin)
    os.umask(int(settings["umask"], 8))
    if os.path.realpath(os.environ.get("PWD", directory)) != directory:
        os.environ["PWD"] = directory

"""nq --rerun: queueing finished jobs again, as they were queued.

The new job's row names the old job, so one write both queues it and stops the old one counting. An
interrupted rerun therefore leaves each failure either queued again or untouched. The queue's rerun
lock is held from before the history is read until the last job is queued, so a second rerun sees
what the first has done.

A job inherits its directory, stdin, umask and environment from the process that queues it. So
before we queue each job, we take those on ourselves.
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

# The settings that a job keeps when it is rerun.
_KEPT = (
    "directory",
    "umask",
    "stdin",
    "offset",
    "jobs",
    "remove-log",
    "if-all-ok",
    "marker",
    "columns",
)
_FAILED_WAKE = b"ModuleNotFoundError: No module named 'nq'\n"


def run(queue: Queue, arguments: Arguments) -> int:
    ids, states = typed_ids(arguments, queue), wanted_states(arguments)
    only_failed = arguments.has("--failed")
    if bool(ids) == bool(only_failed or states):
        raise exits.Failure("--rerun takes either job ids or --failed or --state")
    submit.limit_of(arguments)  # Refuses a bad -j, even if there is nothing to rerun.
    if queue.is_missing:
        if ids:
            raise queue.no_such_job(ids[0])
        messages.say(f"no such directory, so nothing has failed: '{queue.path}'")
        return 0
    _make_paths_absolute(queue)
    with queue:
        queue.make_state()
    # Our children keep this lock until their jobs are in the queue.
    each.lock_for_reruns(queue)
    history = History(queue)
    history.scan()
    jobs = _named(history, ids) if ids else _chosen(history, states, only_failed)
    for job in jobs:
        if not job.is_over:
            raise exits.Failure(f"the job is not over yet: '{job.id}'")
    status = Rerun(history, arguments).queue_all(jobs)
    if jobs:
        submit.tell_if_paused(queue)
    return status


def _make_paths_absolute(queue: Queue) -> None:
    """These paths start from the caller's directory, which we leave for those of the jobs."""
    queue.path = os.path.abspath(queue.path)
    if path := os.environ.get("NQDIR"):
        os.environ["NQDIR"] = os.path.abspath(os.path.expanduser(path))
    for variable in ARCHIVES:
        if path := os.environ.get(variable):
            os.environ[variable] = os.path.abspath(path)


def _named(history: History, ids: list[str]) -> list[Job]:
    """The jobs that these ids name, each once."""
    return list(dict.fromkeys(job for typed in ids for job in history.get(typed).jobs))


def _chosen(history: History, states: set[str], only_failed: bool) -> list[Job]:
    """The jobs that --failed and --state select."""
    if only_failed:
        jobs = [job for job in history.failures() if not job.is_cancelled]
        for name, record in history.records.items():
            if record.is_cut_short:
                messages.say(f"only {len(record.jobs)} lines of a list were queued: '{name}'")
    else:
        jobs = history.jobs()
    chosen = []
    for job in jobs:
        # Unlike in a listing, a success that was rerun is no longer `done`, or it would run twice.
        state = "rerun" if job.rerun else job.state
        if states and state not in states:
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
    """Queues jobs again, in batches. A batch is a single job, or lines that become one new list."""

    def __init__(self, history: History, arguments: Arguments) -> None:
        self._history = history
        self._arguments = arguments
        self._caller_settings = submit.settings_of_caller()
        self._caller_environment = dict(os.environb)
        # Both go by a job's origin: the new ids so far, and the jobs that we could not queue.
        self._new_ids: dict[str, str] = {}
        self._left_out: set[str] = set()

    def queue_all(self, jobs: list[Job]) -> int:
        """Queue those that can be, and return nq's exit status."""
        status = 0
        for batch in self._batches(jobs):
            origins = [job.origin for job in batch]
            try:
                submission = self._prepare(batch[0])
            except exits.Failure as failure:
                more = f" and {len(batch) - 1} more" if len(batch) > 1 else ""
                messages.say(f"cannot rerun {batch[0].id}{more}: {failure}")
                self._left_out.update(origins)
                status = exits.FAILED
            else:
                ids = _queue(submission, batch)
                each.print_ids(ids, self._arguments)
                self._new_ids.update(zip(origins, ids, strict=True))
                self._left_out.difference_update(origins)
        return status

    def _batches(self, jobs: list[Job]) -> list[list[Job]]:
        """Group the jobs, in the order in which they were first queued.

        Lines share a batch if they were first queued in one list, and have the same environment
        and owner. With --if-ok each line of a list needs the one before it, so a gap in such a
        chain begins another batch.
        """
        batches: list[list[Job]] = []
        open_batches: dict[tuple[object, ...], list[Job]] = {}
        for job in sorted(jobs, key=lambda job: (jobid.split(job.origin), job.id)):
            record = job.record
            key = jobid.record_of(job.origin), record.settings.get("environment"), record.owner
            batch = open_batches.get(key) if record.is_list else None
            needed = self._history.prerequisite(job)
            if not batch or (needed and needed.origin != batch[-1].origin):
                batch = open_batches[key] = []
                batches.append(batch)
            batch.append(job)
        return batches

    def _prepare(self, job: Job) -> Submission:
        """Take on the job's environment, directory and so on, for our children to inherit."""
        record = job.record
        if not self._arguments.operands and record.owner != os.geteuid():
            raise exits.Failure("it is another user's; name it to run it as yourself")
        if not record.command:
            raise exits.Failure("its log does not begin with a command")
        settings = self._settings_for(job)
        self._restore_environment(job, settings)
        _enter(settings)
        new = Submission(self._history.queue)
        new.settings = settings
        new.options = _options_for(settings, record.is_list)
        new.command = record.command
        new.is_rerun = True
        return new

    def _settings_for(self, job: Job) -> dict[str, str]:
        """Our options come first, then the job's old settings, and last the caller's."""
        old = job.record.settings
        settings = self._caller_settings | {key: old[key] for key in _KEPT if key in old}
        if self._arguments.has("--jobs") or not settings.get("jobs", "").isdecimal():
            settings["jobs"] = str(submit.limit_of(self._arguments))
        if self._arguments.has("--remove-log"):
            settings["remove-log"] = ""
        if "if-ok" in old:
            needed = self._history.prerequisite(job)
            settings["if-ok"] = self._latest_id(needed) if needed else ""
        return settings

    def _latest_id(self, needed: Job) -> str:
        """The latest run of a job that --if-ok needs, which we may just have queued."""
        if needed.origin in self._left_out:
            raise exits.Failure("it depends on a job that was not rerun")
        return self._new_ids.get(needed.origin) or self._history.latest(needed).id

    def _restore_environment(self, job: Job, settings: dict[str, str]) -> None:
        """Take on the job's own if it is known and wanted, or else the caller's."""
        old, wants_old = job.record.settings, not self._arguments.has("--new-env")
        _set_environment(self._caller_environment)
        is_known = "environment" in old and job.record.owner == os.geteuid()
        if not is_known:
            unknown = f"the environment of {job.id} is unknown, so it runs in this one"
            if "directory" not in old:
                messages.say(f"{unknown}, and in this directory")
            elif wants_old:
                messages.say(unknown)
        elif wants_old:
            if not (environment := environments.load(old["environment"])):
                raise exits.Failure("its environment is gone; --new-env gives it yours")
            _set_environment(environment)
            # Where the log moves to is part of that environment.
            for variable in ARCHIVES:
                settings.pop(variable, None)
                if variable in old:
                    settings[variable] = old[variable]


def _options_for(settings: dict[str, str], is_list: bool) -> list[str]:
    """The words before the command in the first line of the new job's log."""
    options = [f"--{key}" for key in ("remove-log", "if-ok", "if-all-ok") if key in settings]
    if is_list:
        options.append("-n")
    if settings["jobs"] != "1":
        options += ["-j", settings["jobs"]]
    return [*options, "--"]


def _queue(submission: Submission, batch: list[Job]) -> list[str]:
    """Queue a rerun of each job, and return the new ids."""
    if not batch[0].record.is_list:
        return [single.submit(submission, [each.link_to(batch[0])])]
    fields = []
    for job in batch:
        fields += [each.link_to(job), ("line", job.line)]
    new = each.NewList(submission)
    ids = new.add(fields)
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

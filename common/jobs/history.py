"""Finding the jobs of a queue: one by its id, or all that are known."""

import os

from runutils.common.cli import exits
from runutils.common.cli.options import Arguments
from runutils.common.jobs import jobid, joblog
from runutils.common.jobs.queuedir import ARCHIVES, Queue
from runutils.common.jobs.records import FAILURES, Job, Jobs, Record, parse_states

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from runutils.common.jobs.foreign import ForeignRecord

_MOST_HELD = 256
_LONGEST_PID = 10


def typed_ids(arguments: Arguments, queue: Queue) -> list[str]:
    """The ids and paths of logs on the command line, with each pid replaced by its job's id.

    Blanks and CRs around them are dropped.
    """
    words = [word.strip() for word in arguments.operands]
    others = [word for word in words if not _names_a_log(word)]
    pids = {word: int(word) for word in others if word.isdecimal() and len(word) <= _LONGEST_PID}
    ids = History(queue).ids_by_pid(set(pids.values())) if pids else {}
    for word in others:
        if word not in pids:
            raise exits.Failure(f"not a job id: '{word}' (nq -l lists them)")
        if pids[word] not in ids:
            raise exits.Failure(f"not a job id, nor the pid of a job in '{queue.path}': '{word}'")
    return [ids[pids[word]] if word in pids else word for word in words]


def _names_a_log(word: str) -> bool:
    if jobid.is_id(os.path.basename(word)):
        return True
    if (log := joblog.open_regular(word)) is None:
        return False
    with open(log, "rb", buffering=0):
        return os.read(log, 5) == b"exec "


def archived_names(variable: str) -> list[str]:
    """The names in the directory that NQDONEDIR or NQFAILDIR gives, if we can read it."""
    archive = os.environ.get(variable)
    return os.listdir(archive) if archive and os.access(f"{archive}/.", os.R_OK) else []


def wanted_states(arguments: Arguments) -> set[str]:
    return {state for states in arguments.all("--state", parse_states) for state in states}


def hold_logs(jobs: list[Job]) -> None:
    """Keep the first few logs open, as -c removes a log when its job ends."""
    for job in jobs[: min(_MOST_HELD, os.sysconf("SC_OPEN_MAX") // 4)]:
        job.hold_log()


class Selection:
    """What an id names: a whole record, or one line of a list."""

    def __init__(self, record: Record, line: Job | None = None) -> None:
        self.record = record
        self.line = line

    @property
    def jobs(self) -> Jobs | list[Job]:
        return [self.line] if self.line else self.record.jobs

    @property
    def is_over(self) -> bool:
        return self.line.is_over if self.line else self.record.is_over


class History:
    """The records of one queue, each loaded when it is first needed."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.records: dict[str, Record] = {}
        # For each record, a byte for each job: whether the last `scan` saw its log in the queue.
        self._logs_seen: dict[str, bytearray] = {}
        self._listing: set[str] | None = None
        # The names in NQFAILDIR at the last `scan`.
        self._archived: set[str] = set()
        self._elsewhere: dict[str, History] = {}

    @property
    def listing(self) -> set[str]:
        """The names in the queue's directory, read when they are first needed after a `scan`."""
        if self._listing is None:
            self._listing = set(self.queue.listing())
        return self._listing

    def find(self, typed: str) -> Selection | None:
        """What an id or a log's path names."""
        place, job_id = os.path.split(typed)
        name, number = jobid.split(job_id)
        if place and (other := self._history_at(place)) and other.queue.has_state(name):
            return other.find(job_id)
        record = self.records.get(job_id) or self.records.get(name)
        record = record or self._load(name) or self.load_foreign(job_id, place)
        if not record:
            return None
        if record.name == job_id:
            return Selection(record)
        return Selection(record, Job(record, number)) if 0 < number <= len(record.jobs) else None

    def get(self, typed: str) -> Selection:
        """Like `find`, but an unknown id is an error."""
        if found := self.find(typed):
            return found
        raise self.queue.no_such_job(typed)

    def job(self, job_id: str) -> Job | None:
        """The job with that id. For a list's id, its last line."""
        found = self.find(job_id) if job_id else None
        return found.jobs[-1] if found and found.jobs else None

    def ids_by_pid(self, pids: set[int]) -> dict[int, str]:
        """For each of these pids that a job has had, the id of the last job to get it."""
        self.scan()
        # Each is the time at which the process was made, the job's id, and the pid.
        holders = [
            (job.started if record.is_list else job.queued, job.id, job.pid)
            for record in self.records.values()
            for job in record.jobs
            if job.pid in pids
        ]
        for variable in ARCHIVES:  # C nq's logs there are in no record.
            names = (name for name in archived_names(variable) if jobid.pid(name) in pids)
            holders += [(jobid.milliseconds(name), name, jobid.pid(name)) for name in names]
        return {pid: job_id for _, job_id, pid in sorted(holders) if pid}

    def _history_at(self, place: str) -> "History | None":
        if place not in self._elsewhere and os.access(f"{place}/.", os.R_OK):
            other, ours = os.open(place, os.O_RDONLY), self.queue.descriptor
            is_ours = not self.queue.is_missing and os.path.sameopenfile(other, ours)
            self._elsewhere[place] = self if is_ours else History(Queue(other, place))
        return self._elsewhere.get(place)

    def _load(self, name: str) -> Record | None:
        if not jobid.is_id(name):
            return None
        record = Record(self.queue, name)
        record.refresh()
        if not (record.jobs or (record.is_list and record.settings)):
            return None  # It is missing, unreadable or damaged.
        self.records[name] = record
        return record

    def load_foreign(
        self, name: str, place: str = "", held: int | None = None
    ) -> "ForeignRecord | None":
        """Load a job that has only a log. `held` is that log, open, in case it has been removed."""
        from runutils.common.jobs.foreign import ForeignRecord

        if not place and not jobid.is_id(name):
            place = "."  # A log under another name is a path, and not in the queue.
        record = ForeignRecord(self.queue, name, place)
        if held is not None:
            record.held_logs[1] = held
        record.refresh()
        if record.owner < 0 or (jobid.is_list(name) and not record.is_alive):
            return None
        self.records[name] = record
        return record

    def scan(self) -> list[Record]:
        """Load the records that we do not have yet, and return those."""
        known = set(self.records)
        for name in set(os.listdir(self.queue.state) if self.queue.state >= 0 else ()) - known:
            self._load(name)
        self._scan_logs()
        self._scan_failures()
        self.records = dict(sorted(self.records.items()))
        new = [record for name, record in self.records.items() if name not in known]
        for record in [record for record in self.records.values() if record.has_reruns]:
            self._link_reruns(record)
        return new

    def _scan_logs(self) -> None:
        """Note whose logs are in the queue, without keeping a million names. Load C nq's jobs."""
        self._listing = None
        self._logs_seen = {name: bytearray(len(each.jobs)) for name, each in self.records.items()}
        if self.queue.is_missing:
            return
        with os.scandir(self.queue.descriptor) as entries:
            for entry in entries:
                if jobid.is_id(entry.name):
                    self._note_log(entry.name)

    def _note_log(self, job_id: str) -> None:
        name, number = jobid.split(job_id)
        record = self.records.get(job_id) or self.records.get(name)
        if not record:
            # A record is made before its log, so in this order none of our logs looks foreign.
            if not (record := self._load(name) or self.load_foreign(job_id)):
                return
            self._logs_seen[record.name] = bytearray(len(record.jobs))
        seen = self._logs_seen[record.name]
        if not record.is_list:
            seen[0] = True
        elif job_id != record.name and 0 < number <= len(seen):  # The list's own file is no log.
            seen[number - 1] = True

    def _link_reruns(self, record: Record) -> None:
        """Tell the jobs that this record ran again."""
        for job in record.jobs:
            old_id = job.reruns
            is_known = old_id in self.records or jobid.record_of(old_id) in self.records
            if is_known and (earlier := self.job(old_id)) and earlier.rerun < job.id:
                earlier.rerun = job.id

    def _scan_failures(self) -> None:
        """C nq's logs in NQFAILDIR name no queue, so they count for all that share it."""
        if self.queue.is_missing or not (archive := os.environ.get("NQFAILDIR")):
            return
        seen, self._archived = self._archived, set(archived_names("NQFAILDIR"))
        for name in self._archived.difference(self.records, seen):
            if jobid.pid(name) and joblog.claim_path("", name)[1:] not in self._archived:
                record = self.load_foreign(name, archive)
                if record and (record.notes["queue"] or not record.jobs[0].returncode):
                    del self.records[name]

    def each_job(self) -> "Iterator[Job]":
        """Oldest first. A success is left out once its log has left the queue."""
        for name, record in list(self.records.items()):
            seen = self._logs_seen.get(name, b"")
            for index, job in enumerate(record.jobs):
                has_log = index < len(seen) and seen[index]
                if not job.is_forgotten and (has_log or job.returncode != 0):
                    yield job

    def jobs(self) -> list[Job]:
        return list(self.each_job())

    def latest(self, job: Job) -> Job:
        """The job that last ran this one again, or else itself."""
        while job.rerun and job.rerun > job.id and (later := self.job(job.rerun)):
            job = later
        return job

    def prerequisite(self, job: Job) -> Job | None:
        """The job that its --if-ok needed. One that is unknown has succeeded and been cleaned."""
        record = job.record
        if "if-ok" not in record.settings:
            return None
        if job.number > 1:
            return record.jobs[job.number - 2]
        if "environment" in record.settings:
            return self.job(record.settings["if-ok"])
        # Nothing was recorded, but a job that did not run was held back by the one before it.
        earlier = [name for name in self.records if name < record.name]
        has_run = job.returncode not in (None, exits.FAILED) and job.state != "killed"
        return None if has_run or not earlier else self.job(earlier[-1])

    def failures(self) -> list[Job]:
        """The jobs that count as failed."""
        for record in self.records.values():
            record.await_status()
        return [job for job in self.each_job() if job.counts_as in FAILURES]

"""Finding the jobs of a queue: one by its id, or all that are known."""

import os

from runutils.common.cli import exits
from runutils.common.cli.options import Arguments
from runutils.common.jobs import jobid, joblog
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, Job, Record, parse_states

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runutils.common.jobs.foreign import ForeignRecord

_MOST_HELD = 256


def typed_ids(arguments: Arguments) -> list[str]:
    """The ids and paths of logs on the command line, without blanks or CRs around them."""
    ids = [word.strip() for word in arguments.operands]
    for typed in ids:
        if not jobid.is_id(os.path.basename(typed)):
            log = joblog.open_regular(typed)
            if log is None or os.read(log, 5) != b"exec ":
                raise exits.Failure(f"not a job id: '{typed}' (nq -l lists them)")
            os.close(log)
    return ids


def wanted_states(arguments: Arguments) -> set[str]:
    return {state for states in arguments.all("--state", parse_states) for state in states}


def hold_logs(jobs: list[Job]) -> None:
    """Keep the first few logs open, as -c removes a log when its job ends."""
    for job in jobs[: min(_MOST_HELD, os.sysconf("SC_OPEN_MAX") // 4)]:
        job.hold_log()


class History:
    """The records of one queue, each loaded when it is first needed."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.records: dict[str, Record] = {}
        # The names in the queue's directory and in NQFAILDIR at the last `scan`.
        self.listing: set[str] = set()
        self._archived: set[str] = set()
        self._elsewhere: dict[str, History] = {}

    def find(self, typed: str) -> Record | Job | None:
        """What an id or a log's path names: the record of a single job or a list, or one line."""
        place, job_id = os.path.split(typed)
        name, number = jobid.split(job_id)
        if place and (other := self._history_at(place)) and other.queue.has_state(name):
            return other.find(job_id)
        record = self.records.get(job_id) or self.records.get(name)
        record = record or self._load(name) or self.load_foreign(job_id, place)
        if record and record.name != job_id:
            return record.jobs[number - 1] if 0 < number <= len(record.jobs) else None
        return record

    def get(self, typed: str) -> Record | Job:
        """Like `find`, but an unknown id is an error."""
        if found := self.find(typed):
            return found
        raise self.queue.no_such_job(typed)

    def job(self, job_id: str) -> Job | None:
        """The job with that id. For a list's id, its last line."""
        found = self.find(job_id) if job_id else None
        return found.jobs[-1] if found and found.jobs else None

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

        record = ForeignRecord(self.queue, name, place or "." * (not jobid.is_id(name)))
        record.jobs[0].held = held
        record.refresh()
        if record.owner < 0 or (jobid.is_list(name) and not record.is_alive):
            return None
        self.records[name] = record
        return record

    def scan(self) -> list[Record]:
        """Load the records that we do not have yet, and return those."""
        known = set(self.records)
        # A record is made before its log, so in this order none of our logs looks foreign.
        self.listing = set(self.queue.listing())
        for name in set(os.listdir(self.queue.state) if self.queue.state >= 0 else ()) - known:
            self._load(name)
        lists = {name[:12] for name in self.records if jobid.is_list(name)}
        for name in self.listing:
            if name[:12] not in lists and name not in self.records and jobid.is_id(name):
                self.load_foreign(name)
        self._scan_failures()
        self.records = dict(sorted(self.records.items()))
        new = [record for name, record in self.records.items() if name not in known]
        for job in (job for record in self.records.values() for job in record.jobs if job.reruns):
            is_known = job.reruns in self.records or jobid.split(job.reruns)[0] in self.records
            if is_known and (earlier := self.job(job.reruns)):
                earlier.rerun = job.id
        return new

    def _scan_failures(self) -> None:
        """C nq's logs in NQFAILDIR name no queue, so they count for all that share it."""
        archive = os.environ.get("NQFAILDIR", "")
        if self.queue.is_missing or not archive or not os.access(f"{archive}/.", os.R_OK):
            return
        seen, self._archived = self._archived, set(os.listdir(archive))
        for name in self._archived.difference(self.records, seen):
            if jobid.pid(name) and joblog.claim_path("", name)[1:] not in self._archived:
                record = self.load_foreign(name, archive)
                if record and (record.notes["queue"] or not record.jobs[0].returncode):
                    del self.records[name]

    def jobs(self) -> list[Job]:
        """Oldest first. A success is left out once its log has left the queue."""
        return [
            job
            for record in self.records.values()
            for job in record.jobs
            if not job.is_forgotten and (job.returncode != 0 or job.id in self.listing)
        ]

    def latest(self, job: Job) -> Job:
        """The job that last ran this one again, or else itself."""
        while job.rerun > job.id and (later := self.job(job.rerun)):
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
        return [job for job in self.jobs() if job.counts_as in FAILURES]

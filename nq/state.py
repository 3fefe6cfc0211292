"""What a job and its supervisor know, and how that is passed across exec when they park.

To park is to exec flock(1), which waits for a lock and then execs a new interpreter (flock.py).
The pid, children, descriptors and environment survive that. Everything else must be written by
`Parked.to_arguments` and read back by `Parked.from_arguments`, as

    role=job NAME=VALUE... -- COMMAND...
    role=supervisor NAME=VALUE... --

nq may be upgraded meanwhile, so every release reads what earlier ones wrote. To add a field, write
it in `to_fields` and give it a default in `from_fields`. Never rename one or change its meaning.
"""

from common.jobs.jobid import JobId
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from nq.order import Previous


class Job:
    """A queued command, as known to the process that waits for its turn and then execs it."""

    ROLE = "job"

    def __init__(
        self,
        queue: Queue,
        job_id: JobId,
        command: list[str],
        *,
        waiting_lock: int | None = None,
        max_jobs: int,
        prerequisite: Previous | None,
        needs_all_ok: bool = False,
    ) -> None:
        self.queue = queue
        self.id = job_id
        self.command = command
        # A descriptor that is flocked until the job starts or dies. Others park on it.
        self.waiting_lock = waiting_lock
        # -j: the job starts when fewer than this many earlier ones are unfinished.
        self.max_jobs = max_jobs
        # --if-ok: the job that must have succeeded.
        self.prerequisite = prerequisite
        # --if-all-ok: every earlier job must have succeeded.
        self.needs_all_ok = needs_all_ok

    def descriptors(self) -> list[int]:
        """The descriptors that must stay open while it is parked."""
        log = self.prerequisite.log if self.prerequisite else None
        held = (self.queue.descriptor, self.waiting_lock, log.descriptor if log else None)
        return [descriptor for descriptor in held if descriptor is not None]

    def to_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {
            "queue_fd": self.queue.descriptor,
            "id": self.id,
            "waiting_lock_fd": self.waiting_lock,
            "max_jobs": self.max_jobs,
            "needs_all_ok": "yes" if self.needs_all_ok else None,
        }
        if previous := self.prerequisite:
            fields["previous_id"] = previous.name
            fields["previous_log_fd"] = previous.log.descriptor if previous.log else None
            fields["previous_returncode"] = previous.returncode
        return fields

    @classmethod
    def from_fields(cls, fields: dict[str, str], command: list[str]) -> "Job":
        previous = None
        if name := fields.get("previous_id"):
            log, returncode = fields.get("previous_log_fd"), fields.get("previous_returncode")
            previous = Previous(
                name, Log(name, int(log)) if log else None, int(returncode) if returncode else None
            )
        return cls(
            Queue(int(fields["queue_fd"])),
            JobId(fields["id"]),
            command,
            waiting_lock=int(fields["waiting_lock_fd"]) if "waiting_lock_fd" in fields else None,
            max_jobs=int(fields.get("max_jobs", 1)),
            prerequisite=previous,
            needs_all_ok=bool(fields.get("needs_all_ok")),
        )


class Supervisor:
    """What the job's parent needs in order to record the job's end."""

    ROLE = "supervisor"

    def __init__(self, queue: Queue, job_id: JobId | None, *, pid: int, remove_log: bool) -> None:
        self.queue = queue
        # None if the job's process ended before it had reported its id.
        self.id = job_id
        self.pid = pid
        self.remove_log = remove_log

    def descriptors(self) -> list[int]:
        """The descriptors that must stay open while it is parked."""
        return [self.queue.descriptor]

    def to_fields(self) -> dict[str, object]:
        return {
            "queue_fd": self.queue.descriptor,
            "id": self.id,
            "pid": self.pid,
            "remove_log": "yes" if self.remove_log else None,
        }

    @classmethod
    def from_fields(cls, fields: dict[str, str]) -> "Supervisor":
        return cls(
            Queue(int(fields["queue_fd"])),
            JobId.parse(fields.get("id", "")),
            pid=int(fields["pid"]),
            remove_log=bool(fields.get("remove_log")),
        )


class Parked:
    """A job or a supervisor, with what it needs to undo the changes that parking makes."""

    def __init__(self, waiter: Job | Supervisor, inherited: list[int], lc_all: str | None) -> None:
        self.waiter = waiter
        # The descriptors that were inheritable before parking: the log, and the submitter's.
        self.inherited = inherited
        # LC_ALL before parking, or None if it was unset.
        self.lc_all = lc_all

    def to_arguments(self) -> list[str]:
        """The arguments for `nq.park.wake`. A field that is None is left out."""
        fields = {
            "role": self.waiter.ROLE,
            "inherited_fds": ",".join(map(str, self.inherited)),
            "lc_all": self.lc_all,
            **self.waiter.to_fields(),
        }
        named = [f"{name}={value}" for name, value in fields.items() if value is not None]
        return [*named, "--", *(self.waiter.command if isinstance(self.waiter, Job) else [])]

    @classmethod
    def from_arguments(cls, words: list[str]) -> "Parked":
        fields, command = _read_named(words) if "=" in words[0] else _read_positional(words)
        is_job = fields["role"] == Job.ROLE
        return cls(
            Job.from_fields(fields, command) if is_job else Supervisor.from_fields(fields),
            [int(number) for number in fields["inherited_fds"].split(",") if number],
            fields.get("lc_all"),
        )


def _read_named(words: list[str]) -> tuple[dict[str, str], list[str]]:
    end = words.index("--")
    return dict(word.split("=", 1) for word in words[:end]), words[end + 1 :]


# Release 1.0.0 passed these values in this order, without names, and then the command.
_POSITIONS = {
    "job": "id queue_fd waiting_lock_fd previous_id previous_log_fd previous_returncode",
    "supervisor": "id queue_fd pid remove_log",
}


def _read_positional(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Give names to the arguments of a process that release 1.0.0 parked."""
    role, inherited, _own_descriptors, lc_all, *values = words
    names = _POSITIONS[role].split()
    fields = dict(zip(names, values, strict=False), role=role, inherited_fds=inherited)
    if lc_all:  # "=" and the value, or empty if it was unset.
        fields["lc_all"] = lc_all[1:]
    return fields, values[len(names) :]

"""What is known of each job.

Each submission has a record, `.nq/ID`, which only grows: its settings, then a row for each job,
and among the rows what happens to them. A single job is a record with one row.

A field is NUL, `KEY=VALUE` and a newline. So any text is a value, and a field that a crash cut
short is passed over without harm to the next.
"""

import os
import time

from runutils.common.jobs import jobid, joblog, rows
from runutils.common.jobs.queuedir import ARCHIVES, Queue
from runutils.common.streams import output
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import overload

    from runutils.common.jobs.template import Template

STATES = ("queued", "running", "done", "failed", "killed", "lost", "rerun")
FAILURES = ("failed", "killed", "lost")
# In place of a job's number, every line of a list.
ALL = 0
_EVENTS = ("start", "pid", "end", "cancel", "forget")


def parse_states(text: str) -> list[str]:
    states = text.lower().replace(",", " ").split()
    if not states or not set(states) <= set(STATES):
        raise ValueError(f"expected any of {', '.join(STATES)}")
    return states


def now() -> int:
    return time.time_ns() // 10**6


def encode(fields: list[tuple[str, str]]) -> bytes:
    return os.fsencode("".join(f"\0{key}={value}\n" for key, value in fields))


def event(kind: str, number: int, *details: int) -> tuple[str, str]:
    """The field that says what has just happened to a job."""
    return kind, " ".join(map(str, (number, now(), *details)))


def append(descriptor: int, *fields: tuple[str, str]) -> bool:
    """Add to an open record. False if it cannot be written, as on a full disk."""
    data = encode(list(fields))
    try:
        written = os.write(descriptor, data)
        if data[written : written + 1] in (b"", b"\0"):
            return written == len(data)
        # A value that was cut just after a newline of its own must not pass for a whole one.
        if newlines := written - len(data[:written].rstrip(b"\n")):
            os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - newlines)
        return False
    except OSError:
        return False


class Cursor:
    """A place in a record that may still be growing."""

    def __init__(self) -> None:
        self._offset = 0

    def read(self, descriptor: int) -> list[list[str]]:
        """The next few fields, each as key and value; an empty list at the end."""
        size = output.BLOCK
        while True:
            data = os.pread(descriptor, size, self._offset)
            is_all = len(data) < size
            end = len(data) if is_all and data.endswith(b"\n") else max(data.rfind(b"\0"), 0)
            self._offset += end
            texts = os.fsdecode(data[:end]).split("\0")
            whole = (each[:-1] for each in texts if each[-1:] == "\n" and "=" in each)
            fields = [each.split("=", 1) for each in whole]
            if fields or is_all:
                return fields
            if not end:
                size *= 2  # One field is longer than what we read.


class Job(rows.Row):
    """A single job, or one line of a list: a view of its row in the record's table."""

    __slots__ = ("number", "record")

    line = rows.Text(0)
    # Epoch milliseconds, or 0 if unknown.
    queued = rows.Number(1)
    started = rows.Number(2)
    ended = rows.Number(3)
    pid = rows.Number(4)
    returncode = rows.OptionalNumber(5)
    # The size of the log before its status line.
    size = rows.OptionalNumber(6)
    # For a job of C nq, this is known although the time is not.
    has_started = rows.Flag(7, bit=0)
    is_cancelled = rows.Flag(7, bit=1)
    is_forgotten = rows.Flag(7, bit=2)
    # The id of the job that ran this one again.
    rerun = rows.Text(8)
    # For a rerun, the record's `reruns` field: the id of the run before, and that of the first.
    lineage = rows.Text(9)
    CELLS = 10

    def __init__(self, record: "Record", number: int) -> None:
        self.record = record
        self.number = number
        self.table = record.table
        self.first_cell = (number - 1) * self.CELLS

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self.record, self.number) == (other.record, other.number)

    def __hash__(self) -> int:
        return hash((self.record, self.number))

    @property
    def id(self) -> str:
        record = self.record
        return jobid.of_line(record.name, self.number) if record.is_list else record.name

    @property
    def reruns(self) -> str:
        """The id of the job that this one ran again, if any."""
        return self.lineage.partition(" ")[0]

    @property
    def origin(self) -> str:
        """The id under which it was first queued."""
        return self.lineage.partition(" ")[2] or self.id

    @property
    def state(self) -> str:
        if (returncode := self.returncode) is not None:
            if returncode < 0:
                return "killed"
            return "failed" if returncode else "done"
        if not (self.record.is_alive or self.number in self.record.orphans):
            return "lost"
        return "running" if self.has_started else "queued"

    @property
    def counts_as(self) -> str:
        """The state, except that a failure no longer counts once the job has been rerun."""
        state = self.state
        return "rerun" if state in FAILURES and self.rerun else state

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def held(self) -> int | None:
        """Its log, if that is kept open in case it is removed before it is read."""
        return self.record.held_logs.get(self.number)

    def open_log(self) -> int | None:
        """Its log, wherever that is now."""
        if self.held is not None:
            return os.dup(self.held)
        moved = (joblog.open_regular(f"{place}/{self.id}") for place in self.record.places())
        return self.record.queue.open(self.id) or next(filter(None, moved), None)

    @property
    def may_have_log(self) -> bool:
        """A line of a list has no log until it starts."""
        return self.has_started or not self.record.is_list

    def hold_log(self) -> None:
        if self.held is None and self.may_have_log and (log := self.open_log()) is not None:
            self.record.held_logs[self.number] = log

    def release_log(self) -> None:
        if self.held is not None:
            os.close(self.record.held_logs.pop(self.number))


class Jobs:
    """The jobs of a record, as a sequence that makes each view when it is asked for."""

    def __init__(self, record: "Record") -> None:
        self._record = record

    def __len__(self) -> int:
        return self._record.table.count

    def __iter__(self) -> "Iterator[Job]":
        return (Job(self._record, index + 1) for index in range(len(self)))

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, at: int) -> Job: ...
        @overload
        def __getitem__(self, at: slice) -> list[Job]: ...

    def __getitem__(self, at: int | slice) -> Job | list[Job]:
        numbers = range(1, len(self) + 1)
        if isinstance(at, slice):
            return [Job(self._record, number) for number in numbers[at]]
        return Job(self._record, numbers[at])


class Record:
    """A single job or a list, as far as its file has been read."""

    def __init__(self, queue: Queue, name: str) -> None:
        self.queue = queue
        self.name = name
        self.is_list = jobid.is_list(name)
        # docs/formats.md lists the settings.
        self.settings: dict[str, str] = {}
        # The words before the command in a log's first line, and the command or a list's template.
        self.options: list[str] = []
        self.command: list[str] = []
        self.table = rows.Table(Job.CELLS)
        self.jobs = Jobs(self)
        self.has_reruns = False
        self.owner = -1
        self.is_alive = True
        # By their numbers: the lines that still run although their runner is dead, the jobs that
        # have started and not ended, and the logs that are kept open.
        self.orphans: set[int] = set()
        self._unended: set[int] = set()
        self.held_logs: dict[int, int] = {}
        self._cursor = Cursor()
        self._template: Template | None = None
        self._cancelled_at = self._queued_at = 0
        self._next_reruns = ""

    @property
    def is_over(self) -> bool:
        return not self.is_alive and not self.orphans

    @property
    def may_grow(self) -> bool:
        return self.is_list and not self._cancelled_at and "complete" not in self.settings

    @property
    def is_cut_short(self) -> bool:
        """Whether it is a list whose queueing ended before its input did."""
        if not (self.may_grow and not self.is_alive and self.jobs):
            return False
        # The lines that --rerun did not queue still count where they were.
        return "skip-done" in self.settings or not self.jobs[0].reruns

    @property
    def template(self) -> "Template":
        if not self._template:
            from runutils.common.jobs.template import Template

            columns = self.settings["columns"].split("\n") if "columns" in self.settings else None
            self._template = Template(self.command, self.settings.get("marker", ""), columns)
        return self._template

    def command_for(self, line: str) -> list[str]:
        return self.template.fill(line) if self.is_list else self.command

    def header_for(self, line: str) -> bytes:
        """The first line of a job's log."""
        if "header" in self.settings:
            return os.fsencode(self.settings["header"]) + b"\n"
        return joblog.header([*self.options, *self.command_for(line)])

    def places(self) -> list[str]:
        """The directories to which its logs may have moved."""
        places = (source.get(name) for source in (self.settings, os.environ) for name in ARCHIVES)
        return [place for place in places if place]

    def opening_fields(self) -> list[tuple[str, str]]:
        """What its file holds before the first job."""
        options = [("option", word) for word in self.options]
        return [*self.settings.items(), *options, *(("argument", word) for word in self.command)]

    def add_events(self, kind: str, numbers: list[int]) -> None:
        """Store an event for each of these jobs, if we may write the record."""
        if numbers and (file := self.queue.open_state(self.name, os.O_RDWR | os.O_APPEND)):
            append(file, *(event(kind, number) for number in numbers))
            self.read(file)
            os.close(file)

    def await_status(self) -> None:
        """Call this before taking a job for lost. Only C nq's status can still come by then."""

    def refresh(self) -> None:
        """Read what is new. The locks come first: once they are free, the record has its ends."""
        if (descriptor := self.queue.open_state(self.name)) is None:
            self.is_alive = False
            return
        with open(descriptor, "rb", buffering=0):
            is_locked, self.is_alive = joblog.is_locked(descriptor), self.queue.is_locked(self.name)
            self.read(descriptor)
        # A new record is locked before its file in the queue is there. But a list with lines needs
        # its runner, whether or not the submitter still holds the record.
        self.is_alive |= is_locked and not (self.is_list and self.jobs)
        if self.is_list and not self.is_alive:
            logs = {number: jobid.of_line(self.name, number) for number in self._unended}
            self.orphans = {number for number, log in logs.items() if self.queue.is_locked(log)}

    def read(self, descriptor: int) -> None:
        self.owner = os.fstat(descriptor).st_uid
        while fields := self._cursor.read(descriptor):
            for key, value in fields:
                try:
                    self._apply(key, value)
                except (ValueError, TypeError, IndexError):
                    continue  # A damaged field spoils no other.

    def _apply(self, key: str, value: str) -> None:
        if key == "line":
            self._add(value)
        elif key in _EVENTS:
            self._apply_event(key, *map(int, value.split()))
        elif key in ("option", "argument"):
            (self.options if key == "option" else self.command).append(value)
        elif key == "queued":
            self._queued_at = int(value)
        elif key == "reruns":
            self._next_reruns = value
        else:
            self.settings[key] = value

    def _add(self, line: str) -> None:
        self.table.add_row()
        job = Job(self, self.table.count)
        job.line = line
        job.queued = self._queued_at or jobid.milliseconds(self.name)
        if not self.is_list:
            job.pid, job.rerun = jobid.pid(self.name), self.settings.get("rerun", "")
        if self._next_reruns:
            job.lineage, self._next_reruns = self._next_reruns, ""
            self.has_reruns = True
        if self._cancelled_at:
            self._apply_event("cancel", job.number, self._cancelled_at)

    def _apply_event(self, kind: str, number: int, moment: int, *details: int) -> None:
        if number == ALL and kind == "cancel":
            self._cancelled_at = moment
        if not 0 <= number <= self.table.count:
            raise IndexError(number)
        for job in self.jobs if number == ALL else [Job(self, number)]:
            if kind == "start":
                job.started, job.has_started = moment, True
                self._unended.add(job.number)
            elif kind == "pid":
                job.pid = details[0]
            elif kind == "end":
                job.ended, (job.returncode, job.size) = moment, details
                self._unended.discard(job.number)
                self.orphans.discard(job.number)
            elif kind == "forget":
                job.is_forgotten = True
            elif job.returncode is None:
                job.is_cancelled = True
                if self.is_list and not job.has_started:  # It has no process that could end.
                    job.ended, job.returncode = moment, -signal.SIGTERM

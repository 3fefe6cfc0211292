"""Jobs that have no record, as C nq or a release before 2.0.0 queued them, read from their logs.

The log's first line gives the command and its options. The job is unfinished while the log is
locked, and has started once the log has its owner's execute bit. The status line gives its end. C
nq writes that line just after it unlocks the log, so for a moment a finished job looks lost.
"""

import os
import re
import shlex
import stat
import time

from runutils.common.cli import exits
from runutils.common.cli.options import STANDARD, Arguments
from runutils.common.jobs import jobid, joblog
from runutils.common.jobs.queuedir import JOB_OPTIONS, Queue
from runutils.common.jobs.records import Record
from runutils.common.system import files

# What release 1.1.0 noted on a job, as an extended attribute of its log or in a file beside it.
NOTES = ("directory", "queue", "started", "rerun", "reported")
_STATUS_LINE = re.compile(
    rb"\n\[(?:exited with status|(?P<killed>killed) by signal) (?P<number>\d{1,3})\.\]\n"
)
# Up to the first newline outside single quotes.
_FIRST_LINE = re.compile(rb"exec (?:[^'\\\n]+|\\.|'[^']*')*+")
# The most that is read of either end of a log.
_LONGEST = 4 * 1024 * 1024
# Enough for any status line, and for most first lines.
_SHORT_TAIL, _SHORT_HEAD = 32, 4096
_STATUS_LINE_TIMEOUT = 1.0


def read_note(descriptor: int, subject: str, path: str, directory: int | None = None) -> str:
    """An extended attribute of that open file, or else what the file at `path` holds."""
    if (value := files.attribute(descriptor, f"user.nq.{subject}")) is not None:
        return os.fsdecode(value)
    if (file := joblog.open_regular(path, directory)) is None:
        return ""
    with open(file, "rb") as note:
        return os.fsdecode(note.read(_LONGEST))


def _first_line(log: int) -> str:
    """The command with which the log begins, or "" if it begins with anything else."""
    head = os.pread(log, _SHORT_HEAD, 0)
    found = _FIRST_LINE.match(head)
    if found and not head.startswith(b"\n", found.end()):  # It goes on past what we have read.
        found = _FIRST_LINE.match(os.pread(log, min(os.fstat(log).st_size, _LONGEST), 0))
    return os.fsdecode(found[0]) if found else ""


class ForeignRecord(Record):
    """A record that is made up from a log. It has one job."""

    # After a reboot many jobs are lost, and the status of only one is awaited in vain.
    _has_timed_out = False

    def __init__(self, queue: Queue, name: str, place: str = "") -> None:
        """`place` is the log's directory, if that is not the queue's."""
        super().__init__(queue, name)
        self.is_list = False
        self.place = place
        self.notes: dict[str, str] = {}
        self._add("")
        self._was_alive = False

    def places(self) -> list[str]:
        return [self.place, *super().places()] if self.place else super().places()

    def refresh(self) -> None:
        job, self.is_alive = self.jobs[0], False
        if (log := job.open_log()) is None:
            return
        with open(log, "rb", buffering=0):
            self.is_alive = joblog.is_locked(log)
            self._was_alive |= self.is_alive
            if self.owner < 0:  # This is our first look at the log.
                self.owner = os.fstat(log).st_uid
                self._read_notes(log)
                self._read_command(log)
            status = os.fstat(log)
            is_running = bool(status.st_mode & stat.S_IXUSR)
            started = self.notes["started"]
            if started.isdecimal() and int(started) <= jobid.LAST_MILLISECOND:
                job.started, job.has_started = int(started), True
            elif is_running:
                job.has_started = True
            if not self.is_alive:
                self._read_end(log, status, is_running)

    def await_status(self) -> None:
        """C nq writes the status line just after it unlocks the log, so wait a moment for that."""
        deadline = time.monotonic() + _STATUS_LINE_TIMEOUT
        is_worth_waiting = self._was_alive or not self._has_timed_out
        while is_worth_waiting and self.jobs[0].state == "lost":
            if time.monotonic() > deadline:
                ForeignRecord._has_timed_out = True
                return
            time.sleep(0.01)
            self.refresh()

    def _read_notes(self, log: int) -> None:
        for subject in NOTES:
            path = os.path.join(self.place, f".{self.name}.{subject}")
            directory = None if self.place else self.queue.descriptor
            self.notes[subject] = read_note(log, subject, path, directory)
        self.jobs[0].rerun = self.notes["rerun"].partition("\0")[0]
        self.settings = {key: self.notes[key] for key in ("directory", "rerun") if self.notes[key]}

    def _read_command(self, log: int) -> None:
        """Take the command and its options from the first line, after the words `exec nq`."""
        self.settings["header"] = header = _first_line(log)
        try:
            given = Arguments([*STANDARD, *JOB_OPTIONS], shlex.split(header)[2:])
        except (ValueError, exits.Failure):
            return
        self.command = given.operands
        self.options = given.words[: len(given.words) - len(self.command)]
        for name in "--remove-log", "--jobs", "--if-ok", "--if-all-ok":
            if given.has(name):
                self.settings[name[2:]] = given.text(name)

    def _read_end(self, log: int, status: os.stat_result, is_running: bool) -> None:
        """Find the status line, which is usually the log's last.

        A daemon may have written after it, so we also look further back. But a log that still has
        its execute bit never got one, and any such line further back is the job's own output.
        """
        job, header_size = self.jobs[0], len(os.fsencode(self.settings["header"]))
        lengths = (_SHORT_TAIL,) if is_running else (_SHORT_TAIL, _LONGEST)
        for length in lengths:
            start = max(status.st_size - length, header_size)
            tail = os.pread(log, max(status.st_size - start, 0), start)
            if not (matches := list(_STATUS_LINE.finditer(tail))):
                continue
            last = matches[-1]
            if last.end() == len(tail) or length == _LONGEST:
                number = int(last["number"])
                job.returncode = -number if last["killed"] else number
                job.ended = status.st_mtime_ns // 10**6
                job.size = start + last.start()
                return

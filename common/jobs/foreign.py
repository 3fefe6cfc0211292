"""Jobs that have no record, as C nq or a release before 2.0.0 queued them, read from logs."""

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
_STATUS_LINE = re.compile(rb"\n\[(?:exited with status|(killed) by signal) (\d{1,3})\.\]\n")
# Up to the first newline outside single quotes.
_FIRST_LINE = re.compile(rb"exec (?:[^'\\\n]+|\\.|'[^']*')*+")
# The most that is read of either end of a log.
_LONGEST = 4 * 1024 * 1024
_STATUS_LINE_TIMEOUT = 1.0


def read_note(descriptor: int, subject: str, path: str, directory: int | None = None) -> str:
    """An extended attribute of that open file, or else what the file at `path` holds."""
    if (value := files.attribute(descriptor, f"user.nq.{subject}")) is not None:
        return os.fsdecode(value)
    if (file := joblog.open_regular(path, directory)) is None:
        return ""
    with open(file, "rb") as note:
        return os.fsdecode(note.read(_LONGEST))


class ForeignRecord(Record):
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
            if self.owner < 0:
                self._read_settings(log)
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
        while self.jobs[0].state == "lost" and (self._was_alive or not self._has_timed_out):
            if time.monotonic() > deadline:
                ForeignRecord._has_timed_out = True
                return
            time.sleep(0.01)
            self.refresh()

    def _read_settings(self, log: int) -> None:
        self.owner = os.fstat(log).st_uid
        for subject in NOTES:
            path = os.path.join(self.place, f".{self.name}.{subject}")
            directory = None if self.place else self.queue.descriptor
            self.notes[subject] = read_note(log, subject, path, directory)
        self.jobs[0].rerun = self.notes["rerun"].partition("\0")[0]
        self.settings = {key: self.notes[key] for key in ("directory", "rerun") if self.notes[key]}
        head = os.pread(log, 4096, 0)
        if (found := _FIRST_LINE.match(head)) and head[found.end() :][:1] != b"\n":
            found = _FIRST_LINE.match(os.pread(log, min(os.fstat(log).st_size, _LONGEST), 0))
        self.settings["header"] = header = os.fsdecode(found[0]) if found else ""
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
        job, first = self.jobs[0], len(os.fsencode(self.settings["header"]))
        # A daemon may have written after the status line. But a log that still has its execute
        # bit never got one, and any such line in it is the job's own output.
        for length in (32,) if is_running else (32, _LONGEST):
            start = max(status.st_size - length, first)
            tail = os.pread(log, max(status.st_size - start, 0), start)
            *_, found = None, *_STATUS_LINE.finditer(tail)
            if found and (found.end() == len(tail) or length == _LONGEST):
                job.returncode = -int(found[2]) if found[1] else int(found[2])
                job.ended, job.size = status.st_mtime_ns // 10**6, start + found.start()
                return

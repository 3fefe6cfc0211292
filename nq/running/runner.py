"""A list's runner: the one process that starts its lines and records their ends.

It holds the lock of the list's file, and of each running line's log. The submitter keeps the record
locked for as long as it may add lines. Then the runner locks it until the last line has started,
and those behind the list sleep on that lock. If the runner is KILLed, so are the lines that it
runs: nobody could record their success, and a rerun would repeat them.

On a full disk, a line keeps its turn until its log, its slot and its start are all written. One
that has ended keeps its slot and its log's lock until its end is written, so it never seems lost.
"""

import fcntl
import os
import time
from collections import deque
from contextlib import suppress

from runutils.common.cli import exits
from runutils.common.jobs import jobid, joblog, records
from runutils.common.jobs.queuedir import STATE
from runutils.common.jobs.watch import POLL_CONTROLS, POLL_LOCKS, Watch
from runutils.common.process import loop
from runutils.common.process.launch import Command, Launch
from runutils.common.process.programs import CannotStart
from runutils.common.state import locks
from runutils.common.system import descriptors, proc, processes, signals
from runutils.common.system.signals import signal
from runutils.nq.running import parking, room, schedule
from runutils.nq.running.order import CONDITIONAL
from runutils.nq.running.schedule import Obstacle, Schedule
from runutils.nq.running.submission import (
    Submission,
    begin_log,
    complain,
    detach,
    end_event,
    skipped_after,
)

# What a running line costs us, and what everything else needs.
_DESCRIPTORS_PER_LINE, _SPARE_DESCRIPTORS = 5, 14


def start(submission: Submission, lock: int) -> None:
    """Fork the runner. `lock` is the list's file in the queue."""
    # An open file of its own, on which the runner can test the submitter's lock.
    file = os.open(submission.name, os.O_RDWR | os.O_APPEND, dir_fd=submission.queue.state)

    def run(_reply: int) -> int:
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        submission.file = file
        descriptors.close_as_exec_would([lock, submission.queue.state, *submission.descriptors()])
        if submission.is_rerun or "skip-done" in submission.settings:
            # The submitter has read the queue's whole history, and a fork would keep all of it.
            directory, *files = submission.descriptors()
            parking.restart("runner", submission.name, [directory, lock, *files])
        return Runner(submission, lock).run()

    detach(run)
    os.close(file)
    os.close(lock)


def resume(submission: Submission, lock: int) -> int:
    """Go on as the runner in a new interpreter."""
    proc.rename("nq")
    submission.read_opening()
    return Runner(submission, lock).run()


class Line:
    """A job that has a slot. It waits for a process, runs, or waits for its end to be recorded."""

    launch: Launch
    leader: processes.Leader
    # While it has a process.
    pid: int | None = None
    # Once its leader has ended: when to look at its session again.
    look_at = 0.0
    returncode: int | None = None

    def __init__(self, job_id: str, command: Command, log: int) -> None:
        self.id, self.number = job_id, jobid.number_of(job_id)
        self.command = command
        self.log = log
        self.since = time.time()
        # The events that the record has had no room for, oldest first.
        self.unrecorded: list[tuple[str, str]] = []

    @property
    def needs_process(self) -> bool:
        return self.pid is None and self.returncode is None


class Rows:
    """A list's lines, read from its record only as they are needed."""

    def __init__(self, file: int) -> None:
        self.total = self.taken = 0
        self.cancelled: set[int] = set()
        self.may_grow = True
        self._file = file
        self._events, self._lines = records.Cursor(), records.Cursor()
        self._next: deque[str] = deque()

    @property
    def waiting(self) -> int:
        return self.total - self.taken

    def is_cancelled(self, number: int) -> bool:
        return number in self.cancelled or records.ALL in self.cancelled

    def refresh(self) -> None:
        self.may_grow = self.may_grow and joblog.is_locked(self._file)
        while fields := self._events.read(self._file):
            self.total += sum(key == "line" for key, _ in fields)
            self.cancelled.update(int(text.split()[0]) for key, text in fields if key == "cancel")
        if records.ALL in self.cancelled:
            self.abandon()

    def abandon(self) -> None:
        self.taken, self.may_grow = self.total, False

    def peek(self) -> str:
        """The text of the next line."""
        while not self._next and (fields := self._lines.read(self._file)):
            self._next.extend(text for key, text in fields if key == "line")
        return self._next[0]

    def take(self) -> None:
        self.peek()
        self._next.popleft()
        self.taken += 1


class Runner(Watch):
    def __init__(self, submission: Submission, lock: int) -> None:
        super().__init__(submission.queue)
        self._submission, self._entry = submission, submission.entry
        self._lock = lock
        self._rows = Rows(submission.file)
        self._order = Schedule(submission.queue)
        self._running: dict[str, Line] = {}
        self._environment = dict(os.environb)
        # A spare descriptor keeps a log locked even if the command redirects its output.
        self._spare = fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, 10)
        # The submitter's limit on open files, which is the jobs' too, even if we raise ours.
        self._file_limit = os.sysconf("SC_OPEN_MAX")
        self._has_raised_limit = False
        self._last_success = 0
        self._has_progressed = self._is_ending = self._holds_record = False
        # How soon to look at a line again, as nothing will wake us for it.
        self._recheck: float | None = None

    def on_signal(self, number: int, _from_terminal: bool) -> None:
        self._has_event = True
        if number in signals.ENDING:
            self._is_ending = True
            for line in self._running.values():
                if line.pid:
                    signals.send(-line.pid, number)

    def run(self) -> int:
        self.wait([])  # From here on, a signal cannot end us before our lines.
        while True:
            self._recheck = None
            for line in list(self._running.values()):
                self._record_late(line)
                self._finish_if_over(line)
            with self._queue:
                obstacle = self._start_lines()
                self._tell_others()
            if not (self._running or self._rows.may_grow or self._rows.waiting):
                break
            self._sleep(obstacle or Obstacle([]))
        self._queue.remove(self._submission.name)
        os.close(self._lock)
        self._queue.announce_change()
        return 0

    def _look_again_in(self, seconds: float) -> None:
        self._recheck = loop.sooner(self._recheck, seconds)

    def _sleep(self, obstacle: Obstacle) -> None:
        """Until one of our lines ends, the obstacle may be gone, or the list may have changed."""
        if obstacle.lock and self._queue.is_locked(obstacle.lock):
            self.hear_only_cancellations(True)
            awaited = [obstacle.lock]
        else:
            self.hear_only_cancellations(False)
            awaited = [name for name in obstacle.names if name not in self._running]
        if self._rows.may_grow:
            # Only the record's lock shows that the submitter was KILLed.
            awaited.insert(0, f"{STATE}/{self._submission.name}")
        if not self._running:
            self._look_again_in(POLL_CONTROLS)
        self.wait(awaited, self._recheck)

    def _start_lines(self) -> Obstacle | None:
        """Start as many as may start. Returns what stands in the way of the next."""
        rows = self._rows
        rows.refresh()
        if self._is_ending:
            rows.abandon()
        for line in [line for line in self._running.values() if line.needs_process]:
            self._spawn(line)
        self._order.refresh(frozenset(self._running))
        while rows.waiting:
            if not rows.is_cancelled(rows.taken + 1):
                if obstacle := self._obstacle():
                    return obstacle
                if not self._start(rows.peek(), rows.taken + 1):
                    self._look_again_in(room.RETRY_INTERVAL)
                    return Obstacle([])
            rows.take()
            self._has_progressed = True
        return None

    def _tell_others(self) -> None:
        """Show how many lines wait, and wake those whom that concerns."""
        rows, record = self._rows, self._submission.file
        if self._has_progressed:
            self._has_progressed = False
            with suppress(OSError):  # Where even overwriting needs room, the others wait longer.
                schedule.write_count(self._lock, rows.waiting)
            if self._order.concerns_others(self._entry, rows.waiting):
                self._queue.announce_change()
        if self._holds_record and not rows.waiting:
            locks.unlock(record)
            self._holds_record = False
        elif rows.waiting and not rows.may_grow and not self._holds_record:
            self._holds_record = locks.try_lock(record, fcntl.LOCK_EX)
            if self._holds_record:
                with suppress(OSError):
                    schedule.mark_complete(self._lock)

    def _obstacle(self) -> Obstacle | None:
        # Each line is a job with the list's condition, and so needs the line before.
        if self._running and (self._entry.kind == CONDITIONAL or not self._limits_allow_another()):
            return Obstacle([])
        if self._rows.taken:
            return self._order.obstacle(self._entry)
        return self._submission.obstacle(self._order)

    def _limits_allow_another(self) -> bool:
        """Whether the limits on processes and open files allow another line."""
        needed = (len(self._running) + 1) * _DESCRIPTORS_PER_LINE + _SPARE_DESCRIPTORS
        if needed > os.sysconf("SC_OPEN_MAX"):
            self._has_raised_limit = True
            if needed > descriptors.raise_limit():
                return False
        newest = next(reversed(self._running.values()))
        return not newest.needs_process

    def _restore_file_limit(self) -> None:
        """In a line's process, before it execs."""
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit, hard))

    def _start(self, text: str, number: int) -> bool:
        """Start a line, or fail it. False if the disk is full, and the line keeps its turn."""
        submission = self._submission
        job_id, slot = jobid.of_line(submission.name, number), self._order.free_slot()
        try:
            log = joblog.create(job_id, self._queue.descriptor, submission.header_for(text))
        except OSError as error:
            if room.is_lacking(error):
                return False
            return room.append(submission.file, records.event("end", number, exits.FAILED, 0))
        if not self._record_start(job_id, number, slot):
            self._queue.remove(job_id)
            os.close(log)
            return False
        words, variables = submission.command_for(text), begin_log(job_id, log, slot)
        command = Command(words, variables=variables, spawn_env=self._environment, session=True)
        line = self._running[job_id] = Line(job_id, command, log)
        try:
            self._check_condition(number)
            submission.template.check(text)
        except exits.Failure as failure:
            self._finish(line, failure.status, failure)
        else:
            self._spawn(line)
        return True

    def _record_start(self, job_id: str, number: int, slot: int) -> bool:
        """False if there is no room for that."""
        try:
            self._order.take_slot(slot, job_id)
        except OSError as error:
            if room.is_lacking(error):
                return False
        return room.append(self._submission.file, records.event("start", number))

    def _check_condition(self, number: int) -> None:
        """Raise if --if-ok or --if-all-ok skips that line."""
        if number == 1:
            self._submission.check_condition()
        elif self._entry.kind == CONDITIONAL and self._last_success != number - 1:
            raise skipped_after(jobid.of_line(self._submission.name, number - 1))

    def _spawn(self, line: Line) -> None:
        if self._is_ending or self._rows.is_cancelled(line.number):
            self._finish(line, -signal.SIGTERM)
            return
        streams = dict.fromkeys((1, 2, self._spare), line.log)
        before_exec = self._restore_file_limit if self._has_raised_limit else None
        try:
            line.launch = Launch(line.command)
            line.pid = line.launch.start(streams, before_exec)
        except CannotStart as failure:
            self._finish(line, failure.status, failure)
        except exits.Failure:
            self._look_again_in(POLL_LOCKS)  # No process can be had now; the line keeps its turn.
        else:
            line.leader = processes.Leader(line.pid)
            line.unrecorded.append(records.event("pid", line.number, line.pid))
            self._record(line)

    def _finish_if_over(self, line: Line) -> None:
        if not line.pid or not line.leader.has_ended():
            return
        # Nothing tells us when a process leaves a session. A look may run ps, whose end wakes us.
        if (pause := line.look_at - time.monotonic()) > 0:
            self._look_again_in(pause)
            return
        if processes.in_session(line.pid, line.since):
            pause = min(max((time.time() - line.since) / 4, 0.005), 1.0)
            line.look_at = time.monotonic() + pause
            self._look_again_in(pause)
            return
        returncode = line.leader.reap()
        try:
            line.launch.close(returncode)
        except CannotStart as failure:
            complain(line.log, str(failure))
        self._finish(line, returncode)

    def _finish(self, line: Line, returncode: int, failure: exits.Failure | None = None) -> None:
        if failure:
            complain(line.log, str(failure))
        line.pid, line.returncode = None, returncode
        line.unrecorded.append(end_event(line.id, line.log, returncode))
        self._record(line)

    def _record(self, line: Line) -> None:
        """Write the line's events if there is room. Once its end is written, let go of it."""
        while line.unrecorded:
            if not room.append(self._submission.file, line.unrecorded[0]):
                self._look_again_in(room.RETRY_INTERVAL)
                return
            del line.unrecorded[0]
        if line.returncode is None:
            return
        del self._running[line.id]
        self._submission.finish(line.id, line.log, line.returncode)
        self._order.release_slot(line.id)
        self._has_progressed = True
        if line.returncode == 0:
            self._last_success = line.number

    def _record_late(self, line: Line) -> None:
        """Try again what there was no room for."""
        if not line.unrecorded:
            return
        with self._queue:  # Else nq -k might come between the two steps.
            self._record(line)
            self._rows.refresh()
        if line.pid and self._rows.is_cancelled(line.number):
            signals.send(-line.pid, signal.SIGTERM)  # nq -k could not know its pid.

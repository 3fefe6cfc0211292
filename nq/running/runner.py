"""A list's runner: the one process that starts its lines and records their ends.

It holds the lock of the list's file, and of each running line's log. The submitter keeps the record
locked for as long as it may add lines. If the runner is KILLed, so are the lines that it runs:
nobody could record their success, and a rerun would repeat them.
"""

import fcntl
import os
import time
from collections import deque

from runutils.common.cli import exits
from runutils.common.jobs import jobid, joblog, records
from runutils.common.jobs.queuedir import STATE
from runutils.common.jobs.watch import POLL_CONTROLS, POLL_LOCKS, Watch
from runutils.common.process import loop
from runutils.common.process.launch import Command, Launch
from runutils.common.process.programs import CannotStart
from runutils.common.system import descriptors, processes, signals
from runutils.common.system.signals import signal
from runutils.nq.running import schedule
from runutils.nq.running.schedule import Obstacle, Schedule
from runutils.nq.running.submission import Submission, complain, detach, skipped_after

# What a running line costs us, and what everything else needs.
_DESCRIPTORS_PER_LINE, _SPARE_DESCRIPTORS = 5, 12


def start(submission: Submission, lock: int) -> None:
    """Fork the runner. `lock` is the list's file in the queue."""
    # An open file of its own, on which the runner can test the submitter's lock.
    file = os.open(submission.name, os.O_RDWR | os.O_APPEND, dir_fd=submission.queue.state)

    def run(_reply: int) -> int:
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        submission.file = file
        descriptors.close_as_exec_would([lock, submission.queue.state, *submission.descriptors()])
        return Runner(submission, lock).run()

    detach(run)
    os.close(file)
    os.close(lock)


class Line:
    """A job that has a slot. It may still have to wait for a process."""

    launch: Launch
    leader: processes.Leader
    pid = 0
    # Once its leader has ended: when to look at its session again.
    look_at = 0.0

    def __init__(self, job_id: str, command: Command, log: int) -> None:
        self.id, self.number = job_id, jobid.split(job_id)[1]
        self.command = command
        self.log = log
        self.since = time.time()


class Rows:
    """A list's lines, read from its record only as they are needed."""

    def __init__(self, file: int) -> None:
        self.total = self.taken = 0
        self.cancelled: set[int] = set()
        self.may_grow = True
        self._file = file
        self._events, self._lines = records.Cursor(), records.Cursor()
        self._next: deque[str] = deque()

    def refresh(self) -> None:
        self.may_grow = self.may_grow and joblog.is_locked(self._file)
        while fields := self._events.read(self._file):
            self.total += sum(key == "line" for key, _ in fields)
            self.cancelled.update(int(text.split()[0]) for key, text in fields if key == "cancel")
        if records.ALL in self.cancelled:
            self.abandon()

    def abandon(self) -> None:
        self.taken, self.may_grow = self.total, False

    def take(self) -> str:
        while not self._next and (fields := self._lines.read(self._file)):
            self._next.extend(text for key, text in fields if key == "line")
        self.taken += 1
        return self._next.popleft()


class Runner(Watch):
    def __init__(self, submission: Submission, lock: int) -> None:
        super().__init__(submission.queue)
        self._submission, self._entry = submission, submission.entry
        self._lock = lock
        self._rows = Rows(submission.file)
        self._running: dict[str, Line] = {}
        self._environment = dict(os.environb)
        # A spare descriptor keeps a log locked even if the command redirects its output.
        self._spare = fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, 10)
        self._last_success = 0
        self._has_progressed = self._is_ending = False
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
        rows, name = self._rows, self._submission.name
        self.wait([])  # From here on, a signal cannot end us before our lines.
        while True:
            self._recheck = None
            for line in list(self._running.values()):
                self._finish_if_over(line)
            with self._queue:
                blockers = self._start_lines()
            if not (self._running or rows.may_grow or rows.taken < rows.total):
                self._queue.remove(name)
                os.close(self._lock)
                self._queue.announce_change()
                return 0
            # Only the record's lock shows that the submitter was KILLed.
            names = [f"{STATE}/{name}"] * rows.may_grow
            names += [other for other in blockers if other not in self._running]
            self.wait(names, self._recheck or (None if self._running else POLL_CONTROLS))

    def _start_lines(self) -> list[str]:
        """Start as many as may start. Returns the jobs that stand in the way of the next."""
        rows, order = self._rows, Schedule(self._queue, frozenset(self._running))
        rows.refresh()
        if self._is_ending:
            rows.abandon()
        for line in [line for line in self._running.values() if not line.pid]:
            self._spawn(line)
        obstacle = None
        while not obstacle and rows.taken < rows.total:
            if rows.taken + 1 in rows.cancelled:
                rows.take()
                self._has_progressed = True
            elif not (obstacle := self._obstacle(order)):
                self._start(order, rows.take(), rows.taken)
        if self._has_progressed:
            self._has_progressed = False
            schedule.write_count(self._lock, rows.total - rows.taken)
            if order.concerns_others(self._entry, rows.total - rows.taken):
                self._queue.announce_change()
        return obstacle.names if obstacle else []

    def _obstacle(self, order: Schedule) -> Obstacle | None:
        # Each line is a job with the list's condition, and so needs the line before.
        if self._running and (self._entry.kind == schedule.CONDITIONAL or not self._has_room()):
            return Obstacle([])
        return order.obstacle(self._entry) if self._rows.taken else self._submission.obstacle(order)

    def _has_room(self) -> bool:
        """Whether the limits on processes and open files allow another line."""
        needed = (len(self._running) + 1) * _DESCRIPTORS_PER_LINE + _SPARE_DESCRIPTORS
        if needed > os.sysconf("SC_OPEN_MAX") and needed > descriptors.raise_limit():
            return False
        return bool(next(reversed(self._running.values())).pid)

    def _start(self, order: Schedule, text: str, number: int) -> None:
        submission, self._has_progressed = self._submission, True
        job_id, words = jobid.of_line(submission.name, number), submission.command_for(text)
        try:
            log = joblog.create(job_id, self._queue.descriptor, submission.header_for(text))
        except OSError:
            records.append(submission.file, records.event("end", number, exits.FAILED, 0))
            return
        variables = submission.start(order, job_id, log)
        command = Command(words, variables=variables, spawn_env=self._environment, session=True)
        line = self._running[job_id] = Line(job_id, command, log)
        try:
            if number == 1:
                submission.check_condition()
            elif self._entry.kind == schedule.CONDITIONAL and self._last_success != number - 1:
                raise skipped_after(jobid.of_line(submission.name, number - 1))
            submission.template.check(text)
        except exits.Failure as failure:
            self._finish(line, failure.status, failure)
        else:
            self._spawn(line)
        if job_id not in self._running:
            order.slots[order.slots.index(job_id)] = ""

    def _spawn(self, line: Line) -> None:
        if self._is_ending or self._rows.cancelled & {line.number, records.ALL}:
            self._finish(line, -signal.SIGTERM)
            return
        try:
            line.launch = Launch(line.command)
            line.pid = line.launch.start(dict.fromkeys((1, 2, self._spare), line.log), None)
        except CannotStart as failure:
            self._finish(line, failure.status, failure)
        except exits.Failure:
            self._recheck = POLL_LOCKS  # No process can be had now, and the line keeps its turn.
        else:
            line.leader = processes.Leader(line.pid)
            records.append(self._submission.file, records.event("pid", line.number, line.pid))

    def _finish_if_over(self, line: Line) -> None:
        if not line.pid or not line.leader.has_ended():
            return
        # Nothing tells us when a process leaves a session. A look may run ps, whose end wakes us.
        if (pause := line.look_at - time.monotonic()) > 0:
            self._recheck = loop.sooner(self._recheck, pause)
            return
        if processes.in_session(line.pid, line.since):
            pause = min(max((time.time() - line.since) / 4, 0.005), 1.0)
            line.look_at = time.monotonic() + pause
            self._recheck = loop.sooner(self._recheck, pause)
            return
        returncode = line.leader.reap()
        try:
            line.launch.close(returncode)
        except CannotStart as failure:
            complain(line.log, str(failure))
        self._finish(line, returncode)

    def _finish(self, line: Line, returncode: int, failure: exits.Failure | None = None) -> None:
        del self._running[line.id]
        if failure:
            complain(line.log, str(failure))
        self._submission.finish(line.id, line.log, returncode)
        self._has_progressed = True
        if returncode == 0:
            self._last_success = line.number

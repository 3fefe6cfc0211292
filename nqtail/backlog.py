"""The jobs that are still to be shown, and waiting for them to change.

Each write to a log wakes us. The records of the jobs on show are then read again at once. The
records of the others are read in a *rescan*, which also finds new jobs and new lines of lists. A
rescan costs more the longer the queue is, so it is put off until it takes a tenth of the time.
"""

import time
from collections import deque
from itertools import islice

from runutils.common.cli import exits
from runutils.common.jobs import jobid
from runutils.common.jobs.history import History, hold_logs
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import Job, Record
from runutils.common.jobs.watch import POLL_ALL, Watch
from runutils.common.process import loop
from runutils.common.system import pipes
from runutils.nqtail import ownjob


class Backlog:
    def __init__(
        self, queue: Queue, ids: list[str], *, everything: bool, follows: bool, waits: bool
    ) -> None:
        """Choose the jobs that `ids` name, or else the unfinished ones, or with `everything` all.

        With `follows`, the jobs that are queued later join them. `waits` is false for --no-wait.
        """
        self.history = History(queue)
        self.jobs: deque[Job] = deque()
        self._follows = follows
        # The lists that may still grow, and how many of their lines we have.
        self._lists: dict[Record, int] = {}
        # Nothing tells us of a change in another directory.
        self._timeout = POLL_ALL if any("/" in typed for typed in ids) else None
        self._watch = Watch(queue, writes=True)
        self._reader_gone: loop.Task | None = None
        # The earliest time for the next rescan, and whether one has been put off until then.
        self._rescan_at = 0.0
        self._is_rescan_due = False
        self.history.scan()
        # Our output goes to the log of such a job, so following that would never end.
        self._own = {job for job in self.history.each_job() if ownjob.is_ours(job)}
        self._avoids_deadlock = bool(self._own) and waits and not follows
        if ids:
            self._choose_named(ids, waits)
        else:
            self._choose_unnamed(everything)
        hold_logs([job for job in self.jobs if not job.is_over])

    def _choose_named(self, ids: list[str], waits: bool) -> None:
        for found in map(self.history.get, ids):
            if found.record.is_list and not found.line:
                self.jobs += self._showable(list(found.jobs))
                self._follow_growth(found.record)
            elif waits and ownjob.is_ours(found.jobs[0]):
                raise exits.Failure(f"a job cannot follow its own log: '{found.jobs[0].id}'")
            else:
                self.jobs += found.jobs

    def _choose_unnamed(self, everything: bool) -> None:
        known = self._showable(self.history.jobs())
        chosen = known if everything else [job for job in known if not job.is_over]
        self.jobs += chosen or known[-1:]  # If all are over, the last is shown.
        for record in self.history.records.values():
            self._follow_growth(record)

    def _showable(self, jobs: list[Job]) -> list[Job]:
        """Inside a job: leave out that one, and those that wait for it or follow it."""
        if not self._own:
            return jobs
        if self._avoids_deadlock:
            jobs = ownjob.without_those_held_up(jobs)
        return [job for job in jobs if job not in self._own and not ownjob.may_follow_us(job)]

    def keep_only(self, states: set[str]) -> None:
        """Narrow the choice to the jobs that are in these states now, and take no later lines."""
        self.jobs = deque(job for job in self.jobs if job.counts_as in states)
        self._lists.clear()

    def put_reruns_in_place(self, keeps_earlier: bool) -> None:
        """Order the jobs as they were first queued, which is the order of their results."""
        jobs = (job for job in self.jobs if keeps_earlier or not job.rerun)
        self.jobs = deque(sorted(jobs, key=lambda job: jobid.split(job.origin)))

    def _follow_growth(self, record: Record) -> None:
        if record.is_alive and record.may_grow:
            self._lists[record] = len(record.jobs)

    def may_grow(self) -> bool:
        """Whether more jobs may yet join."""
        return self._follows or bool(self._lists)

    def wait(self, followed: list[Job]) -> None:
        """Sleep until something may have changed, and read the records again."""
        self._reader_gone = self._reader_gone or loop.Task(pipes.wait_for_reader_to_leave, 1)
        # A line has no log until it starts, so until then its list's lock stands for it.
        jobs = followed or islice(self.jobs, 1)
        names = [job.id if job.has_started else job.record.name for job in jobs]
        timeout = self._timeout
        if self._is_rescan_due:
            timeout = loop.sooner(timeout, max(self._rescan_at - time.monotonic(), 0))
        self._watch.wait(names + [record.name for record in self._lists], timeout)
        if self._reader_gone.done:
            raise BrokenPipeError
        for record in {job.record for job in followed}:
            record.refresh()
        self._rescan_or_put_off()

    def _rescan_or_put_off(self) -> None:
        began = time.monotonic()
        self._is_rescan_due = began < self._rescan_at
        if not self._is_rescan_due:
            self._rescan()
            self._rescan_at = began + 10 * (time.monotonic() - began)

    def _rescan(self) -> None:
        for record in {job.record for job in self.jobs if not job.is_over}.union(self._lists):
            record.refresh()
        jobs_seen = self._lists
        if self._follows:
            jobs_seen |= dict.fromkeys(self.history.scan(), 0)
        self._lists = {}
        for record, count in jobs_seen.items():
            self.jobs += self._showable(record.jobs[count:])
            self._follow_growth(record)
        hold_logs([job for job in self.jobs if not job.is_over])

    def take_started(self, most_running: int) -> list[Job]:
        """Take jobs out of turn: all that have ended, and up to that many that run."""
        if self._is_rescan_due:
            return []  # No state has been read since we last took any.
        started = [job for job in self.jobs if job.state != "queued"]
        running = [job for job in started if not job.is_over]
        too_many = set(running[most_running:])
        self.jobs = deque(job for job in self.jobs if job.state == "queued" or job in too_many)
        return [job for job in started if job not in too_many]

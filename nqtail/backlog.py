"""The jobs that are still to be shown, and waiting for them to change."""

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
        self, queue: Queue, ids: list[str], everything: bool, follows: bool, waits: bool
    ) -> None:
        self.history = History(queue)
        self.jobs: deque[Job] = deque()
        self._follows = follows
        # The lists that may still grow, and how many of their lines we have.
        self._lists: dict[Record, int] = {}
        # Nothing tells us of a change in another directory.
        self._timeout = POLL_ALL if any("/" in typed for typed in ids) else None
        self._watch = Watch(queue, writes=True)
        self._reader_gone: loop.Task | None = None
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
        self.jobs += [job for job in known if everything or not job.is_over] or known[-1:]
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
        self._is_rescan_due = (began := time.monotonic()) < self._rescan_at
        if not self._is_rescan_due:
            self._rescan()
            # It costs more the longer the queue is, so it gets a tenth of the time at most.
            self._rescan_at = began + 10 * (time.monotonic() - began)

    def _rescan(self) -> None:
        for record in {job.record for job in self.jobs if not job.is_over}.union(self._lists):
            record.refresh()
        new = self.history.scan() if self._follows else []
        growing, self._lists = self._lists | dict.fromkeys(new, 0), {}
        for record, count in growing.items():
            self.jobs += self._showable(record.jobs[count:])
            self._follow_growth(record)
        hold_logs([job for job in self.jobs if not job.is_over])

    def take_started(self, most: int) -> list[Job]:
        """Take jobs out of turn, once they have started or ended."""
        if self._is_rescan_due:
            return []
        taken = [job for job in self.jobs if job.state != "queued"]
        running = [job for job in taken if not job.is_over]
        left = set(running[most:])
        self.jobs = deque(job for job in self.jobs if job.state == "queued" or job in left)
        return [job for job in taken if job not in left]

"""nq --each --skip-done: telling which lines of a list are left to do.

A *task* is a job together with its reruns, and stands as its latest run does. Two tasks are the
same work if their filled-in commands and their directories are. Each line claims one task of the
same work that no earlier line has claimed, so three equal lines need three successes:

    the line finds                                  it is
    a task that succeeded, waits or runs            passed over
    only one that failed, was lost or cancelled     queued as that one's rerun
    none                                            queued as a new job

The caller holds the queue's rerun lock from `catch_up` until it has stored the lines. So of two
calls at once, the later one sees what the earlier has queued.
"""

import os
from collections import defaultdict

from runutils.common.jobs import jobid, joblog, records
from runutils.common.jobs.history import History
from runutils.common.jobs.records import FAILURES, Job, Record
from runutils.nq.running.submission import Submission


class Resumption:
    def __init__(self, submission: Submission) -> None:
        self.history = History(submission.queue)
        self.passed_over = 0
        self._submission = submission
        # The latest run of each task that no line has claimed, by the id of its first run.
        self._unclaimed: dict[str, Job] = {}
        # For each command, the tasks that were under way or done when we read them, and the others.
        self._covered: defaultdict[str, list[str]] = defaultdict(list)
        self._failed: defaultdict[str, list[str]] = defaultdict(list)
        self._claimed: set[str] = set()
        # For each record that we have read, how many of its jobs we have entered.
        self._entered: dict[str, int] = {}

    def catch_up(self) -> None:
        """Enter the jobs that others have queued since we last looked."""
        if not self._entered:
            self.history.scan()
        for name in os.listdir(self._submission.queue.state):
            if name not in self._entered and name != self._submission.name and jobid.is_id(name):
                self.history.find(name)
        for name, record in sorted(self.history.records.items()):
            if name in self._entered and record.is_alive and record.may_grow:
                record.refresh()
            if name != self._submission.name and self._shares_directory(record):
                for job in record.jobs[self._entered.get(name, 0) :]:
                    self._enter(job, record.command_for(job.line))
            self._entered[name] = len(record.jobs)

    def _shares_directory(self, record: Record) -> bool:
        return record.settings.get("directory") == self._submission.settings.get("directory")

    def _enter(self, job: Job, command: list[str]) -> None:
        if job.is_forgotten or job.rerun or job.origin in self._claimed:
            return
        self._unclaimed[job.origin] = job
        tasks = self._failed if job.state in FAILURES else self._covered
        tasks[_key_of(command)].append(job.origin)

    def rows_for(self, lines: list[str]) -> list[tuple[str, Job | None]]:
        """The lines to queue, each with the job that it reruns, if any."""
        rows: list[tuple[str, Job | None]] = []
        for line in lines:
            key = _key_of(self._submission.template.fill(line))
            if self._claim(self._covered.get(key), has_failed=False):
                self.passed_over += 1
            else:
                rows.append((line, self._claim(self._failed.get(key), has_failed=True)))
        return rows

    def _claim(self, origins: list[str] | None, has_failed: bool) -> Job | None:
        """Take one of these tasks. One that was rerun since may be in both of a command's lists."""
        while origins:
            job = self._unclaimed.get(origins.pop())
            if job and not (has_failed and job.state not in FAILURES):
                del self._unclaimed[job.origin]
                self._claimed.add(job.origin)
                return job
        return None

    def keep_prerequisite(self, rerun: Job | None) -> None:
        """With --if-ok, our first line needs what its earlier run did, and not that failed run."""
        if rerun and "if-ok" in self._submission.settings:
            needed = self.history.prerequisite(rerun)
            self._submission.settings["if-ok"] = self.history.latest(needed).id if needed else ""

    def complete_earlier_lists(self) -> None:
        """Our whole list is in, so an earlier try that was cut short counts as failed no more."""
        for record in self.history.records.values():
            is_same = record.command == self._submission.command and self._shares_directory(record)
            if not (is_same and record.may_grow):
                continue
            if file := record.queue.open_state(record.name, os.O_RDWR | os.O_APPEND):
                if not joblog.is_locked(file):  # Or its submitter is still reading lines.
                    records.append(file, ("complete", ""))
                os.close(file)


def _key_of(command: list[str]) -> str:
    return "\0".join(command)

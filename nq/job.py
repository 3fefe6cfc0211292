"""The process that waits its turn and then becomes the command. Its stdout is the log."""

import fcntl
import os
import stat

from common.cli import exits
from common.jobs import joblog
from common.jobs.joblog import Log
from common.jobs.queuedir import Queue
from common.process import descriptors, executable, loop
from common.state import locks
from nq import park
from nq.ledger import Previous

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


class Job:
    def __init__(self, queue: Queue, name: str, words: list[str], collar: int, jobs: int = 1):
        self.queue = queue
        self.name = name
        self.command = words
        self.collar = collar
        self.jobs = jobs
        # With --if-ok, the job that must have succeeded.
        self.condition: Previous | None = None

    def blockers(self, listing: list[str]) -> list[Log]:
        """Jobs of which one must end before we can start. The latest wake us least often."""
        found = []
        for log in self.queue.unfinished(listing, before=self.name):
            found.append(log)
            if len(found) == self.jobs:
                return found
        for log in found:
            log.close()
        return []

    def run_after(self, blockers: list[Log]) -> "NoReturn":
        while blockers:
            self._wait_for_any(blockers)
            blockers = self.blockers(self.queue.listing())
        ending = self._previous_ending()
        os.close(self.collar)
        try:
            os.write(1, joblog.STARTED)
            os.fchmod(1, stat.S_IMODE(os.fstat(1).st_mode) | stat.S_IXUSR)
        except OSError:
            pass  # A full disk is for the job itself to meet.
        if self.condition and ending != 0:
            raise exits.Failure(
                f"skipped, as the job before did not succeed: {self.condition.name}"
            )
        self._become_command()

    def _wait_for_any(self, blockers: list[Log]) -> None:
        _drop_inherited_locks(blockers)
        if len(blockers) > 1:
            first = locks.lock_any([log.descriptor for log in blockers], mode=fcntl.LOCK_SH)
            if first is not None:
                locks.release(first)
            return
        if self.jobs == 1:
            self._park(blockers[0])
        blockers[0].wait()
        blockers[0].close()

    def _previous_ending(self) -> int | None:
        if self.condition and self.condition.log:
            return self.condition.log.wait_for_ending()
        return self.condition.ending if self.condition else None

    def _become_command(self) -> "NoReturn":
        os.environ["NQJOBID"] = self.name
        path = executable.find(self.command[0])
        # Keeps the lock should the supervisor be killed and the job redirect its output.
        descriptors.pass_on(1)
        loop.restore()
        try:
            executable.become(path, self.command)
        except OSError as error:
            raise executable.cannot_start(path, error.errno or 0) from None

    def _park(self, blocker: Log) -> None:
        ours = [self.queue.descriptor, self.collar]
        previous = ["", "", ""]
        if condition := self.condition:
            ours += [condition.log.descriptor] if condition.log else []
            descriptor = condition.log.descriptor if condition.log else ""
            previous = [condition.name, str(descriptor), "0" if condition.ending == 0 else ""]
        state = [self.name, str(self.queue.descriptor), str(self.collar), *previous, *self.command]
        park.until_unlocked(blocker.descriptor, ours, "job", state)


def resume(state: list[str]) -> "NoReturn":
    name, directory, collar, previous, previous_log, succeeded, *words = state
    job = Job(Queue(int(directory)), name, words, int(collar))
    if previous:
        log = Log(previous, int(previous_log)) if previous_log else None
        job.condition = Previous(previous, log, 0 if succeeded else None)
    job.run_after(job.blockers(job.queue.listing()))


def _drop_inherited_locks(blockers: list[Log]) -> None:
    """A job submitted by a job must not hold the very lock that it waits for."""
    for descriptor in filter(os.get_inheritable, descriptors.all_open()):
        writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY
        if writes and any(os.path.sameopenfile(descriptor, log.descriptor) for log in blockers):
            os.close(descriptor)

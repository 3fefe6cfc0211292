"""nqtail: follow the logs of nq's jobs."""

import os

from common import program
from common.cli import exits
from common.cli.options import Arguments, Option
from common.cli.tool import Tool
from common.jobs import queuedir
from common.jobs.jobid import is_id
from common.jobs.joblog import Log
from common.jobs.queuedir import DIRECTORY, Queue
from common.process import descriptors
from common.streams import output
from nqtail.changes import Changes

OPTIONS = (
    Option("-a --all"),
    Option("-n --no-wait"),
    Option("-q --quiet"),
    Option("-f --follow"),
    DIRECTORY,
)


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        arguments.one_of("--no-wait", "--follow")
        self.all = arguments.has("--all")
        self.waits = not arguments.has("--no-wait")
        self.quiet = arguments.has("--quiet")
        self.follow = arguments.has("--follow")
        self.ids = queuedir.typed_ids(arguments)


class Backlog:
    """The jobs still to show. Unfinished logs are held open, as they may move when they end."""

    def __init__(self, queue: Queue, settings: Settings) -> None:
        self._queue = queue
        self._follows = settings.follow
        listing = queue.listing()
        self._seen = set(listing)
        self._jobs: list[Log | str] = []
        if settings.ids:
            self._jobs += map(self._locate, settings.ids)
            return
        unfinished = {log.name: log for log in queue.unfinished(listing)}
        names = sorted(filter(is_id, listing) if settings.all else unfinished)
        self._jobs += (unfinished.get(name, name) for name in names)
        if not self._jobs and (last := queue.newest(listing)):
            self._jobs.append(last)

    def _locate(self, typed: str) -> Log:
        if log := self._queue.locate(typed):
            return log
        raise self._queue.no_such_job(typed)

    def add_new_jobs(self, arrivals: list[str] | None) -> None:
        """With --follow, add the jobs among `arrivals`, or list the directory if that is None."""
        if self._follows:
            names = self._queue.listing() if arrivals is None else arrivals
            new = sorted(filter(is_id, set(names) - self._seen))
            self._seen.update(new)
            self._jobs += filter(None, map(self._queue.locate, new))

    def take(self) -> Log | None:
        """Remove the next job from the backlog and return its open log, if any is left."""
        while self._jobs:
            job = self._jobs.pop(0)
            if log := self._queue.open(job) if isinstance(job, str) else job:
                return log
        return None


class Printer:
    """Prints one log as it grows."""

    def __init__(self, log: Log, quiet: bool) -> None:
        self._log = log
        self._quiet = quiet
        self._offset = 0
        self._in_line = False
        heading = f"==> {log.name} {log.exec_line()}" if quiet else f"==> {log.name}"
        output.write(1, exits.printable(heading).encode() + b"\n")

    def catch_up(self) -> None:
        size = os.fstat(self._log.descriptor).st_size
        if size < self._offset:
            exits.log(f"truncated: {self._log.name}")
            self._offset = 0
        while not self._quiet and self._offset < size:
            if not (data := os.pread(self._log.descriptor, output.BLOCK, self._offset)):
                break
            output.write(1, data)
            self._offset += len(data)
            self._in_line = not data.endswith(b"\n")

    def finish(self) -> None:
        self.catch_up()
        if self._in_line:
            output.write(1, b"\n")
        self._log.close()


def nqtail(arguments: Arguments) -> int:
    settings = Settings(arguments)
    queue = Queue.chosen_by(arguments)
    descriptors.raise_limit()
    changes = Changes()
    if settings.follow:
        changes.watch_queue(queue.descriptor)
    backlog = Backlog(queue, settings)
    after_lost = False
    while (log := backlog.take()) or settings.follow:
        if log is None:
            backlog.add_new_jobs(changes.wait())
            continue
        printer = Printer(log, settings.quiet)
        if settings.waits and log.is_unfinished():
            over = changes.watch_job(log)
            while not over.is_set():
                printer.catch_up()
                backlog.add_new_jobs(changes.wait())
            after_lost = False
        elif settings.waits:
            printer.catch_up()
            after_lost = log.wait_for_returncode(after_lost) is None
        printer.finish()
    return 0


TOOL = Tool("nqtail", OPTIONS, nqtail, operands="jobs", needs_arguments=False)


def main() -> None:
    program.run(TOOL)

"""nqtail: follow the logs of nq's jobs."""

from common import program
from common.cli import exits
from common.cli.options import Arguments, Option
from common.cli.tool import Tool
from common.jobs import queuedir
from common.jobs.queuedir import DIRECTORY, Queue
from nqtail.backlog import Backlog
from nqtail.changes import Changes
from nqtail.printers import LabelPrinter, Printer, QuietPrinter

OPTIONS = (
    Option("-a --all"),
    Option("-n --no-wait"),
    Option("-q --quiet"),
    Option("-f --follow"),
    Option("-p --parallel"),
    DIRECTORY,
)


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        arguments.one_of("--no-wait", "--follow")
        self.all = arguments.has("--all")
        self.waits = not arguments.has("--no-wait")
        self.parallel = arguments.has("--parallel")
        loud = LabelPrinter if self.parallel else Printer
        self.printer = QuietPrinter if arguments.has("--quiet") else loud
        self.follow = arguments.has("--follow")
        self.ids = queuedir.typed_ids(arguments)


def open_queue(arguments: Arguments) -> Queue:
    try:
        return Queue.looked_at(arguments)
    except exits.Failure as failure:
        # Scripts know this error by its first words.
        cause = str(failure).removeprefix("cannot open or create directory")
        if cause != str(failure):
            raise exits.Failure(f"cannot create directory there, nor open one{cause}") from None
        raise


def follow_in_order(backlog: Backlog, changes: Changes, settings: Settings) -> None:
    after_lost = False
    while (log := backlog.take()) or settings.follow:
        if log is None:
            backlog.add_new_jobs(changes.wait())
            continue
        printer = settings.printer(log)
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


def nqtail(arguments: Arguments) -> int:
    settings = Settings(arguments)
    changes = Changes()
    queue = open_queue(arguments)
    is_new = queue.is_missing
    while queue.is_missing and settings.follow and not settings.ids:
        changes.pause()
        queue = open_queue(arguments)
    at_once = settings.parallel and settings.waits
    if settings.follow or at_once:
        changes.watch_queue(queue.descriptor, starts=at_once)
    # Every job in a directory that we waited for was queued after we started.
    backlog = Backlog(queue, settings.ids, settings.all or is_new, settings.follow)
    if at_once:
        from nqtail import parallel

        parallel.follow(backlog, changes, settings.printer, settings.follow)
    else:
        follow_in_order(backlog, changes, settings)
    return 0


TOOL = Tool("nqtail", OPTIONS, nqtail, operands="jobs", needs_arguments=False)


def main() -> None:
    program.run(TOOL)

"""nqtail: follow the logs of nq's jobs."""

import time

from runutils.common import program
from runutils.common.cli.options import Arguments, Option, Tool
from runutils.common.jobs.history import typed_ids, wanted_states
from runutils.common.jobs.queuedir import DIRECTORY, Queue
from runutils.common.jobs.watch import POLL_ALL
from runutils.common.system import descriptors, pipes
from runutils.nqtail.backlog import Backlog
from runutils.nqtail.printers import BarePrinter, LabelPrinter, Printer, QuietPrinter

OPTIONS = (
    Option("-a --all"),
    Option("-n --no-wait"),
    Option("-q --quiet"),
    Option("-f --follow"),
    Option("-p --parallel"),
    Option("--state", "STATES"),
    Option("--bare"),
    DIRECTORY,
)
PRINTERS = {"--quiet": QuietPrinter, "--parallel": LabelPrinter, "--bare": BarePrinter}


def show(backlog: Backlog, make_printer: type[Printer], waits: bool, most: int) -> None:
    """Print the logs in order, or with `most` those of up to that many running jobs at once."""
    printers: list[Printer] = []
    while printers or backlog.jobs or (waits and backlog.may_grow()):
        if printers or not backlog.jobs:
            backlog.wait([printer.job for printer in printers])
        jobs = backlog.take_started(most - len(printers)) if most else []
        if backlog.jobs and not (jobs or printers):
            jobs = [backlog.jobs.popleft()]  # The next is shown while it waits.
        printers, earlier = [], printers
        for printer in (*earlier, *map(make_printer, jobs)):
            is_over = not waits or printer.is_over()
            printer.catch_up()
            if not is_over:
                printers.append(printer)
                continue
            if waits:
                printer.job.record.await_status()
            printer.finish()


def nqtail(arguments: Arguments) -> int:
    arguments.one_of("--no-wait", "--follow")
    arguments.one_of("--state", "--follow")
    for other in "--parallel", "--quiet":
        arguments.one_of("--bare", other)
    states, follows = wanted_states(arguments), arguments.has("--follow")
    queue = Queue.chosen_by(arguments)
    ids, is_new = typed_ids(arguments, queue), queue.is_missing
    while queue.is_missing and follows and not ids and pipes.has_reader(1):
        time.sleep(POLL_ALL)
        queue = Queue.chosen_by(arguments)
    limit = descriptors.raise_limit()
    # Every job in a directory that we waited for was queued after we started.
    everything = is_new or any(map(arguments.has, ("--all", "--bare", "--state")))
    waits = not arguments.has("--no-wait")
    backlog = Backlog(queue, ids, everything, follows, waits)
    if states:
        backlog.keep_only(states)
    if arguments.has("--bare") and not ids:
        backlog.put_reruns_in_place(keeps_earlier=bool(states) or arguments.has("--all"))
    printer = next((kind for flag, kind in PRINTERS.items() if arguments.has(flag)), Printer)
    show(backlog, printer, waits, most=limit // 4 if waits and arguments.has("--parallel") else 0)
    return 0


TOOL = Tool("nqtail", OPTIONS, nqtail, operands="jobs", needs_arguments=False)


def main() -> None:
    program.run(TOOL)

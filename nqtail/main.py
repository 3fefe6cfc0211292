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


def show(backlog: Backlog, make_printer: type[Printer], waits: bool, at_once: int | None) -> None:
    """Print the logs one by one, or with `at_once` those of up to that many running jobs."""
    printers: list[Printer] = []
    while printers or backlog.jobs or (waits and backlog.may_grow()):
        if printers or not backlog.jobs:
            backlog.wait([printer.job for printer in printers])
        jobs = backlog.take_started(at_once - len(printers)) if at_once else []
        if backlog.jobs and not (jobs or printers):
            jobs = [backlog.jobs.popleft()]  # The next is shown while it waits.
        printers += map(make_printer, jobs)
        printers = print_news(printers, waits)


def print_news(printers: list[Printer], waits: bool) -> list[Printer]:
    """Print what is new in each log. Returns the printers whose jobs may write more."""
    unfinished = []
    for printer in printers:
        # In this order, so that we miss nothing that a job writes just before it ends.
        is_over = not waits or printer.is_over()
        printer.catch_up()
        if not is_over:
            unfinished.append(printer)
            continue
        if waits:
            printer.job.record.await_status()
        printer.finish()
    return unfinished


def refuse_conflicts(arguments: Arguments) -> None:
    arguments.one_of("--no-wait", "--follow")
    arguments.one_of("--state", "--follow")
    arguments.one_of("--bare", "--parallel")
    arguments.one_of("--bare", "--quiet")


def wait_for_directory(queue: Queue, arguments: Arguments) -> Queue:
    """Open the queue once it exists. It stays missing if our reader leaves first."""
    while queue.is_missing and pipes.has_reader(1):
        time.sleep(POLL_ALL)
        queue = Queue.chosen_by(arguments)
    return queue


def printer_for(arguments: Arguments) -> type[Printer]:
    for option, printer in PRINTERS.items():
        if arguments.has(option):
            return printer
    return Printer


def nqtail(arguments: Arguments) -> int:
    refuse_conflicts(arguments)
    states = wanted_states(arguments)
    follows, waits = arguments.has("--follow"), not arguments.has("--no-wait")
    queue = Queue.chosen_by(arguments)
    ids = typed_ids(arguments, queue)
    # Every job in a directory that we wait for is queued after we started, and so is news.
    everything = queue.is_missing or any(map(arguments.has, ("--all", "--bare", "--state")))
    if follows and not ids:
        queue = wait_for_directory(queue, arguments)
    most_open_files = descriptors.raise_limit()
    backlog = Backlog(queue, ids, everything=everything, follows=follows, waits=waits)
    if states:
        backlog.keep_only(states)
    if arguments.has("--bare") and not ids:
        backlog.put_reruns_in_place(keeps_earlier=bool(states) or arguments.has("--all"))
    at_once = most_open_files // 4 if waits and arguments.has("--parallel") else None
    show(backlog, printer_for(arguments), waits, at_once)
    return 0


TOOL = Tool("nqtail", OPTIONS, nqtail, operands="jobs", needs_arguments=False)


def main() -> None:
    program.run(TOOL)

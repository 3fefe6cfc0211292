"""nq --each: one job for each line of stdin."""

import os
import select
import time
from codecs import BOM_UTF8

from common.cli import exits
from common.cli.options import Arguments
from common.process import executable
from common.process.signals import signal
from common.streams import output
from nq import watch  # noqa: F401 (loaded once here, and not in each job)
from nq.options import FOR_JOBS
from nq.submit import Submission, start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# A job that has to park costs two more starts of Python. So we let each job start before we queue
# the next, but spend only this long on that for each, and save up no more than that.
PATIENCE_EARNED, MOST_PATIENCE = 0.015, 0.25


def queue_each(arguments: Arguments) -> int:
    submission, template = Submission(arguments), arguments.command()
    submission.reads_stdin = False
    options = ["-n", *_options_for_jobs(arguments), "--"]
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The supervisors are ours to reap until we end.
    patience = MOST_PATIENCE
    for queued, line in enumerate(_read_lines(arguments.has("--null"))):
        submission.command = executable.with_line(template, line)
        submission.words = [*options, *submission.command]
        try:
            job_id, until_started = start(submission)
        except (exits.Failure, OSError) as error:
            raise exits.Failure(f"{exits.explain(error)} (after queueing {queued})") from None
        try:
            submission.announce(job_id)
        except BrokenPipeError:
            submission.quiet = True  # The rest of the list is queued all the same.
        began = time.monotonic()
        _wait_until_readable(until_started, patience)
        os.close(until_started)
        spent = time.monotonic() - began
        patience = min(max(patience - spent, 0) + PATIENCE_EARNED, MOST_PATIENCE)
    return 0


def _options_for_jobs(arguments: Arguments) -> list[str]:
    """Those for the first line of each log, so that `sh ID` queues that one job again."""
    words = []
    for option in FOR_JOBS:
        if arguments.has(option.name) and option.name != "--no-stdin":
            words += [option.spellings[0], *([arguments.text(option.name)] if option.value else [])]
    return words


def _read_lines(by_nul: bool) -> "Iterator[bytes]":
    """As they come. Empty ones are dropped, and between newlines a CR and a leading BOM too."""
    separator, rest, is_first = b"\0" if by_nul else b"\n", b"", True
    while True:
        _wait_until_readable(0, None)  # Someone may have made it non-blocking.
        data = os.read(0, output.BLOCK)
        if not by_nul and b"\0" in data:
            raise exits.Failure(
                "stdin has a NUL byte; give -0, or if it is UTF-16 save it as UTF-8"
            )
        *lines, rest = (rest + (data or separator)).split(separator)
        if lines and not by_nul:
            lines[0] = lines[0].removeprefix(BOM_UTF8) if is_first else lines[0]
            lines, is_first = [line.removesuffix(b"\r") for line in lines], False
        yield from filter(None, lines)
        if not data:
            return


def _wait_until_readable(descriptor: int, timeout: float | None) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    poller.poll(None if timeout is None else timeout * 1000)

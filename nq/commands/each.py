"""nq --each: storing the lines of stdin as a list, and starting its runner."""

import os
from collections.abc import Iterator
from contextlib import suppress

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments, not_empty
from runutils.common.jobs import jobid, joblog, lists, records
from runutils.common.jobs.queuedir import JOB_OPTIONS, Queue
from runutils.common.jobs.template import Template, column_names
from runutils.common.process import loop
from runutils.common.streams import output
from runutils.nq.commands.submit import submission_of
from runutils.nq.running import runner, schedule
from runutils.nq.running.submission import Submission


class NewList:
    """A list that is being queued. It may grow for as long as we keep its record locked."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._count = 0
        try:
            with (queue := submission.queue):
                submission.enter(jobid.LIST, [])
                lock = joblog.create(submission.name, queue.descriptor, b"", os.O_WRONLY)
                schedule.write_count(lock, 0)
            runner.start(submission, lock)
        except OSError as error:
            raise submission.failure(error) from None

    def add(self, fields: list[tuple[str, str]]) -> list[str]:
        """Append the rows in these fields, and return their ids."""
        queue, name = self._submission.queue, self._submission.name
        added = sum(key == "line" for key, _ in fields)
        with queue:
            if not queue.is_locked(name):
                raise exits.Failure("the list was cancelled, or its runner was killed")
            counter = os.open(name, os.O_RDWR, dir_fd=queue.descriptor)
            schedule.write_count(counter, schedule.read_count(counter) + added)
            os.close(counter)
            queue.announce_change()  # Whoever wakes waits for the lock, and so sees the rows.
            self._store(("queued", str(records.now())), *fields)
        self._count += added
        messages.log(f"queued {added} lines in {queue.path}")
        return [jobid.of_line(name, self._count - n) for n in reversed(range(added))]

    def close(self) -> None:
        """Record that no line is missing."""
        self._store(("complete", ""))
        os.fsync(self._submission.file)
        os.close(self._submission.file)

    def _store(self, *fields: tuple[str, str]) -> None:
        if not records.append(self._submission.file, *fields):
            path = self._submission.queue.path
            raise exits.Failure(f"cannot store the lines; is the disk full? '{path}'")


def print_ids(ids: list[str], arguments: Arguments) -> None:
    if not arguments.has("--quiet"):
        with suppress(BrokenPipeError):  # A reader that leaves stops no list from being queued.
            loop.call(output.write, 1, "".join(f"{job_id}\n" for job_id in ids).encode())


def run(queue: Queue, arguments: Arguments) -> int:
    submission, new = submission_of(arguments, queue), None
    submission.options = ["-n", *_options_for_jobs(arguments), "--"]
    batches = _choose_input(arguments, submission)
    loop.start()
    try:
        while lines := _next_batch(batches):
            new = new or NewList(submission)
            print_ids(new.add([("line", os.fsdecode(line)) for line in lines]), arguments)
        if new:
            new.close()
    except (exits.Failure, OSError, exits.Interrupted) as error:
        (stored := records.Record(queue, submission.name)).refresh()
        progress = f"(after queueing {len(stored.jobs)})"
        if not isinstance(error, exits.Interrupted):
            raise exits.Failure(f"{exits.explain(error)} {progress}") from None
        messages.say(f"interrupted {progress}")
        raise
    return 0


def _choose_input(arguments: Arguments, submission: Submission) -> Iterator[list[bytes]]:
    """The lines of stdin, in batches. A template that cannot work is refused before any."""
    arguments.one_of("--csv", "--null")
    if arguments.one_of("--csv", "--replace") != "--csv":
        marker = submission.settings["marker"] = arguments.get("--replace", not_empty, "")
        Template(submission.command, marker)
        return lists.read(arguments.has("--null"))
    table = lists.Table(column_names(submission.command))
    submission.settings["columns"] = "\n".join(table.columns)
    used = Template(submission.command, columns=table.columns).placeholders
    return table.read_rows([placeholder[1:-1] for placeholder in used])


def _next_batch(batches: Iterator[list[bytes]]) -> list[bytes]:
    lines: list[bytes] = []
    loop.call(lambda: lines.extend(next(batches, [])))
    return lines


def _options_for_jobs(arguments: Arguments) -> list[str]:
    """Those for the first line of each log, so that `sh ID` queues that one job again."""
    words = []
    for option in JOB_OPTIONS:
        if arguments.has(option.name) and option.name != "--no-stdin":
            words += [option.spellings[0], *([arguments.text(option.name)] if option.value else [])]
    return words

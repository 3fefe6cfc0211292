"""nq --each: storing the lines of stdin as a list, and starting its runner."""

import os
from collections.abc import Iterator
from contextlib import suppress

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments, not_empty
from runutils.common.jobs import jobid, joblog, lists, records, refusals
from runutils.common.jobs.queuedir import JOB_OPTIONS, Queue
from runutils.common.jobs.records import Job
from runutils.common.jobs.tables.table import Table
from runutils.common.jobs.template import Template
from runutils.common.process import loop
from runutils.common.state import locks
from runutils.common.streams import output
from runutils.nq.commands.ownfiles import is_own_file
from runutils.nq.commands.resume import Resumption
from runutils.nq.commands.submit import submission_of, tell_if_paused
from runutils.nq.commands.wait import unfinished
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
    if ids and not arguments.has("--quiet"):
        with suppress(BrokenPipeError):  # A reader that leaves stops no list from being queued.
            loop.call(output.write, 1, "".join(f"{job_id}\n" for job_id in ids).encode())


def link_to(job: Job) -> tuple[str, str]:
    """The field that goes before a row which reruns that job."""
    return "reruns", f"{job.id} {job.origin}"


def lock_for_reruns(queue: Queue) -> int:
    """Whoever queues a job because of what the history says holds this, so that none does twice."""
    locks.lock(lock := os.open(".", os.O_RDONLY, dir_fd=queue.state))
    return lock


class Queueing:
    """Takes the lines of stdin a batch at a time. The list is made once a line is left to queue."""

    def __init__(self, submission: Submission, skips_done: bool) -> None:
        self._submission = submission
        self._list: NewList | None = None
        self._own_files = 0
        self._resumption = Resumption(submission) if skips_done else None

    def add(self, batch: list[bytes]) -> list[str]:
        """Queue the lines that need it, and return their ids."""
        queue, lines = self._submission.queue, list(map(os.fsdecode, batch))
        if "columns" not in self._submission.settings:
            lines = [line for line in lines if not is_own_file(line, queue)]
            self._own_files += len(batch) - len(lines)
        if not self._resumption:
            return self._store([("line", line) for line in lines])
        lock = lock_for_reruns(queue)
        try:
            return self._store(self._rows_left(self._resumption, lines))
        finally:
            locks.release(lock)

    def _rows_left(self, resumption: Resumption, lines: list[str]) -> list[tuple[str, str]]:
        resumption.catch_up()
        rows, fields = resumption.rows_for(lines), []
        if rows and not self._list:
            resumption.keep_prerequisite(rows[0][1])
        for line, earlier in rows:
            if earlier:
                fields.append(link_to(earlier))
            fields.append(("line", line))
        return fields

    def _store(self, fields: list[tuple[str, str]]) -> list[str]:
        if not fields:
            return []
        self._list = self._list or NewList(self._submission)
        return self._list.add(fields)

    def finish(self) -> None:
        """The input has ended."""
        if self._list:
            self._list.close()
            tell_if_paused(self._submission.queue)
        if self._resumption:
            self._resumption.complete_earlier_lists()
        tell = messages.say if os.isatty(2) else messages.log
        if self._resumption and self._resumption.passed_over:
            lines = _counted(self._resumption.passed_over, "line")
            tell(f"passed over {lines} whose job has succeeded, or waits or runs")
        if self._own_files:
            tell(f"passed over {self._own_files} of the queue's own files")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def run(queue: Queue, arguments: Arguments) -> int:
    submission = submission_of(arguments, queue)
    submission.options = ["-n", *_options_for_jobs(arguments), "--"]
    if arguments.has("--skip-done"):
        submission.settings["skip-done"] = ""
    batches = _choose_input(arguments, submission)
    try:
        with queue:
            queue.make_state()  # Even an empty list makes the directory a queue.
    except OSError as error:
        raise submission.failure(error) from None
    queueing = Queueing(submission, arguments.has("--skip-done"))
    loop.start()
    try:
        while lines := _next_batch(batches):
            print_ids(queueing.add(lines), arguments)
        queueing.finish()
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
        _check(Template(submission.command, marker), submission.queue)
        return lists.read(arguments.has("--null"))
    table = Table(submission.command)
    submission.settings["columns"] = "\n".join(table.columns)
    template = Template(submission.command, columns=table.columns)
    _check(template, submission.queue)
    return table.read_rows([placeholder[1:-1] for placeholder in template.placeholders])


def _check(template: Template, queue: Queue) -> None:
    refusals.check_program(template, may_yet_be_made=lambda: bool(unfinished(queue)))
    refusals.check_placeholders(template, unique="$NQJOBID", slot="$NQSLOT")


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

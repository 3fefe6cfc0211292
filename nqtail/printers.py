"""Printing one log as it grows."""

import os

from runutils.common.cli import messages
from runutils.common.jobs import joblog
from runutils.common.jobs.records import Job
from runutils.common.process import loop
from runutils.common.streams import output


def _print(data: bytes) -> None:
    loop.call(output.write, 1, data)


class Printer:
    """Prints the log under a heading. A line of a list has no log until it starts."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._offset = self._size = 0
        self._in_line = False
        self._begin()

    def _begin(self) -> None:
        _print(messages.printable(f"==> {self.job.id}").encode() + b"\n")

    def _write(self, data: bytes) -> None:
        _print(data)
        self._in_line = not data.endswith(b"\n")

    def is_over(self) -> bool:
        """Whether the job has ended, and its status line is written."""
        self.job.hold_log()
        return self.job.is_over and not (self.job.held and joblog.is_locked(self.job.held))

    def catch_up(self) -> None:
        self.job.hold_log()
        if (log := self.job.held) is None:
            return
        earlier_size, self._size = self._size, os.fstat(log).st_size
        if self._size < earlier_size:
            messages.log(f"truncated: {self.job.id}")
            self._offset = 0
        header = b"" if self._offset else self.job.record.header_for(self.job.line)
        if header and os.pread(log, len(header), 0) == header:
            self._take_header(header)
        end = self._end()
        while self._offset < end and (data := os.pread(log, output.BLOCK, self._offset)):
            self._write(data := data[: end - self._offset])
            self._offset += len(data)

    def _take_header(self, header: bytes) -> None:
        if os.isatty(1):
            self._write(messages.printable(os.fsdecode(header[:-1])).encode() + b"\n")
            self._offset = len(header)

    def _end(self) -> int:
        """How far to print the log for now."""
        return self._size

    def finish(self) -> None:
        self.catch_up()
        if self._in_line:
            self._write(b"\n")
        self.job.release_log()


class QuietPrinter(Printer):
    """Prints only a heading, with the job's command."""

    def _begin(self) -> None:
        header = os.fsdecode(self.job.record.header_for(self.job.line))[:-1]
        _print(messages.printable(f"==> {self.job.id} {header}").encode() + b"\n")

    def catch_up(self) -> None:
        return


class BarePrinter(Printer):
    """Prints only what the job wrote."""

    def _begin(self) -> None:
        return

    def _take_header(self, header: bytes) -> None:
        self._offset = len(header) + 1  # An empty line follows once the job starts.

    def _write(self, data: bytes) -> None:
        _print(data)

    def _end(self) -> int:
        # A job's end is recorded before its status line is written.
        if not self.job.is_over:
            self.job.record.refresh()
        return self._size if self.job.size is None else min(self._size, self.job.size)


class LabelPrinter(Printer):
    """Prints whole lines, each behind the job's id and a tab."""

    def _begin(self) -> None:
        self._label = messages.printable(self.job.id).encode() + b"\t"
        self._partial = bytearray()

    def _write(self, data: bytes) -> None:
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            lines = whole.replace(b"\n", b"\n" + self._label)
            _print(b"".join((self._label, self._partial, lines, b"\n")))
            self._partial.clear()
        self._partial += rest
        self._in_line = bool(self._partial)

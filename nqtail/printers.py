"""Printing one log as it grows."""

import os

from common.cli import exits
from common.jobs.joblog import Log
from common.streams import output


class Printer:
    """Prints the log under a heading."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._offset = 0
        self._in_line = False
        self._begin()

    def _begin(self) -> None:
        output.write(1, exits.printable(f"==> {self._log.name}").encode() + b"\n")

    def _write(self, data: bytes) -> None:
        output.write(1, data)

    def catch_up(self) -> None:
        size = os.fstat(self._log.descriptor).st_size
        if size < self._offset:
            exits.log(f"truncated: {self._log.name}")
            self._offset = 0
        while self._offset < size:
            if not (data := os.pread(self._log.descriptor, output.BLOCK, self._offset)):
                break
            self._write(data)
            self._offset += len(data)
            self._in_line = not data.endswith(b"\n")

    def finish(self) -> None:
        self.catch_up()
        if self._in_line:
            self._write(b"\n")
        self._log.close()


class QuietPrinter(Printer):
    """Prints only a heading, with the job's command."""

    def _begin(self) -> None:
        heading = f"==> {self._log.name} {self._log.exec_line()}"
        output.write(1, exits.printable(heading).encode() + b"\n")

    def catch_up(self) -> None:
        return


class LabelPrinter(Printer):
    """Prints whole lines, each behind the job's id and a tab."""

    def _begin(self) -> None:
        self._label = exits.printable(self._log.name).encode() + b"\t"
        self._partial = bytearray()

    def _write(self, data: bytes) -> None:
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            lines = whole.replace(b"\n", b"\n" + self._label)
            output.write(1, b"".join((self._label, self._partial, lines, b"\n")))
            self._partial.clear()
        self._partial += rest

"""Recording a piped stdin, to give it to the next attempt too."""

import os
import select

from common.cli import exits
from common.process import loop
from common.streams import output
from common.streams.spool import Spool
from retry.replay import Stdin


class Recorded(Stdin):
    """A pipe or socket, read only as fast as the attempt takes it."""

    def __init__(self) -> None:
        self._record = Spool()
        self._exhausted = False
        self._unrecorded: exits.Failure | None = None
        self._feeder: loop.Task | None = None

    def open(self) -> int:
        if self._unrecorded:
            raise self._unrecorded
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._stop, self._stop_writer = os.pipe()
        return self._reader

    def feed(self, last: bool) -> None:
        self._feeder = loop.Task(self._feed, last)

    def close(self) -> None:
        os.close(self._stop_writer)
        feeder, self._feeder = self._feeder, None
        if feeder is None:
            os.close(self._reader)
            os.close(self._writer)
        # The feeder is stuck only if another reader took the bytes that it was about to read.
        elif not loop.deliver(feeder, loop.PARTING_GRACE):
            self._unrecorded = exits.Failure("cannot replay stdin: something else is reading it")
            return
        os.close(self._stop)

    def _feed(self, last: bool) -> None:
        os.close(self._reader)
        try:
            offset = 0
            while data := self._record.read(offset) or self._read_more(last):
                offset = min(offset + len(data), self._record.size)
                view = memoryview(data)
                while view:
                    self._wait_for(self._writer, select.POLLOUT)
                    view = view[os.write(self._writer, view) :]
        finally:
            os.close(self._writer)

    def _read_more(self, last: bool) -> bytes:
        if self._exhausted:
            return b""
        self._wait_for(0, select.POLLIN)
        data = os.read(0, output.BLOCK)
        self._exhausted = not data
        if not last and not self._unrecorded:
            try:
                self._record.write(data)
            except exits.Failure as failure:
                self._unrecorded = failure  # This attempt is unharmed, but there can be no other.
        return data

    def _wait_for(self, descriptor: int, event: int) -> None:
        poller = select.poll()
        poller.register(self._stop, select.POLLIN)
        poller.register(self._writer, 0)
        poller.register(descriptor, event)
        if any(ready != descriptor for ready, _ in poller.poll()):
            raise BrokenPipeError

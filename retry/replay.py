"""Replaying a pipe or socket, so that every attempt gets the same input.

Each attempt reads a pipe of ours. A thread feeds it what earlier attempts took, and then goes on
with the source. What a command does not read must stay in the source, as in
`... | while read x; do retry CMD; done`. So we give the command a copy of what waits there, and
take only as much as it has read.

Where the system cannot copy without taking, we read ahead. `lost` then counts what we took and no
attempt read, which retry reports.
"""

import os
import select

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.streams.spool import Spool
from runutils.common.system import pipes, reading

_SHARED = "cannot replay the input: something else is reading it"


class Replay:
    """Feeds each attempt what earlier ones took from a pipe or socket, and then the rest."""

    def __init__(self, source: int) -> None:
        self.source = source
        self.failure: exits.Failure | None = None
        self._record = Spool()
        self._exhausted = self._reads_ahead = False
        self._feeder: loop.Task | None = None
        # In bytes: all that we took from the source, the most that an attempt has read, and what
        # we have written to this attempt's pipe.
        self._taken = self._most_read = self._fed = 0

    @property
    def lost(self) -> int:
        """How many bytes we have taken from the source that no attempt has read."""
        return max(self._taken - self._most_read, 0) if self._reads_ahead else 0

    def open(self) -> None:
        """Make the next attempt's pipe. We keep its reading end too, to see what is left in it."""
        self.reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._stop, self._stop_writer = os.pipe()
        self._fed = 0

    def feed(self, last: bool) -> None:
        """The attempt is about to start."""
        self._last = last
        self._feeder = loop.Task(self._feed)

    def close(self) -> None:
        """The attempt is over."""
        os.close(self._stop_writer)
        feeder, self._feeder = self._feeder, None
        if feeder is None:
            os.close(self._writer)
        # The feeder is stuck only if another reader took the bytes that it was about to read.
        elif not loop.deliver(feeder, loop.PARTING_GRACE):
            self.failure = exits.Failure(_SHARED)
            return
        if self._fed:
            self._most_read = max(self._most_read, self._fed - pipes.bytes_waiting(self.reader))
        os.close(self.reader)
        os.close(self._stop)

    def _feed(self) -> None:
        """On the feeder's thread: write the record, and then the source until that ends."""
        try:
            while data := self._record.read(self._fed):
                self._write(data)
            alarm = reading.ReadAlarm(self._writer, self._stop)
            while not self._exhausted:
                self._wait_for(self._writer, select.POLLOUT)
                has_data = self._wait_for(self.source, select.POLLIN) & select.POLLIN
                try:
                    count = self._pass_on(alarm) if has_data else 0
                except BlockingIOError:
                    continue  # Another reader was quicker.
                self._exhausted = not count
                has_become_bulk = self._fed - count < pipes.BULK <= self._fed
                if has_become_bulk:
                    pipes.widen(self.source)
                    pipes.widen(self._writer)
        finally:
            os.close(self._writer)

    def _pass_on(self, alarm: reading.ReadAlarm) -> int:
        """Give the command what waits in the source, and return how much that was."""
        count = reading.copy_waiting(self.source, self._writer)
        if count is None:
            return self._read_ahead()
        self._fed += count
        alarm.wait_until(lambda: not pipes.bytes_waiting(self.reader) or self._is_over())
        consumed = count - pipes.bytes_waiting(self.reader)
        while consumed > 0 and pipes.bytes_waiting(self.source):
            consumed -= len(self._take(min(consumed, pipes.BLOCK)))
        if consumed > 0:
            self.failure = exits.Failure(_SHARED)
        return count

    def _read_ahead(self) -> int:
        self._reads_ahead = True
        data = self._take(pipes.BLOCK)
        self._write(data)
        return len(data)

    def _take(self, count: int) -> bytes:
        """Remove bytes from the source, and record them for the attempts that may follow."""
        data = os.read(self.source, count)
        self._taken += len(data)
        if not self._last and not self.failure:
            try:
                self._record.write(data)
            except exits.Failure as failure:
                self.failure = failure  # This attempt is unharmed, but there can be no other.
        return data

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._wait_for(self._writer, select.POLLOUT)
            count = os.write(self._writer, rest)
            self._fed += count
            rest = rest[count:]

    def _is_over(self) -> bool:
        return bool(pipes.poll(self._stop, select.POLLIN))

    def _wait_for(self, descriptor: int, event: int) -> int:
        """Raises BrokenPipeError once the attempt is over."""
        ready = pipes.Poller({self._stop: select.POLLIN, descriptor: event}).wait()
        if self._stop in ready:
            raise BrokenPipeError
        return ready[descriptor]

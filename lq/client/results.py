"""A worker's stdout, where that is a result: the output of each line, as one block.

A command's stdout is held until the command has ended. One thread then writes the block, and only
after that is the line settled. So a worker that is KILLed has written the output of each line that
it reported as done. The price is that a line whose block was written, and which was not yet
settled, runs again.

An attempt whose line will run again is no part of the result, so its block goes to stderr.
"""

import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.streams import notices, output
from runutils.common.streams.spool import NOTICE_AFTER, Spool
from runutils.common.streams.status import Status

# How often the writer looks whether a block has been held for long, or is not taken by the worker.
_LOOK_INTERVAL = 1.0


class Block(Spool):
    """What one run has written. If that cannot be held, the run fails, and nothing is passed on."""

    holds = True

    def __init__(self, kind: int) -> None:
        super().__init__(destination=1)
        self.kind = kind
        self.held_since: float | None = None
        self.is_binary = False
        # Why it could not be written, if so.
        self.error: BrokenPipeError | exits.Failure | None = None

    def write(self, data: bytes) -> None:
        self.held_since = self.held_since or time.monotonic()
        self.is_binary = self.is_binary or b"\0" in data
        super().write(data)


class Writer:
    """Writes blocks in the order in which they are given, without holding up the worker."""

    def __init__(self, status: Status) -> None:
        # The blocks that we are done with, for the worker to take.
        self.written: deque[Block] = deque()
        self._status = status
        self._filling: set[Block] = set()
        self._waiting: SimpleQueue[tuple[Block, Callable[[], None]]] = SimpleQueue()
        self._lock = output.Lock(1)  # Several workers may share one file.
        self._needs_notice = True
        self.task = loop.Task(self._write_for_ever)

    def watch(self, block: Block) -> None:
        """Its command has started."""
        self._filling.add(block)

    def send(self, block: Block, is_final: bool, settle: Callable[[], None]) -> bool:
        """Its command has ended. If it has output, return True, and `settle` once that is out."""
        self._filling.discard(block)
        block.destination = 1 if is_final else 2
        if has_output := bool(block.size):
            self._waiting.put((block, settle))
        return has_output

    def _write_for_ever(self) -> None:
        while True:
            timeout = _LOOK_INTERVAL if self._needs_notice or self.written else None
            try:
                block, settle = self._waiting.get(timeout=timeout)
            except Empty:
                if self.written:
                    loop.wake()
            else:
                self._write(block)
                self.written.append(block)
                if block.error:
                    loop.wake()
                else:
                    settle()  # The server's reply wakes the worker.
            if self._needs_notice:
                self._tell_of_holding()

    def _write(self, block: Block) -> None:
        try:
            if block.destination == 1:
                with self._lock:
                    block.send(1)
            else:
                self._set_aside(block)
        except (BrokenPipeError, exits.Failure) as error:
            block.error = error

    def _set_aside(self, block: Block) -> None:
        if block.is_binary:
            self._status.say(f"dropped an attempt's binary stdout ({block.size} bytes)")
        elif self._status.is_live:
            for offset in range(0, block.size, output.BLOCK):
                self._status.write(block.read(offset))
        else:
            block.send(2)
        block.clear()

    def _tell_of_holding(self) -> None:
        long_ago = time.monotonic() - NOTICE_AFTER
        if any(each.held_since and each.held_since < long_ago for each in self._filling.copy()):
            self._needs_notice = False
            if notices.may_tell_of_holding():
                cure = "--stream passes it on as it comes"
                self._status.say(f"holding stdout until a line's command ends; {cure}")

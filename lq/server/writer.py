"""Writes replies to clients, at the pace at which each reads."""

import asyncio
from collections.abc import Callable
from time import monotonic

from lq.server import sockets
from lq.server.replies import LongBody, Spare

# A listing holds a reference to each line until it is sent. This bounds them all to about 64 MB.
MOST_LINES_IN_FLIGHT = 8_000_000


class Outbox:
    """The writers that have something to send in the event loop's next turn.

    Writing a turn's replies together, and not each between two reads, serves a fifth more requests.
    """

    def __init__(self, spare: Spare) -> None:
        self.spare = spare
        self.lines_in_flight = 0
        self._due: list[Writer] = []

    def has_room_for(self, lines: int) -> bool:
        """Whether a listing of this many lines may start. It always may if it is the only one."""
        return not self.lines_in_flight or self.lines_in_flight + lines <= MOST_LINES_IN_FLIGHT

    def add(self, writer: "Writer") -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._write_all)
        self._due.append(writer)

    def _write_all(self) -> None:
        writers, self._due = self._due, []
        for writer in writers:
            writer.write_next()


class Writer:
    """Sends one client's replies, a block in each turn, so that other clients are served too."""

    def __init__(
        self, transport: asyncio.Transport, outbox: Outbox, on_sent: Callable[[], None]
    ) -> None:
        """`on_sent` is called when a reply is out, and the client has room for another."""
        self.is_busy = False
        self.progress_at = 0.0
        self._transport = transport
        self._outbox = outbox
        self._on_sent = on_sent
        self._start = b""
        self._rest: LongBody | None = None
        self._is_congested = False
        self._last_unsent = 0

    def send(self, start: bytes, rest: LongBody | None = None) -> None:
        self.is_busy, self._start = True, start
        try:
            if rest:
                self._outbox.lines_in_flight += len(rest.lines)
                self._rest = rest
            self._outbox.add(self)
        except MemoryError:
            self._transport.abort()

    def write_next(self) -> None:
        if not self._can_write():
            return
        try:
            block, self._start = self._start or self._next_of_rest(), b""
            self._transport.write(block)
            # If the write failed, pipelined requests must not take lines and lose them.
            if not self._can_write():
                return
            if self._rest:
                self._outbox.add(self)
            else:
                self.is_busy = False
                self._on_sent()
        except Exception:
            self._transport.abort()  # The only way left to show that a reply is incomplete.

    def flush(self) -> None:
        """Write what the client has room for now."""
        while self._can_write():
            self.write_next()

    def _can_write(self) -> bool:
        return self.is_busy and not self._is_congested and not self._transport.is_closing()

    def _next_of_rest(self) -> bytes:
        self.progress_at = monotonic()
        block = self._outbox.spare.retrying(self._rest.next_block) if self._rest else b""
        if not block:
            self.drop_rest()
        return block

    def drop_rest(self) -> None:
        if self._rest:
            self._outbox.lines_in_flight -= len(self._rest.lines)
        self._rest = None

    def pause(self) -> None:
        self._is_congested = True

    def resume(self) -> None:
        self._is_congested = False
        if self.is_busy:
            self._outbox.add(self)

    def awaits_reader(self) -> bool:
        """Whether the client has yet to read a reply. If it has read some, that is progress."""
        if not (self.is_busy or self._transport.get_write_buffer_size()):
            return False
        if (unsent := sockets.unsent_bytes(self._transport)) != self._last_unsent:
            self._last_unsent, self.progress_at = unsent, monotonic()
        return True

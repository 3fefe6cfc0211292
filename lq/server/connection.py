"""One client's connection. Its requests are answered in order, one at a time."""

import asyncio
import os
from asyncio import Future
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import cast

from common.cli import exits
from lq.server import routes, sockets
from lq.server.body import Body
from lq.server.http import Head, HttpError, Reader, reply_head
from lq.server.service import READ_SIZE, Service
from lq.stores.base import Lines, Result, Unavailable, Wait

# Longer than a load balancer's usual minute, so that it closes an idle connection before we do.
IDLE_TIMEOUT = 75.0
# Closing while a client is still sending would reset the connection and discard our reply.
LINGER = 2.0
_WRITE_SIZE = 256 * 1024
_CUT_OFF = HttpError(400, "the request was cut off")
_STOPPING = HttpError(503, "the server is stopping")


class Connection(asyncio.BufferedProtocol):
    def __init__(self, service: Service, connections: set["Connection"]) -> None:
        """The connection keeps itself in `connections` for as long as it is open."""
        self._service = service
        self._connections = connections
        self._reader = Reader()
        # The current request's headers, and its route and body while the body is arriving.
        self._head: Head | None = None
        self._upload: tuple[routes.Route, Body] | None = None
        # What is holding up the next request: the store, a long reply, or a slow reader.
        self._awaits_store = False
        self._long_reply: Iterator[bytes] | None = None
        self._lines_in_flight = 0
        self._is_congested = False
        self._wait: Wait | None = None
        # The token of the lease that the current request asks for, if it asks for one.
        self._holder = b""
        self._is_closing = False
        self._accepts_requests = True
        self._if_unfinished = _CUT_OFF
        self._has_served = False
        self._progress_at = monotonic()
        self._last_unsent = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(self._service.timeout, self._check_for_stall)
        self._connections.add(self)
        if len(self._connections) > self._service.most_connections:
            self._refuse(HttpError(503, "too many clients for the limit on open files (ulimit -n)"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closing = True
        self._timer.cancel()
        self._end_wait()
        self._drop_long_reply()
        self._connections.discard(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._service.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_closing:
            return
        data = self._service.buffer[:nbytes].tobytes()
        # The headers must all arrive within the timeout; a body only has to keep arriving.
        if self._upload or not (self._reader.unread or data.isspace()):
            self._progress_at = monotonic()
        self._reader.feed(data)
        self._advance()

    def eof_received(self) -> bool:
        if self._is_closing:
            return False
        self.finish(_CUT_OFF)
        # Plain TCP can still carry the reply to a client that has only stopped sending.
        return self._transport.can_write_eof()

    def finish(self, if_unfinished: HttpError = _STOPPING) -> None:
        """Answer the requests that have fully arrived, reject a partial one, and then close."""
        self._accepts_requests, self._if_unfinished = False, if_unfinished
        self._end_wait()
        self._advance()

    def abort(self) -> None:
        self._transport.abort()

    def pause_writing(self) -> None:
        self._is_congested = True

    def resume_writing(self) -> None:
        self._is_congested = False
        self._progress_at = monotonic()
        self._loop.call_soon(self._send_long_reply)

    def _advance(self) -> None:
        """Serve buffered requests until one has to wait for input, the store or the client."""
        reader = self._reader
        while not self._is_closing:
            if self._awaits_store or self._long_reply or self._is_congested:
                # Keep reading up to a limit, as that is how we notice a waiting client leave.
                if len(reader.unread) > READ_SIZE:
                    self._transport.pause_reading()
                return
            try:
                if reader.unread and self._serve_one():
                    continue
            except HttpError as error:
                self._refuse(error)
                continue
            if self._accepts_requests:
                self._transport.resume_reading()
            elif self._upload or reader.unread:
                self._refuse_unfinished(self._if_unfinished)
            else:
                self._close()
            return

    def _serve_one(self) -> bool:
        """Parse the next request and start it. Return False if it has not fully arrived."""
        if self._upload is None:
            self._head = None
            self._head = head = self._reader.head()
            if head is None:
                return False
            self._progress_at = monotonic()
            route = self._service.admit(head)
            if not self._reader.in_body:
                self._perform(route, None)
                return True
            self._upload = route, Body(self._service.limits)
            if head.expects_continue:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        route, body = self._upload
        body.feed(self._reader.body())
        if self._reader.in_body:
            return False
        self._upload = None
        self._perform(route, body.finish())
        return True

    def _perform(self, route: routes.Route, lines: Lines | None) -> None:
        self._has_served = True
        wait = None
        if route.wait and self._accepts_requests:
            wait = Wait(Future(), partial(sockets.is_open, self._transport))
        self._holder = routes.new_holder() if route.grants_lease else b""
        outcome = route.action(lines, wait, self._holder)
        if not isinstance(outcome, Future):
            self._reply(outcome)
            return
        self._awaits_store, self._wait = True, wait
        outcome.add_done_callback(self._on_outcome)
        if wait:
            timer = self._loop.call_later(route.wait, self._end_wait)
            wait.over.add_done_callback(lambda _over: timer.cancel())

    def _end_wait(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            wait.over.set_result(None)

    def _on_outcome(self, outcome: Future[Result]) -> None:
        self._awaits_store = False
        self._progress_at = monotonic()
        self._end_wait()
        error = outcome.exception()
        if self._transport.is_closing():
            return
        if error is None:
            self._reply(outcome.result())
        elif isinstance(error, Unavailable):
            self._refuse(HttpError(503, str(error)))
        else:
            self._refuse(HttpError(500, exits.explain(error)))
        self._advance()

    def _reply(self, result: Result) -> None:
        if exits.is_verbose():
            self._log(result)
        if not result:
            self._holder = b""
        if isinstance(result, int):
            self._send(200, b"%d\n" % result)
        elif len(result) == 1:
            self._send(200, result[0] + b"\n")
        elif (size := sum(map(len, result)) + len(result)) <= _WRITE_SIZE:
            self._send(200, b"\n".join([*result, b""]))
        else:
            self._begin_long_reply(result, size)

    def _log(self, result: Result) -> None:
        head = self._head
        if head and head.method not in (b"GET", b"HEAD") and (result or head.method == b"PUT"):
            count = result if isinstance(result, int) else len(result)
            exits.log(f"{os.fsdecode(head.method)} {os.fsdecode(head.target)}: {count}")

    def _refuse(self, error: HttpError) -> None:
        text = f"{exits.printable(str(error))}\n" if str(error) else ""
        self._upload, self._holder = None, b""
        self._send(error.status, text.encode())

    def _refuse_unfinished(self, error: HttpError) -> None:
        self._head = None
        self._refuse(error)

    def _keeps_alive(self) -> bool:
        # After an error within a request, there is no telling where the next one starts.
        return self._head is not None and self._head.keep_alive and not self._reader.in_body

    def _send(self, status: int, body: bytes, size: int | None = None) -> None:
        """Write a reply. If `size` is given, write only the headers, for a body of that size."""
        head, keeps_alive = self._head, self._keeps_alive()
        start = reply_head(status, keeps_alive, head is not None and head.is_http_1_0)
        start %= len(body) if size is None else size
        if self._holder:
            start = b"%sLQ-Holder: %s\r\n\r\n" % (start[:-2], self._holder)
        self._transport.write(start if head and head.method == b"HEAD" else start + body)
        if size is None and not keeps_alive:
            self._close_gently()
        elif self._transport.is_closing():
            # The write failed. Stop here, or pipelined requests would take lines and lose them.
            self._is_closing = True

    def _begin_long_reply(self, lines: Lines, size: int) -> None:
        service, method = self._service, self._head and self._head.method
        if method == b"GET" and not service.has_room_for(len(lines)):
            self._refuse(HttpError(503, "too many long listings are being read; try again"))
            return
        self._send(200, b"", size)
        self._long_reply = _blocks([] if method == b"HEAD" else lines)
        self._lines_in_flight = len(lines)
        service.lines_in_flight += len(lines)
        self._loop.call_soon(self._send_long_reply)

    def _send_long_reply(self) -> None:
        """Write the next block of a long reply, unless the client is not keeping up.

        Only one block is written in each turn of the event loop, so other clients are served too.
        """
        if self._transport.is_closing() or self._is_congested:
            return
        if self._long_reply:
            self._progress_at = monotonic()
            if block := next(self._long_reply, None):
                self._transport.write(block)
                self._loop.call_soon(self._send_long_reply)
                return
            self._drop_long_reply()
            if not self._keeps_alive():
                self._close_gently()
        self._advance()

    def _drop_long_reply(self) -> None:
        self._service.lines_in_flight -= self._lines_in_flight
        self._long_reply, self._lines_in_flight = None, 0

    def _close_gently(self) -> None:
        """Close the connection, after up to LINGER seconds if the client may still be sending."""
        self._is_closing = True
        self._progress_at = monotonic()
        still_sending = self._head is None or self._reader.in_body or self._reader.unread
        if not (still_sending and self._accepts_requests):
            self._close()
            return
        self._transport.resume_reading()
        self._loop.call_later(LINGER, self._close)
        if self._transport.can_write_eof():
            with suppress(OSError):
                self._transport.write_eof()

    def _close(self) -> None:
        self._is_closing = True
        # A TLS transport that is closed twice can no longer be aborted.
        if not self._transport.is_closing():
            self._transport.close()

    def _check_for_stall(self) -> None:
        """Drop the client if it has made no progress for too long, or else check again later."""
        timeout = self._service.timeout
        is_sending = self._upload or self._reader.unread or not self._has_served
        is_reading = self._long_reply or self._transport.get_write_buffer_size()
        if is_reading and (unsent := sockets.unsent_bytes(self._transport)) != self._last_unsent:
            self._last_unsent, self._progress_at = unsent, monotonic()
        allowed = timeout if is_sending or is_reading else max(timeout, IDLE_TIMEOUT)
        left = timeout if self._awaits_store else self._progress_at + allowed - monotonic()
        if left > 0:
            self._timer = self._loop.call_later(min(left, timeout), self._check_for_stall)
        elif is_reading or self._is_closing:
            self._transport.abort()
        elif self._upload or self._reader.unread:
            self._refuse_unfinished(HttpError(408, "the request stalled (--client-timeout)"))
        else:
            self._close()


def _blocks(lines: Lines) -> Iterator[bytes]:
    """Join lines into blocks of about _WRITE_SIZE bytes at most."""
    start = 0
    while start < len(lines):
        count = 4096
        while count > 1 and sum(map(len, lines[start : start + count])) > _WRITE_SIZE:
            count //= 4
        yield b"\n".join([*lines[start : start + count], b""])
        start += count

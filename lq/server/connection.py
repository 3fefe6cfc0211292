"""One client's connection. Its requests are answered in order, one at a time.

A request goes through four steps, and every event ends in `_advance`, which takes the next:

1. `_serve_one` reads its head, has it admitted, and gathers its body.
2. `_perform` calls its route. The store answers at once, or later through `_on_answer`.
3. `_reply`, or `_refuse` after an error in any step, makes the reply.
4. `_write` sends a short reply at the end of the loop's turn, and `_write_parts` a long one.

The store sees a request only once all of it has arrived, so one that is cut off changes nothing.
The next request does not start until this one's reply is written, so a client that has gone takes
no further lines. These are callbacks, as a task for each request would cost turns of the loop.
"""

import asyncio
import os
from asyncio import Future
from contextlib import suppress
from functools import partial
from time import monotonic, time
from types import CoroutineType
from typing import Any, cast

from runutils.common.cli import messages
from runutils.lq.server import replies, routes, sockets
from runutils.lq.server.body import Body
from runutils.lq.server.budget import Claim
from runutils.lq.server.http import Head, HttpError, Reader
from runutils.lq.server.replies import PLAIN_TEXT, Reply
from runutils.lq.server.service import Service
from runutils.lq.stores.base import PART_SIZE, Lines, Parts, Result, Wait, in_parts, memory_for

# Longer than a load balancer's usual minute, so that it closes an idle connection before we do.
IDLE_TIMEOUT = 75.0
# Closing while a client is still sending would reset the connection and discard our reply.
LINGER = 2.0
# Receiving into one buffer spares an allocation of 256 KiB for each request.
_BUFFER = memoryview(bytearray(64 * 1024))


def _log_change(head: Head, result: Result) -> None:
    """Log a request that changed a queue, with its count of lines."""
    if not head.is_safe and (result or head.method == b"PUT"):
        count = result if isinstance(result, int) else len(result)
        messages.log(f"{os.fsdecode(head.method)} {os.fsdecode(head.target)}: {count}")


class Connection(asyncio.BufferedProtocol):
    def __init__(self, service: Service, connections: set["Connection"]) -> None:
        """The connection keeps itself in `connections` for as long as it is open."""
        self._service = service
        self._timeout = service.settings.client_timeout
        self._connections = connections
        self._reader = Reader()
        # The current request's headers, its body while that arrives, and the body's memory.
        self._head: Head | None = None
        self._body: Body | None = None
        self._claim: Claim | None = None
        # How much more of a refused body we will read and discard, until the client stalls.
        self._to_discard = 0
        # The store's answer while it is pending, and the request's wait for a line.
        self._answer: Future[Any] | None = None
        self._wait: Wait | None = None
        # The current reply: a short one until it is written, or the task that writes a long one.
        self._unsent = b""
        self._sender: asyncio.Task[None] | None = None
        # Set while the client has yet to read enough of what was written.
        self._congestion: Future[None] | None = None
        # How many bytes the client had yet to read, at the last check for a stall.
        self._last_backlog = 0
        # Whether the connection stays open after the current reply.
        self._keeps_alive = True
        self._is_closing = False
        # Set once no more requests are accepted. It is the reply to one that is unfinished.
        self._ending: HttpError | None = None
        self._has_served = False
        # When the client last sent or read something. The timeouts count from then.
        self._progress_at = monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        is_private = self._service.settings.is_private
        self._is_other_user = is_private and not sockets.is_own_user_or_root(self.transport)
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(self._timeout, self._check_for_stall)
        self._connections.add(self)
        if len(self._connections) > self._service.most_connections:
            self._refuse(HttpError(503, "too many clients for the limit on open files (ulimit -n)"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closing = True
        self._timer.cancel()
        self._end_wait()
        if self._sender:
            self._sender.cancel()
        if self._body:
            self._drop_body()
        self._connections.discard(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_closing:
            if self._to_discard > 0:
                self._to_discard -= nbytes
                self._progress_at = monotonic()
            return
        data = _BUFFER[:nbytes].tobytes()
        # The headers must all arrive within the timeout; a body only has to keep arriving.
        if self._body or not (self._reader.unread or data.isspace()):
            self._progress_at = monotonic()
        self._reader.feed(data)
        self._advance()

    def eof_received(self) -> bool:
        if self._is_closing:
            return False
        self.finish(HttpError(400, "the request was cut off"))
        # Plain TCP can still carry the reply to a client that has only stopped sending. TLS closes
        # when we return.
        stays_open = self.transport.can_write_eof()
        while self._unsent and not stays_open:
            self._write()
        return stays_open

    def finish(self, if_unfinished: HttpError) -> None:
        """Answer the requests that have fully arrived, reject a partial one, and then close."""
        self._ending = if_unfinished
        self._end_wait()
        if self._to_discard:
            self._loop.call_later(LINGER, self._close)
        self._advance()

    def pause_writing(self) -> None:
        self._congestion = Future()

    def resume_writing(self) -> None:
        self._progress_at = monotonic()
        congestion, self._congestion = self._congestion, None
        if congestion and not congestion.cancelled():
            congestion.set_result(None)
        self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        """Serve buffered requests until one has to wait for input, the store or the client."""
        reader = self._reader
        # After a failed write, pipelined requests must not take lines and lose them.
        while not (self._is_closing or self.transport.is_closing()):
            if self._unsent or self._answer or self._sender or self._congestion:
                # Keep reading up to a limit, as that is how we notice a waiting client leave.
                if len(reader.unread) > len(_BUFFER):
                    self.transport.pause_reading()
                return
            if not self._keeps_alive:
                self._close_gently()
                return
            try:
                if reader.unread and self._serve_one():
                    continue
            except Exception as error:
                self._refuse(error)
                continue
            if not self._ending:
                self.transport.resume_reading()
            elif self._body or reader.unread:
                self._refuse(self._ending)
            else:
                self._close()
            return

    def _serve_one(self) -> bool:
        """Parse the next request and start it. Return False if it has not fully arrived."""
        reader, budget = self._reader, self._service.budget
        if self._body is None:
            self._head = None  # So that a malformed head is not answered as the last one would be.
            self._head = head = reader.head()
            if head is None:
                return False
            self._progress_at = monotonic()
            self._request = routes.admit(self._service, head, self._is_other_user)
            if not reader.in_body:
                self._perform(None)
                return True
            self._claim = budget.open(self._request.route.adds, head.length or 0, self._refuse)
            self._body = Body(self._service.settings.limits)
            if head.expects_continue:
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, claim = self._body, self._claim
        assert claim
        if data := reader.body():
            body.feed(data)
            budget.grow(claim, body.count, body.size)
        if reader.in_body:
            return False
        self._body = None
        budget.pin(claim)
        self._perform(body.finish())
        return True

    def _perform(self, lines: Lines | None) -> None:
        """Pass the request to its route with the body's lines, and reply now or once it is done."""
        self._has_served = True
        request, wait = self._request, None
        if (seconds := request.query.get("wait", 0)) and not self._ending:
            wait = Wait(Future(), partial(sockets.is_open, self.transport))
        answer: Any = request.route.handler(request, lines, wait)
        if not isinstance(answer, (Future, CoroutineType)):
            self._reply(answer)
            return
        self._answer, self._wait = asyncio.ensure_future(answer), wait
        self._answer.add_done_callback(self._on_answer)
        if wait:
            timer = self._loop.call_later(seconds, self._end_wait)
            wait.over.add_done_callback(lambda _over: timer.cancel())

    def _end_wait(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            wait.over.set_result(None)

    def _on_answer(self, answer: Future[Any]) -> None:
        self._answer = None
        self._progress_at = monotonic()
        self._end_wait()
        try:
            self._reply(answer.result())
        except Exception as error:
            self._refuse(error)
        self._advance()

    def _reply(self, answer: Result | Reply) -> None:
        self._drop_body()
        head = self._head
        if not head or self.transport.is_closing():
            return
        if isinstance(answer, Reply):
            body, headers, content_type = answer
        else:
            body, headers, content_type = answer, b"", PLAIN_TEXT
        if messages.is_verbose():
            _log_change(head, body)
        if isinstance(body, int):
            body = [b"%d" % body]
        elif isinstance(body, list) and (size := sum(map(len, body)) + len(body)) > PART_SIZE:
            body = Parts(in_parts(body), memory_for(len(body), size), length=size)
        self._keeps_alive = head.keep_alive
        if isinstance(body, list):
            self._send(self._start(200, content_type) + headers, b"\n".join([*body, b""]))
        else:
            self._send_long(head, body, headers, content_type)

    def _refuse(self, error: BaseException) -> None:
        """Reply to a request that failed, and so changed nothing."""
        status, cause = replies.refusal(error)
        if self._reader.in_body and status in (500, 503):
            # Many clients read no reply until they have sent all of their body.
            self._to_discard = self._service.settings.limits.body
        self._drop_body()
        # After an error within a request, there is no telling where the next one starts.
        head = self._head
        self._keeps_alive = head is not None and head.keep_alive and not self._reader.in_body
        self._send(self._start(status), f"{messages.printable(cause)}\n".encode() if cause else b"")

    def _drop_body(self) -> None:
        if self._claim:
            self._service.budget.release(self._claim)
        self._body = self._claim = None

    def _start(self, status: int, content_type: str = PLAIN_TEXT) -> bytes:
        """Count a reply, and return its status line and first headers."""
        self._service.replies[status] += 1
        store = self._service.store
        is_http_1_0 = self._head is not None and self._head.is_http_1_0
        start = replies.start(
            status, content_type, store.identity, self._keeps_alive, is_http_1_0, int(time())
        )
        if store.timeline.revision and status == 200:
            return b"%sLQ-Revision: %s\r\n" % (start, store.timeline.revision.encode())
        return start

    def _send(self, start: bytes, body: bytes) -> None:
        shown = b"" if self._head and self._head.method == b"HEAD" else body
        self._unsent = b"%sContent-Length: %d\r\n\r\n%s" % (start, len(body), shown)
        self._service.write_soon(self._write)

    def _write(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and not self.transport.is_closing():
            self.transport.write(data)
            self._advance()

    def _send_long(self, head: Head, body: Parts, headers: bytes, content_type: str) -> None:
        """Start a task that sends the parts. Without a length, it chunks them or closes after."""
        # The reply to a change cannot be refused, as the change has been made.
        reserve = self._service.budget.reserve
        reservation = reserve(body.memory + PART_SIZE, body.shared, force=not head.is_safe)
        if body.length is not None:
            headers += b"Content-Length: %d\r\n" % body.length
        elif head.is_http_1_0:
            self._keeps_alive = False
        else:
            headers += b"Transfer-Encoding: chunked\r\n"
        start = self._start(200, content_type) + headers + b"\r\n"
        self._sender = self._loop.create_task(self._write_parts(head, start, body))
        self._sender.add_done_callback(lambda _sender: reservation.close())
        self._sender.add_done_callback(self._on_parts_written)

    async def _write_parts(self, head: Head, start: bytes, body: Parts) -> None:
        """Write a part in each turn, so that other clients are served too."""
        await self._write_block(start)
        if head.method == b"HEAD":
            return
        is_chunked = body.length is None and not head.is_http_1_0
        async for lines in body.parts:
            if block := b"\n".join([*lines, b""]):
                block = b"%x\r\n%s\r\n" % (len(block), block) if is_chunked else block
                await self._write_block(block)
        if is_chunked:
            await self._write_block(b"0\r\n\r\n")

    async def _write_block(self, block: bytes) -> None:
        if self.transport.is_closing():
            raise asyncio.CancelledError
        self.transport.write(block)
        self._progress_at = monotonic()
        with self._service.budget.reserve(2 * len(block), force=True):
            await (self._congestion or asyncio.sleep(0))

    def _on_parts_written(self, sender: asyncio.Task[None]) -> None:
        self._sender = None
        if not sender.cancelled() and (error := sender.exception()):
            messages.log(f"a reply was cut off: {replies.refusal(error)[1]}")
            self.transport.abort()  # The only way left to show that the reply is incomplete.
        self._advance()

    def _close_gently(self) -> None:
        """Close the connection, but not at once if the client may still be sending."""
        self._is_closing = True
        self._progress_at = monotonic()
        still_sending = self._head is None or self._reader.in_body or self._reader.unread
        if self._ending or not still_sending:
            self._close()
            return
        self.transport.resume_reading()
        if not self._to_discard:
            self._loop.call_later(LINGER, self._close)
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()

    def _close(self) -> None:
        self._is_closing = True
        # A TLS transport that is closed twice can no longer be aborted.
        if not self.transport.is_closing():
            self.transport.close()

    def _check_for_stall(self) -> None:
        """Drop the client if it has made no progress for too long, or else check again later.

        - While the store has yet to answer, the client is not at fault.
        - One that does not read its reply is cut off.
        - One that stops in the middle of a request gets 408.
        - One that is idle between requests is closed, after a longer time.
        """
        timeout = self._timeout
        is_sending = self._body or self._reader.unread or self._to_discard or not self._has_served
        is_reading = self._unsent or self._sender or self.transport.get_write_buffer_size()
        if is_reading and (backlog := sockets.unsent_bytes(self.transport)) != self._last_backlog:
            self._last_backlog, self._progress_at = backlog, monotonic()
        allowed = timeout if is_sending or is_reading else max(timeout, IDLE_TIMEOUT)
        left = timeout if self._answer else self._progress_at + allowed - monotonic()
        if left > 0:
            self._timer = self._loop.call_later(min(left, timeout), self._check_for_stall)
        elif is_reading or self._is_closing:
            self.transport.abort()
        elif self._body or self._reader.unread:
            self._refuse(HttpError(408, "the request stalled (--client-timeout)"))
        else:
            self._close()

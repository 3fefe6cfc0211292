"""Builds the bytes of replies, and turns any failure into one."""

from collections.abc import Callable
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import time
from typing import TypeVar

from common.cli import exits
from common.cli.sizes import KIB, MIB
from lq.server.http import Head, HttpError
from lq.stores.base import Lines, Result, Unavailable

Value = TypeVar("Value")

PLAIN_TEXT = b"text/plain; charset=utf-8"
WRITE_SIZE = 256 * KIB
_OUT_OF_MEMORY = HttpError(503, "lq is out of memory; lower --max-memory")


@lru_cache(maxsize=64)
def reply_head(status: int, keep_alive: bool, is_http_1_0: bool, now: int) -> bytes:
    """Return a reply's status line and headers, with %d in place of the body's length."""
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        f"Date: {formatdate(now, usegmt=True)}",
        f"Content-Type: {PLAIN_TEXT.decode()}",
        "Content-Length: %d",
    ]
    if status == 401:
        lines.append('WWW-Authenticate: Basic realm="lq"')
    if status == 503:
        lines.append("Retry-After: 1")
    if is_http_1_0 or not keep_alive:
        lines.append("Connection: keep-alive" if keep_alive else "Connection: close")
    return "\r\n".join([*lines, "", ""]).encode()


class Document(list[bytes]):
    """A reply's lines, with a type of their own or more headers, each of which ends in CRLF."""

    content_type = PLAIN_TEXT
    headers = b""

    def amend(self, head: bytes) -> bytes:
        return head.replace(PLAIN_TEXT, self.content_type)[:-2] + self.headers + b"\r\n"


class LongBody:
    """A body that is sent in blocks of about WRITE_SIZE bytes at most."""

    def __init__(self, lines: Lines, size: int) -> None:
        self.lines = lines
        self.size = size
        self._sent = 0

    def next_block(self) -> bytes:
        """Return no bytes at the end. A call that fails may be repeated."""
        lines, start, count = self.lines, self._sent, 4096
        while count > 1 and sum(map(len, lines[start : start + count])) > WRITE_SIZE:
            count //= 4
        block = b"\n".join([*lines[start : start + count], b""])
        self._sent = start + count
        return block


def body_of(result: Result) -> bytes | LongBody:
    if isinstance(result, int):
        return b"%d\n" % result
    if len(result) == 1:
        return result[0] + b"\n"
    if (size := sum(map(len, result)) + len(result)) <= WRITE_SIZE:
        return b"\n".join([*result, b""])
    return LongBody(result, size)


def frame(
    request: Head | None,
    status: int,
    body: bytes | LongBody,
    keep_alive: bool,
    holder: bytes = b"",
    result: Result = 0,
) -> bytes:
    """Return a reply's status line and headers, followed by its body unless that is long."""
    size, text = (len(body), body) if isinstance(body, bytes) else (body.size, b"")
    is_http_1_0 = request is not None and request.is_http_1_0
    start = reply_head(status, keep_alive, is_http_1_0, int(time())) % size
    if holder:
        start = b"%sLQ-Holder: %s\r\n\r\n" % (start[:-2], holder)
    if isinstance(result, Document):
        start = result.amend(start)
    return start if request and request.method == b"HEAD" else start + text


def refusal_for(error: BaseException) -> HttpError:
    """Return the reply to a failure. It holds no traceback, as that would keep the body alive."""
    if isinstance(error, HttpError):
        return HttpError(error.status, str(error))
    if isinstance(error, MemoryError):
        return _OUT_OF_MEMORY
    if isinstance(error, Unavailable):
        return HttpError(503, str(error))
    return HttpError(500, exits.explain(error))


class Spare:
    """Memory that is set aside, so that a client still gets its reply when the rest has run out."""

    def __init__(self) -> None:
        self._block = b""
        self.refill()

    def refill(self) -> None:
        # These pages are never touched, so they take address space only.
        with suppress(MemoryError):
            self._block = self._block or bytes(8 * MIB)

    def release(self) -> None:
        self._block = b""

    def retrying(self, build: Callable[[], Value]) -> Value:
        """Call `build`, and once more with the spare memory if it runs out."""
        try:
            return build()
        except MemoryError:
            self.release()
            return build()

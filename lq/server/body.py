"""Splits a request's body into lines as it arrives, so that it is never in memory twice."""

from codecs import BOM_UTF8
from typing import NamedTuple

from runutils.lq.server.http import HttpError


class Limits(NamedTuple):
    """The largest request body and the longest line that the server accepts, in bytes."""

    body: int
    line: int

    def check_body(self, size: int) -> None:
        if size > self.body:
            raise HttpError(413, f"the body is over {self.body} bytes (--max-body)")


class Body:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.size = 0
        self._lines: list[bytes] = []
        self._unfinished = bytearray()
        self._at_start = True

    @property
    def count(self) -> int:
        """How many lines have arrived, even in part."""
        return len(self._lines) + bool(self._unfinished)

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        self._limits.check_body(self.size)
        if b"\0" in data:
            raise HttpError(400, "the body has a NUL byte; if it is UTF-16, save it as UTF-8")
        whole = data.rfind(b"\n") + 1  # How many of the bytes belong to finished lines.
        if whole:
            self._split(bytes(self._unfinished) + data[:whole])
            self._unfinished.clear()
        self._unfinished += data[whole:]
        # A BOM or a CR may yet be stripped from it.
        self._check_line(len(self._unfinished) - len(BOM_UTF8 + b"\r"))

    def finish(self) -> list[bytes] | None:
        """Return the body's non-empty lines, or None if the body had no bytes at all."""
        self._split(bytes(self._unfinished) + b"\n")
        return self._lines if self.size else None

    def _split(self, text: bytes) -> None:
        if self._at_start:
            text, self._at_start = text.removeprefix(BOM_UTF8), False
        lines = text.replace(b"\r\n", b"\n").split(b"\n")
        if len(text) > self._limits.line:
            self._check_line(max(map(len, lines)))
        self._lines += filter(None, lines)

    def _check_line(self, length: int) -> None:
        if length > self._limits.line:
            raise HttpError(413, f"a line is over {self._limits.line} bytes (--max-line)")

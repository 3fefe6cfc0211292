"""Builds the bytes of replies: their headers, JSON listings, and the reply to a failure."""

import json
import os
from collections.abc import AsyncIterator
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

from runutils.common.cli import exits
from runutils.lq.server.http import HttpError
from runutils.lq.stores.base import Lines, Parts, Result, Unavailable, abort, in_parts

PLAIN_TEXT = "text/plain; charset=utf-8"
# As many lines as lq work leases at once.
_MOST_LAPSED = 1000
_UNREPORTED = dict.fromkeys(("attempts", "status", "host", "seconds", "ended", "expiries", "error"))


class Reply(NamedTuple):
    """A result, and how it is sent. Each of the further `headers` ends in CRLF."""

    body: Result
    headers: bytes = b""
    type: str = PLAIN_TEXT


@lru_cache(maxsize=64)
def start(
    status: int, content_type: str, identity: str, keep_alive: bool, is_http_1_0: bool, now: int
) -> bytes:
    """Return a reply's status line, and the headers that many replies share."""
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        f"Date: {formatdate(now, usegmt=True)}",
        f"Content-Type: {content_type}",
    ]
    if status == 200:
        lines.append(f"LQ-Store: {identity}")
    if status == 401:
        lines.append('WWW-Authenticate: Basic realm="lq"')
    if status == 503:
        lines.append("Retry-After: 1")
    if is_http_1_0 or not keep_alive:
        lines.append("Connection: keep-alive" if keep_alive else "Connection: close")
    return "\r\n".join([*lines, ""]).encode()


def refusal(error: BaseException) -> tuple[int, str]:
    """Return the status and the cause that a client gets for a failure."""
    if isinstance(error, MemoryError):
        abort(error)
    if isinstance(error, HttpError):
        return error.status, str(error)
    if isinstance(error, Unavailable):
        return 503, str(error)
    return 500, exits.explain(error)


def _split(entry: bytes) -> tuple[dict[str, Any], bytes]:
    """Return a line's report, with what the store adds about its worker's lease, and the line."""
    objects, _, line = entry.partition(b"\t")
    report, _, lease = objects.partition(b"\r")
    facts = json.loads(report) if report else {}
    if lease:
        facts |= json.loads(lease)
    return facts, line


def _listed(entry: bytes) -> dict[str, Any]:
    facts, line = _split(entry)
    facts.pop("lapsed", None)
    return {"line": os.fsdecode(line)} | _UNREPORTED | facts


def as_lease(lines: Lines, holder: bytes, have_reports: bool) -> Reply:
    """Name the holder of leased lines, their attempts so far, and whose leases had lapsed."""
    headers = b"LQ-Holder: %s\r\n" % holder if lines else b""
    if not have_reports:
        return Reply(lines, headers)
    bare_lines, attempts, lapsed = [], [], []
    for report, line in map(_split, lines):
        bare_lines.append(line)
        attempts.append(report.get("attempts", 0))
        lapsed.append(report.get("lapsed", ""))
    # Left out if there were none, as a large batch would outgrow what clients accept.
    if any(attempts):
        headers += b"LQ-Attempts: %s\r\n" % b",".join(b"%d" % each for each in attempts)
    # Likewise, only a batch of a size that lq work asks for has room for these.
    if any(lapsed) and len(lapsed) <= _MOST_LAPSED:
        headers += b"LQ-Lapsed: %s\r\n" % ",".join(lapsed).encode()
    return Reply(bare_lines, headers)


async def as_json(entries: Lines | Parts) -> Reply:
    """Turn lines, each behind its report, into an array with one object a line."""
    if isinstance(entries, Parts):
        body: Result = entries._replace(parts=_json_parts(entries.parts), length=None)
    else:
        body = [row async for rows in _json_parts(in_parts(entries)) for row in rows]
    return Reply(body, type="application/json")


async def _json_parts(parts: AsyncIterator[Lines]) -> AsyncIterator[Lines]:
    # The last row so far is held back, as it may have to lose its comma.
    last = b"["
    async for part in parts:
        *rows, last = last, *(json.dumps(each).encode() + b"," for each in map(_listed, part))
        yield rows
    yield [last.removesuffix(b","), b"]"]

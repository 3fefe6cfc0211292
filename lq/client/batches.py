"""Reads lines as the server does, in batches small enough that other clients never wait long."""

import os
import select
import tempfile
import time
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator

from common.cli import exits

MOST_LINES = 5000
MOST_BYTES = 512 * 1024
# How long a line that has come waits for others to share its request.
_LINGER = 0.05


def of_words(words: list[str]) -> Iterator[list[bytes]]:
    return _bounded(_split(b"".join(os.fsencode(word) + b"\n" for word in words), True))


def of_stdin() -> Iterator[list[bytes]]:
    unfinished, at_start = bytearray(), True
    while data := _read_until_pause():
        if data.count(b"\0"):
            raise exits.Failure("the input has a NUL byte; if it is UTF-16, save it as UTF-8")
        if whole := data.rfind(b"\n") + 1:
            yield from _bounded(_split(bytes(unfinished) + data[:whole], at_start))
            unfinished, at_start = bytearray(), False
        unfinished += data[whole:]
        if data.is_last:
            break
    yield from _bounded(_split(bytes(unfinished) + b"\n", at_start))


def last_first(batches: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    """The batches in reverse. They wait in a file, as there may be more than memory holds."""
    with tempfile.SpooledTemporaryFile(8 * MOST_BYTES) as spool:
        sizes = [spool.write(b"\n".join(batch)) for batch in batches]
        start = sum(sizes)
        for size in reversed(sizes):
            start -= size
            spool.seek(start)
            yield spool.read(size).split(b"\n")


class _Input(bytearray):
    # A terminal reports its end only once.
    is_last = False


def _read_until_pause() -> _Input:
    data, deadline = _Input(), None
    while len(data) < MOST_BYTES:
        patience = None if deadline is None else deadline - time.monotonic()
        if (patience is not None and patience <= 0) or not select.select([0], [], [], patience)[0]:
            break
        try:
            piece = os.read(0, MOST_BYTES - len(data))
        except OSError as error:
            raise exits.Failure(f"cannot read stdin: {error.strerror}") from None
        if not piece:
            data.is_last = True
            break
        data.extend(piece)
        deadline = deadline or time.monotonic() + _LINGER
    return data


def _split(text: bytes, at_start: bool) -> Iterable[bytes]:
    text = text.removeprefix(BOM_UTF8) if at_start else text
    return filter(None, text.replace(b"\r\n", b"\n").split(b"\n"))


def _bounded(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for line in lines:
        if batch and (len(batch) == MOST_LINES or size + len(line) > MOST_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(line)
        size += len(line) + len(b"\r\n")
    if batch:
        yield batch

"""Reading a list from stdin, as people save it: lines, or NUL-ended items."""

import os
import select
import time
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator

from runutils.common.cli import exits
from runutils.common.cli.sizes import MIB

LONGEST_LINE = MIB
_BATCH_BYTES = MIB // 2
# How long a line that has come waits for others to share its batch.
_LINGER = 0.05


def split(text: bytes) -> list[bytes]:
    """The lines that are more than blanks."""
    return [line for line in text.removeprefix(BOM_UTF8).splitlines() if line.strip()]


def read(by_nul: bool = False) -> Iterator[list[bytes]]:
    """The lines or items of stdin that are not empty, in batches as they come."""
    for batch in read_all(by_nul):
        if lines := [line for line in batch if (line if by_nul else line.strip())]:
            yield lines


def read_all(by_nul: bool) -> Iterator[list[bytes]]:
    """The lines or items of stdin, empty ones too, in batches as they come."""
    rest, is_first, is_last, is_after_return = b"", True, False, False
    while not is_last:
        data, is_last = _read_until_pause()
        if is_first and _is_utf_16(data):
            raise exits.Failure("the input is UTF-16; save it as UTF-8")
        if not by_nul:
            if b"\0" in data:
                raise exits.Failure("the input has a NUL byte (nq takes -0; save UTF-16 as UTF-8)")
            if is_first:
                data = data.removeprefix(BOM_UTF8)
            if is_after_return:  # A CRLF may be split between two reads.
                data = data.removeprefix(b"\n")
            is_after_return = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = (rest + data).split(b"\0" if by_nul else b"\n")
        if len(lines[0] if lines else rest) > LONGEST_LINE:
            raise exits.Failure("the input has a line of over 1 MiB")
        is_first = False
        if is_last:
            lines.append(rest)
        yield lines


def _is_utf_16(data: bytes) -> bool:
    """Without its BOM, it still has a NUL beside each newline, and in most other pairs too."""
    has_wide_newline = b"\0\n\0" in data or data.endswith(b"\0\n")
    is_wide = has_wide_newline and data.count(b"\0") > len(data) * 0.4
    return is_wide or data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))


def _read_until_pause() -> tuple[bytes, bool]:
    """Also returns whether the input has ended, which a terminal says only once."""
    data, deadline = bytearray(), None
    while len(data) < _BATCH_BYTES:
        timeout = None if deadline is None else deadline - time.monotonic()
        if (timeout is not None and timeout <= 0) or not select.select([0], [], [], timeout)[0]:
            break
        try:
            if not (piece := os.read(0, _BATCH_BYTES - len(data))):
                return bytes(data), True
        except OSError as error:
            raise exits.Failure(f"cannot read stdin: {error.strerror}") from None
        data += piece
        deadline = deadline or time.monotonic() + _LINGER
    return bytes(data), False


def column_key(name: str) -> str:
    """A column's name, whatever its letter case and blanks."""
    return " ".join(name.split()).casefold()

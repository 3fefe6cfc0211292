"""Reading a list from stdin, as people save it: lines, NUL-ended items, or a table."""

import csv
import json
import os
import select
import time
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import deque
from collections.abc import Iterable, Iterator

from runutils.common.cli import exits
from runutils.common.cli.sizes import MIB

LONGEST_LINE = MIB
_BATCH_BYTES = MIB // 2
# How long a line that has come waits for others to share its batch.
_LINGER = 0.05
_DELIMITERS = ",;\t"
# How far down a table's header may stand, below a title.
_MOST_TITLE_LINES = 20


def split(text: bytes) -> list[bytes]:
    """The lines that are more than blanks."""
    return [line for line in text.removeprefix(BOM_UTF8).splitlines() if line.strip()]


def read(by_nul: bool = False) -> Iterator[list[bytes]]:
    """The lines or items of stdin that are not empty, in batches as they come."""
    for batch in _read_all(by_nul):
        if lines := [line for line in batch if (line if by_nul else line.strip())]:
            yield lines


def _read_all(by_nul: bool) -> Iterator[list[bytes]]:
    rest, is_first, is_last, is_after_return = b"", True, False, False
    while not is_last:
        data, is_last = _read_until_pause()
        if is_first and _is_utf_16(data):
            raise exits.Failure("the input is UTF-16; save it as UTF-8")
        if not by_nul:
            if b"\0" in data:
                raise exits.Failure("the input has a NUL byte (nq takes -0; save UTF-16 as UTF-8)")
            data = data.removeprefix(BOM_UTF8 * is_first).removeprefix(b"\n" * is_after_return)
            is_after_return = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = (rest + data).split(b"\0" if by_nul else b"\n")
        if len(lines[0] if lines else rest) > LONGEST_LINE:
            raise exits.Failure("the input has a line of over 1 MiB")
        is_first = False
        yield lines + [rest] * is_last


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
    return " ".join(name.split()).casefold()


class Table:
    """Stdin as CSV. Its header is the first line that has all the columns that are wanted."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self._wanted = {column_key(name): name for name in wanted}
        self._batches = _read_all(by_nul=False)
        self._ready: deque[bytes] = deque()
        self._number = 0
        self._read_header()

    def _peek(self) -> str | None:
        while not self._ready:
            if (batch := next(self._batches, None)) is None:
                return None
            self._ready += batch
        return os.fsdecode(self._ready[0])

    def _take(self) -> str | None:
        if (line := self._peek()) is not None:
            self._ready.popleft()
            self._number += 1
        return None if line is None else f"{line}\n"

    def _as_header(self, line: str) -> tuple[int, int, list[str], str]:
        """Parse it with the best delimiter: counts of wanted and of all names, cells, delimiter."""
        candidates = []
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = set(map(column_key, cells)) - {""}
            rank = len(names & self._wanted.keys()), len(names), len(cells)
            # With one column, a comma is part of a value.
            candidates.append((rank, cells, delimiter if cells[1:] else "\x1f"))
        rank, cells, delimiter = max(candidates, key=lambda candidate: candidate[0])
        return rank[0], rank[1], [cell.strip() for cell in cells], delimiter

    def _read_header(self) -> None:
        csv.field_size_limit(LONGEST_LINE)
        best = self._as_header("")
        while self._number < _MOST_TITLE_LINES and (line := self._take()):
            best = max(best, self._as_header(line), key=lambda header: header[:2])
            # A title may be the very name of the one column that is wanted.
            is_title = best[1] == 1 and self._as_header(self._peek() or "")[:2] > best[:2]
            if best[1] and best[0] == len(self._wanted) and not is_title:
                break
        self.columns, self._delimiter = best[2:]
        keys = list(map(column_key, self.columns))
        for key, name in self._wanted.items():
            if not key or key not in keys:
                raise self._failure(f"the table has no column {{{name}}}")

    def _failure(self, fault: str) -> exits.Failure:
        columns = ", ".join(filter(None, self.columns)) or "none"
        return exits.Failure(f"{fault} (the columns are: {columns})")

    def read_rows(self, names: list[str]) -> Iterator[list[bytes]]:
        """In batches as they come. Each is a JSON object of the columns with those names."""
        keys, batch = list(map(column_key, self.columns)), []
        if not names:
            raise self._failure("with --csv, the command must have a {NAME}")
        for name in names:
            if keys.count(column_key(name)) > 1:
                raise self._failure(f"the table has more than one column {{{name}}}")
        rows = csv.reader(
            iter(self._take, None), delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        try:
            for row in rows:
                if "".join(row[len(keys) :]).strip():
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(keys)}")
                if "".join(row).strip():
                    cells = dict(zip(keys, row, strict=False))
                    values = {key: cells.get(key, "") for key in map(column_key, names)}
                    batch.append(os.fsencode(json.dumps(values, ensure_ascii=False)))
                if batch and not self._ready:
                    yield batch
                    batch = []
        except csv.Error as error:
            raise exits.Failure(f"cannot read line {self._number} of the table: {error}") from None

"""A table in memory, in which a million rows cost little more than their numbers and text.

An object for each row would take several times as much. So the cells are packed in one buffer, and
a `Row` is only a view: it is made when it is needed, and always shows the table as it is now.
"""

import os

_CELL_SIZE = 8
# A cell holds 0 until it is set, so an optional number is stored with this added.
_BIAS = 2**62


class Table:
    def __init__(self, width: int) -> None:
        self.width = width
        self.count = 0
        self._buffer = bytearray()
        # The array module would do, but it imports collections, which is dear.
        self.cells = memoryview(self._buffer).cast("q")
        # Each text ends in NUL, and its cell holds its offset. The first is the empty text.
        self.texts = bytearray(1)

    def add_row(self) -> None:
        self.count += 1
        if self.count * self.width > len(self.cells):
            self.cells.release()
            self._buffer += bytes(min(self.count, 4096) * self.width * _CELL_SIZE)
            self.cells = memoryview(self._buffer).cast("q")


class Row:
    """A subclass names its cells with the classes below."""

    __slots__ = ("first_cell", "table")
    table: Table
    first_cell: int


class _Column:
    def __init__(self, place: int) -> None:
        self._place = place


class Number(_Column):
    def __get__(self, row: Row, _owner: object) -> int:
        return row.table.cells[row.first_cell + self._place]

    def __set__(self, row: Row, value: int) -> None:
        row.table.cells[row.first_cell + self._place] = value


class OptionalNumber(_Column):
    def __get__(self, row: Row, _owner: object) -> int | None:
        stored = row.table.cells[row.first_cell + self._place]
        return stored - _BIAS if stored else None

    def __set__(self, row: Row, value: int) -> None:
        row.table.cells[row.first_cell + self._place] = value + _BIAS


class Flag(_Column):
    """One bit of a cell."""

    def __init__(self, place: int, bit: int) -> None:
        super().__init__(place)
        self._mask = 1 << bit

    def __get__(self, row: Row, _owner: object) -> bool:
        return bool(row.table.cells[row.first_cell + self._place] & self._mask)

    def __set__(self, row: Row, value: bool) -> None:
        if value:
            row.table.cells[row.first_cell + self._place] |= self._mask
        else:
            row.table.cells[row.first_cell + self._place] &= ~self._mask


class Text(_Column):
    """Any text without a NUL. The room of one that is replaced is not used again."""

    def __get__(self, row: Row, _owner: object) -> str:
        if not (start := row.table.cells[row.first_cell + self._place]):
            return ""
        texts = row.table.texts
        return os.fsdecode(bytes(texts[start : texts.index(0, start)]))

    def __set__(self, row: Row, value: str) -> None:
        table = row.table
        table.cells[row.first_cell + self._place] = len(table.texts)
        table.texts += os.fsencode(value) + b"\0"

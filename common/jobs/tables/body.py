"""Which lines below a header are its rows, and not a footer or another table.

An empty row alone ends nothing. What follows one is judged by how it differs from the rows so far:
sure signs end the table, and doubtful ones are refused.
Whatever is passed over, but for empty rows and a repeated header, is named on stderr.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from runutils.common.cli import exits, messages
from runutils.common.jobs.lists import column_key
from runutils.common.jobs.tables.cells import Lines, filled, is_number, unreadable
from runutils.common.jobs.tables.header import Header

_SECTION = re.compile(r"\[[^\W\d][\w -]*\]")
_TOTAL = re.compile(r"((grand|sub)[ -]?)?totals?:?|sum(me)?:?|gesamt:?", re.I)
_REMARK = re.compile(r"# .*|```|\(?\d+ (rows?|records?)\b.*|(sources?|notes?): .*|end of \w+", re.I)
_CAPTION = re.compile(r"(table|sheet) ?\d.*|(generated|exported|printed|created|page) .*", re.I)
_UNIT = re.compile(r"-+|\([^\d,]{1,12}\)|\[[^\d,]{1,12}\]")
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "auto", "default"}


class Row(NamedTuple):
    cells: list[str]
    number: int
    follows_gap: bool


class Body:
    def __init__(self, lines: Lines, header: Header) -> None:
        self._lines, self._header = lines, header
        self._keys = list(map(column_key, header.columns))
        self._names = [key for key in self._keys if key]
        self._ahead: list[Row] = []
        self._is_after_gap = False
        # What the rows so far were like: their fewest filled cells, whether a first cell had a
        # blank, and by position the columns with numbers and with text.
        self._count = 0
        self._narrowest = len(self._keys)
        self._has_phrases = False
        self._sums: dict[int, float] = {}
        self._texts: set[int] = set()

    def rows(self) -> Iterator[list[str] | None]:
        """The cells of each row, and None whenever the input has paused."""
        while True:
            while not self._ahead and self._lines.ready:
                self._read_row()
            if not self._ahead:
                yield None
            if not self._peek(0):
                return
            row = self._ahead.pop(0)
            repeats_header = self._repeats_header(row)
            if repeats_header and len(self._names) > 1:  # A lone name might have been a value.
                continue
            if repeats_header or self._is_units(row) or self._is_footer(row):
                messages.say(
                    f"line {row.number} is no row, and is left out: '{filled(row.cells)[0]}'"
                )
            elif self._starts_another_table(row):
                first = filled(row.cells)[0]
                messages.say(
                    f"the table ends before line {row.number}; the rest is left out: '{first}'"
                )
                yield None
                self._lines.discard_rest()
                return
            else:
                self._accept(row)
                yield row.cells

    def _read_row(self) -> bool:
        number = self._lines.number + 1
        if (cells := self._lines.take_row(self._header.delimiter, len(self._keys))) is None:
            return False
        is_empty = not "".join(cells).strip()
        if not is_empty:
            self._ahead.append(Row(cells, number, self._is_after_gap))
        self._is_after_gap = is_empty
        return True

    def _peek(self, ahead: int) -> Row | None:
        while len(self._ahead) <= ahead:
            if not self._read_row():
                return None
        return self._ahead[ahead]

    def _accept(self, row: Row) -> None:
        width = len(self._keys)
        if filled(row.cells[width:]):
            raise unreadable(row.number, f"it has {len(row.cells)} cells, and the header {width}")
        self._count += 1
        self._narrowest = min(self._narrowest, len(filled(row.cells)))
        self._has_phrases |= " " in row.cells[0].strip()
        for at, cell in enumerate(row.cells):
            if at in self._texts:
                continue
            if is_number(cell):
                self._sums[at] = self._sums.get(at, 0) + _amount(cell)
            elif _is_text(cell):
                self._texts.add(at)

    def _repeats_header(self, row: Row) -> bool:
        """As in files that were joined, and in reports with pages."""
        first = column_key(row.cells[0])
        if first not in self._keys:
            return False
        if len(self._names) == 1:
            return filled(row.cells) == filled(self._header.columns)
        names = list(map(column_key, filled(row.cells)))
        if names != self._names and sorted(names) == sorted(self._names) and not row.follows_gap:
            raise unreadable(row.number, "it is the header in another order (split the file there)")
        return names == self._names

    def _is_units(self, row: Row) -> bool:
        """Whether it only underlines the header, or gives units such as (kg)."""
        if self._count or row.follows_gap or not 1 < len(self._keys) == len(row.cells):
            return False
        names = filled(row.cells)
        is_section = names == [row.cells[0]] and _SECTION.fullmatch(names[0])
        return all(map(_UNIT.fullmatch, names)) and not is_section

    def _is_footer(self, row: Row) -> bool:
        """Whether it is a remark on a line of its own, or a row of totals."""
        first, *others = filled(row.cells)
        is_set_off = row.follows_gap and self._count > 0
        if not others and (len(self._names) > 1 or is_set_off):
            is_short = self._narrowest > 1
            if _REMARK.fullmatch(first) and (is_set_off or is_short):
                return True
            is_phrase = " " in first and not self._has_phrases
            is_unlike = is_phrase or self._has_text_for_numbers(row) or _CAPTION.fullmatch(first)
            if self._count and is_short and is_unlike and not self._peek(0):
                return True
        if not (self._count and _TOTAL.fullmatch(first) and all(map(is_number, others))):
            return False
        if is_set_off or self._has_text_for_numbers(row):
            return True
        if not others:
            return len(self._names) > 1 and not self._peek(0)
        # Otherwise it may be a row that is called so. Dates and the like have no sum to go by.
        return any(
            math.isnan(total) or math.isclose(_amount(row.cells[at]), total, rel_tol=0.001)
            for at, total in self._sums.items()
            if at < len(row.cells) and is_number(row.cells[at])
        )

    def _starts_another_table(self, row: Row) -> bool:
        """Whether it is a `[Section]` or, after an empty row, a caption or a header."""
        first, *others = filled(row.cells)
        if not others and row.cells[0].strip() == first and _SECTION.fullmatch(first):
            if len(self._names) > 1 or row.follows_gap:
                return True
            return first.casefold().endswith(("data]", "settings]"))
        if not (row.follows_gap and self._count):
            return False
        if not others and len(self._names) > 1:
            return self._is_caption(row)
        if self._is_header(row, self._peek(0)):
            return True
        if self._may_be_header(row, self._peek(0)):
            raise _ambiguous(row)
        return False

    def _is_caption(self, row: Row) -> bool:
        """Whether this lone cell is the title of what follows, and no short row."""
        text = filled(row.cells)[0]
        if _CAPTION.fullmatch(text):
            return True
        if is_number(text) or not (below := self._peek(0)):
            return False
        if self._repeats_header(below) or self._is_header(below, self._peek(1)):
            return True
        if self._has_text_for_numbers(row) or self._may_be_header(below, self._peek(1)):
            raise _ambiguous(row)
        return False

    def _is_header(self, row: Row, below: Row | None) -> bool:
        """Whether it has only words, and has our names or heads rows of another width."""
        names = list(map(column_key, filled(row.cells)))
        if any(map(is_number, names)):
            return False
        if names[0] == self._names[0] or len(set(names) & set(self._names)) > 1:
            return True
        if not below or below.follows_gap or len(names) == 1:
            return False
        is_wider = bool(filled(row.cells[len(self._keys) :]))
        is_narrower = max(len(names), len(filled(below.cells))) < self._narrowest
        if is_narrower and len(row.cells) >= len(self._keys):  # Empty cells, or padding?
            return self._has_text_for_numbers(row)
        return (is_wider or is_narrower) and len(below.cells) == len(row.cells)

    def _may_be_header(self, row: Row, below: Row | None) -> bool:
        """Whether it has only words, and one of our names or a word where numbers belong."""
        names = list(map(column_key, filled(row.cells)))
        if not below or below.follows_gap or any(map(is_number, names)):
            return False
        heads_new_numbers = any(
            is_number(cell) and at in self._texts and at not in self._sums
            for at, cell in enumerate(below.cells)
        )
        has_our_name = not set(names).isdisjoint(self._names)
        return has_our_name or heads_new_numbers or self._has_text_for_numbers(row)

    def _has_text_for_numbers(self, row: Row) -> bool:
        """Whether it has a word in a column that has so far held only numbers."""
        numeric = self._sums.keys() - self._texts
        return any(_is_text(cell) for at, cell in enumerate(row.cells) if at in numeric)


def _ambiguous(row: Row) -> exits.Failure:
    cause = f"'{filled(row.cells)[0]}' may be a row, or begin another table"
    return unreadable(row.number, f"{cause} (delete the empty row above it, or that table)")


def _is_text(cell: str) -> bool:
    return not is_number(cell) and cell.strip().casefold() not in _MISSING


def _amount(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan

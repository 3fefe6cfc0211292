"""From the lines of stdin to the cells of each row."""

import csv
import os
import re
from collections import deque
from itertools import islice, tee

from runutils.common.cli import exits
from runutils.common.jobs import lists

# With one column, a comma is part of a value.
NO_DELIMITER = "\x1f"
_NUMBER = re.compile(r"[-+(]?[$€£]?\s?[.,]?\d[\d.,:/' \xa0-]*([eE][-+]?\d+)?\s?[%$€£)]?")
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)"(?=\t|\Z)')
_QUOTED_BY_R = re.compile(r'"((?:[^"\\\t]|\\.)*+)"(?=\t|\Z)')
_UNCLOSED = re.compile(r' *"(?:[^"]|"")*+\Z')
# How exports keep Excel from dropping leading zeros.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


def is_number(cell: str) -> bool:
    """Amounts, dates and times count too."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def unreadable(number: int, cause: object) -> exits.Failure:
    return exits.Failure(f"cannot read line {number} of the table: {cause}")


def _runaway_quote(first: int, last: int) -> exits.Failure:
    cause = f"its quote takes in the cells up to line {last}"
    return unreadable(first, f'{cause} (quote the whole cell, and write " as "")')


class Lines:
    """Stdin, with a view of what is to come. `number` is that of the last line taken."""

    def __init__(self) -> None:
        csv.field_size_limit(lists.LONGEST_LINE)
        self._batches = lists.read_all(by_nul=False)
        self.ready: deque[str] = deque()
        self.number = 0

    def peek(self, ahead: int = 0) -> str | None:
        while len(self.ready) <= ahead:
            if (batch := next(self._batches, None)) is None:
                return None
            # Files that were joined have a BOM each.
            self.ready += (os.fsdecode(line).removeprefix("\ufeff") for line in batch)
        return self.ready[ahead]

    def take(self) -> str | None:
        if self.peek() is None:
            return None
        self.number += 1
        return self.ready.popleft()

    def discard_rest(self) -> None:
        """Read on, so that the writer meets no broken pipe."""
        deque(self._batches, maxlen=0)

    def take_row(self, delimiter: str, width: int = 0) -> list[str] | None:
        """The next row's cells. `width` is how many the header has."""
        if (line := self.peek()) is None:
            return None
        if '"' not in line:
            self.take()
            return [cell.strip(" ") for cell in line.split(delimiter)]
        cells = self._take_tabbed(width) if delimiter == "\t" else self._take_csv(delimiter, width)
        return [text[1] if (text := _TEXT_FORMULA.fullmatch(cell)) else cell for cell in cells]

    def _take_csv(self, delimiter: str, width: int) -> list[str]:
        first = self.number + 1
        lines, copy = tee(f"{line}\n" for line in iter(self.take, None))
        try:
            cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise unreadable(first, f'{error} (quote the whole cell, and write " as "")') from None
        if self.number > first and len(cells) < width and delimiter in "".join(cells):
            raise _runaway_quote(first, self.number)
        # Blanks at a cell's end are meant only if they stand within quotes.
        text = "".join(islice(copy, self.number - first + 1)).replace('""', '"')
        return [cell if f'{cell}"' in text else cell.rstrip(" ") for cell in cells]

    def _take_tabbed(self, width: int) -> list[str]:
        """Spreadsheets quote cells between tabs, and other programs do not.

        So quotes are dropped only where they enclose a whole cell.
        """
        text, at, cells = self.take() or "", 0, list[str]()
        is_full = text.count("\t") + 1 == width
        while at <= len(text):
            if _UNCLOSED.match(text, at) and not _QUOTED_BY_R.match(text, at):
                text += self._take_rest_of_cell(text[at:])
            # In a line with just enough tabs, each of them ends a cell.
            if (quoted := _QUOTED.match(text, at)) and not (is_full and "\t" in quoted[1]):
                cell, end = quoted[1].replace('""', '"'), quoted.end()
            elif quoted := _QUOTED_BY_R.match(text, at):
                cell, end = quoted[1].replace('\\"', '"'), quoted.end()
            else:
                end = tab if (tab := text.find("\t", at)) >= 0 else len(text)
                cell = text[at:end].strip(" ")
            cells.append(cell)
            at = end + 1
        return cells

    def _take_rest_of_cell(self, start: str) -> str:
        """The further lines of a cell that opens with a quote, or nothing if none closes it."""
        more: list[str] = []
        size = 0
        while size < lists.LONGEST_LINE and (line := self.peek(len(more))) is not None:
            more.append(f"\n{line}")
            size += len(line) + 1
            if '"' in line.replace('""', ""):
                break
        if not (quoted := _QUOTED.match(start + "".join(more))):
            return ""
        if "\t" in quoted[1]:
            raise _runaway_quote(self.number, self.number + len(more))
        for _ in more:
            self.take()
        return "".join(more)

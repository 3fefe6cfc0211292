"""Finding a table's header and its delimiter, below a title or a preamble."""

import csv
import re
from itertools import islice
from typing import NamedTuple

from runutils.common.jobs.lists import column_key
from runutils.common.jobs.tables.cells import NO_DELIMITER, Lines, filled, is_number

_MOST_PREAMBLE_LINES = 10_000
# A name in a spreadsheet's cell may be broken over lines.
_MOST_HEADER_LINES = 20
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*', re.I)
# The sections of a sample sheet that hold keys and values.
_SETTINGS = re.compile(r'"?\[(\w*header|\w*settings|reads|manifests)\]', re.I)


class Header(NamedTuple):
    columns: list[str]
    delimiter: str
    matches: int  # How many of the command's names it has.
    names: int
    is_complete: bool  # It has every name that must be a column.


class Search:
    def __init__(self, lines: Lines, required: set[str], possible: set[str]) -> None:
        """The keys of the names that must be columns, and of all that may be."""
        self._lines, self._required, self._possible = lines, required, possible
        self._delimiters = ",;\t"

    def take_header(self) -> Header:
        """Take the lines up to the header. If there is none, return the line most like one."""
        best, in_settings = self._parse(""), False
        above = [0, 0]  # How many names the last two lines had.
        while self._lines.number < _MOST_PREAMBLE_LINES:
            if (line := self._lines.peek()) is None:
                break
            header = self._parse(self._with_continuation(line))
            if declared := _DECLARATION.fullmatch(line):
                self._delimiters = declared[1]
            elif line.lstrip('"').startswith("[") and header.names == 1 and not header.matches:
                in_settings = bool(_SETTINGS.match(line))
            elif not header.is_complete:
                best = max(best, header, key=lambda each: (each.matches, each.names))
            elif not _is_row(header, above) and not self._is_preamble(header, above, in_settings):
                cells = self._lines.take_row(header.delimiter) or []
                return header._replace(columns=[" ".join(cell.split()) for cell in cells])
            above = [above[1], header.names]
            self._lines.take()
        return best

    def _with_continuation(self, line: str) -> str:
        """The line, and those that it takes to close its last quote."""
        text = line
        for more in islice(self._lines.ready, 1, _MOST_HEADER_LINES):
            if text.count('"') % 2 == 0:
                break
            text += f"\n{more}"
        is_wrapped = text.count('"') % 2 == 0 and re.search(r'(^|[,;\t])"[^"]*$', line)
        return text if is_wrapped else line

    def _parse(self, text: str) -> Header:
        """Read it with the delimiter that suits it best."""
        text = text if text.strip(',;\t" ') else ""
        readings = [self._parse_with(text, delimiter) for delimiter in self._delimiters]
        return max(readings, key=lambda each: (each.matches, each.names, len(each.columns)))

    def _parse_with(self, text: str, delimiter: str) -> Header:
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            cells = []
        keys = set(map(column_key, cells)) - {""}
        matches = len(keys & self._possible)
        return Header(
            columns=[cell.strip() for cell in cells],
            delimiter=delimiter if len(cells) > 1 else NO_DELIMITER,
            matches=matches,
            names=len(filled(cells)),
            is_complete=matches > 0 and self._required <= keys,
        )

    def _is_preamble(self, header: Header, above: list[int], in_settings: bool) -> bool:
        """Whether it only happens to have the name: a title, or a setting above the real header."""
        if header.names > 2 or header.matches > 1:
            return False
        self._lines.peek(1)
        is_setting = in_settings or above[1] == header.names == 2
        for line in islice(self._lines.ready, 1, _MOST_PREAMBLE_LINES):
            later = self._parse(line)
            is_wider = later.names > header.names and not any(map(is_number, later.columns))
            if later.is_complete and (is_wider or in_settings):
                return True
            is_row = later.names and not line.startswith("[")
            # A title is one cell, even above a preamble of several.
            if is_row and not is_setting and (header.names > 1 or later.names == 1):
                return False
        return False


def _is_row(header: Header, above: list[int]) -> bool:
    """Whether it is a row amid others, in which a value happens to be the name."""
    is_amid_rows = min(above) >= header.names > 1
    return is_amid_rows and header.matches == 1 and any(map(is_number, header.columns))

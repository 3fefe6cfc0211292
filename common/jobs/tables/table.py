"""A table on stdin, and the columns of it that a command names."""

import json
import os
import re
from collections.abc import Iterator

from runutils.common.cli import exits
from runutils.common.jobs.lists import column_key
from runutils.common.jobs.tables.body import Body
from runutils.common.jobs.tables.cells import Lines
from runutils.common.jobs.tables.header import Search

# After $ braces are the shell's, and after % curl's. Doubled ones are Go's.
_BRACES = re.compile(r"(?<![$%{])\{([^{}]+)\}|\{\}")
# What can only be meant for a column. Code in braces has a symbol, or a blank first.
_NAME = re.compile(r"(?!\d+\Z)\w([\w -]*\w)?|")
_DOTTED_NAME = re.compile(r"[^\W\d][\w -]*([./][\w -]+)+")
_CODE = re.compile(r"""\A\s|[$:;,="']|\A[\d#%]+\Z""")


class Table:
    def __init__(self, command: list[str]) -> None:
        """Read up to the header, and refuse a name in the command that is no column."""
        braced = [(text, word) for word in command for text in _BRACES.findall(word)]
        required = [text for text, _ in braced if _NAME.fullmatch(text)]
        possible = {column_key(text) for text, _ in braced}
        self._lines = Lines()
        search = Search(self._lines, set(map(column_key, required)), possible)
        self._header = search.take_header()
        self.columns = self._header.columns
        self._keys = list(map(column_key, self.columns))
        for text, word in braced:
            is_column = text and column_key(text) in self._keys
            if not is_column and (text in required or self._is_mistyped(text, word)):
                raise self._failure(f"the table has no column {{{text}}}")

    def _is_mistyped(self, text: str, word: str) -> bool:
        """Whether these braces, which name no column, are more likely a slip than code."""
        import difflib

        if _CODE.search(text):
            return False
        key = column_key(text)
        is_path_part = key.rstrip("./") in ("", *self._keys)
        is_in_call = "(" in word  # As in Python's print(f"{os.sep}").
        if is_path_part or (_DOTTED_NAME.fullmatch(text) and not is_in_call):
            return True
        return bool(difflib.get_close_matches(key, self._keys, cutoff=0.7))

    def _failure(self, fault: str) -> exits.Failure:
        columns = ", ".join(filter(None, self.columns)) or "none"
        return exits.Failure(f"{fault} (the columns are: {columns})")

    def read_rows(self, names: list[str]) -> Iterator[list[bytes]]:
        """In batches as they come. Each is a JSON object of the columns with those names."""
        if not names:
            raise self._failure("with --csv, the command must have a {NAME}")
        for name in names:
            if self._keys.count(column_key(name)) > 1:
                raise self._failure(f"the table has more than one column {{{name}}}")
        positions = {key: self._keys.index(key) for key in map(column_key, names)}
        encode = json.JSONEncoder(ensure_ascii=False).encode
        batch: list[bytes] = []
        for cells in Body(self._lines, self._header).rows():
            if cells is not None:
                values = {
                    key: cells[at] if at < len(cells) else "" for key, at in positions.items()
                }
                batch.append(os.fsencode(encode(values)))
            elif batch:
                yield batch
                batch = []
        if batch:
            yield batch

"""Tables whose cells cannot steer the terminal."""

from collections.abc import Container, Sequence
from unicodedata import combining, east_asian_width

from common.cli import exits


def render(rows: Sequence[Sequence[object]], text_columns: Container[int]) -> list[str]:
    """The table's lines. Text is set left and the rest right, and None is a dash."""
    cells = [["-" if cell is None else exits.printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        if column not in text_columns:
            return cell.rjust(widths[column])
        return cell if column == len(widths) - 1 else cell + " " * (widths[column] - _width(cell))

    return ["  ".join(pad(column, cell) for column, cell in enumerate(row)) for row in cells]


def as_text(rows: Sequence[Sequence[object]]) -> str:
    """The whole table, with every column set left."""
    return "".join(f"{line}\n" for line in render(rows, range(len(rows[0]) if rows else 0)))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in text if not combining(char))

"""Text in columns, which cannot steer the terminal."""

from collections.abc import Container, Sequence
from unicodedata import category, east_asian_width, normalize

from runutils.common.cli import messages

_ZERO_WIDTH = ("Mn", "Me", "Cf", "Cc")


def width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii() and text.isprintable():
        return len(text)
    shown = (char for char in normalize("NFC", text) if category(char) not in _ZERO_WIDTH)
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in shown)


def cut(line: str, columns: int) -> str:
    """The line, ending in `...` where it would take more columns than that."""
    if width(line) <= columns:
        return line
    used = end = 0
    while (used := used + width(line[end])) <= columns - 3:
        end += 1
    return line[:end] + "..."


def render(
    rows: Sequence[Sequence[object]], numbers: Container[int] = (), most: int = 0, gap: str = "  "
) -> str:
    """A table, cut to `most` columns if given. Those in `numbers` are set right. None is a dash."""
    columns = []
    for at, values in enumerate(zip(*rows, strict=True)):
        cells = ["-" if value is None else messages.printable(str(value)) for value in values]
        if at in numbers:
            size = max(map(len, cells))
            cells = [cell.rjust(size) for cell in cells]
        elif at < len(rows[0]) - 1:
            size = max(map(width, cells))
            cells = [cell + " " * (size - width(cell)) for cell in cells]
        columns.append(cells)
    lines = map(gap.join, zip(*columns, strict=True))
    return "".join(f"{cut(line, most) if most else line}\n" for line in lines)

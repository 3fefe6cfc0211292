"""The Markdown that docs/ is written in, and its translation to roff."""

import re
from collections.abc import Callable, Iterable

from manual import roff

MARK = "<!-- `just docs` copies this block from the help text. -->"
HELP_BLOCK = re.compile(rf"{re.escape(MARK)}\n```text\n(.*?)^```\n", re.DOTALL | re.MULTILINE)

_BLOCK = re.compile(r"^```.*?^```$|^[^\n]+(?:\n[^\n]+)*", re.DOTALL | re.MULTILINE)
_SPAN = re.compile(r"`([^`]+)`|\[([^\]]+)\]\(([^)]+)\)|\*\*([^*]+)\*\*|(.)")
_ITEM = re.compile(r"^(-|\d+\.) ", re.MULTILINE)

# From a link's text and target to its roff.
Linker = Callable[[str, str], str]


def with_help(page: str, helps: Iterable[str]) -> str:
    """The page with each marked block replaced by the next help text."""
    first, *rest = HELP_BLOCK.split(page)[::2]
    filled = (
        f"{MARK}\n```text\n{text}```\n{after}" for text, after in zip(helps, rest, strict=True)
    )
    return first + "".join(filled)


def outline(page: str) -> tuple[str, str, dict[str, str]]:
    """The title, the text before the first section, and each section's text by its heading."""
    top, *rest = re.split(r"^## (.+)\n", page, flags=re.MULTILINE)
    title, _, introduction = top.removeprefix("# ").partition("\n")
    return title, introduction.strip(), dict(zip(rest[::2], rest[1::2], strict=True))


def anchor(heading: str) -> str:
    """As GitHub makes them."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _inline(text: str, link: Linker) -> str:
    def span(found: re.Match[str]) -> str:
        code, label, target, strong, plain = found.groups()
        if target:
            return link(_inline(label, link), target)
        return roff.escape(plain) if plain else roff.bold(code or strong)

    return _SPAN.sub(span, " ".join(text.split()))


def _table(block: str, link: Linker) -> list[str]:
    """A list of definitions, which unlike a table fits a terminal of any width."""
    head, _, *rows = (
        [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in block.splitlines()
    )
    lines = roff.definition(*map(roff.italic, head)) if len(head) == 2 else []
    for term, *cells in rows:
        if len(head) > 2:
            cells = [f"{column}: {cell}" for column, cell in zip(head[1:], cells, strict=True)]
        lines += roff.definition(*(_inline(cell, link) for cell in [term, *cells]))
    return lines


def to_roff(text: str, link: Linker) -> list[str]:
    lines = []
    for block in _BLOCK.findall(text):
        if block.startswith("```"):
            lines += roff.example(block.splitlines()[1:-1])
        elif block.startswith("|"):
            lines += _table(block, link)
        elif _ITEM.match(block):
            parts = _ITEM.split(block)[1:]
            for marker, entry in zip(parts[::2], parts[1::2], strict=True):
                lines += roff.item(r"\(bu" if marker == "-" else marker, _inline(entry, link))
        elif block.startswith(("#", ">", "<")):
            raise ValueError(f"Markdown that has no roff here: '{block.splitlines()[0]}'")
        else:
            lines += roff.paragraph(_inline(block, link))
    return lines

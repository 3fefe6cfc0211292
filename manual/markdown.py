"""Parses the pages in docs/, and translates their Markdown to roff."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

from manual import roff

HELP_MARKER = "<!-- `just docs` copies this block from the help text. -->"

# Takes a link's text and target, and returns its roff.
Linker = Callable[[str, str], str]


def parse(page: str) -> list[Node]:
    """Return the page's top-level blocks. The fence after a HELP_MARKER gets the type "help"."""
    tokens = MarkdownIt().enable("table").parse(page)
    for marker, token in pairwise(tokens):
        if marker.content.strip() == HELP_MARKER and token.type == "fence":
            marker.hidden, token.type = True, "help"
    return [node for node in Node(tokens).children if not node.hidden]


def with_help(page: str, current_help: Callable[[str], str]) -> str:
    """Return the page with each help block's text replaced by `current_help(text)`."""
    lines = page.splitlines(keepends=True)
    for node in reversed(parse(page)):
        if node.type == "help" and node.map:
            lines[node.map[0] + 1 : node.map[1] - 1] = [current_help(node.content)]
    return "".join(lines)


def split(
    nodes: list[Node], is_start: Callable[[Node], bool]
) -> tuple[list[Node], list[tuple[Node, list[Node]]]]:
    """Return the blocks before the first start, and each start with the blocks that follow it."""
    starts = [index for index, node in enumerate(nodes) if is_start(node)] + [len(nodes)]
    return nodes[: starts[0]], [(nodes[at], nodes[at + 1 : end]) for at, end in pairwise(starts)]


def outline(page: str) -> dict[str, list[Node]]:
    """Return the blocks under the page's title and under each `##` heading, by heading."""
    _, sections = split(parse(page), lambda node: node.type == "heading" and node.tag <= "h2")
    return {source(heading): blocks for heading, blocks in sections}


def source(node: Node) -> str:
    """Return the Markdown text of a heading, paragraph or table cell, on one line."""
    return " ".join(node.children[0].content.split())


def anchor(heading: str) -> str:
    """Return the URL fragment that GitHub gives to a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _unsupported(node: Node) -> ValueError:
    return ValueError(f"Markdown that has no roff here:\n{node.pretty(show_text=True)}")


def _inline(node: Node, link: Linker) -> str:
    inner = "".join(_inline(child, link) for child in node.children)
    match node.type:
        case "paragraph" | "td" | "inline":
            return inner
        case "text":
            return roff.escape(node.content)
        case "softbreak":
            return " "
        case "code_inline":
            return roff.bold(node.content)
        case "strong":
            return rf"\fB{inner}\fR"
        case "em":
            return rf"\fI{inner}\fR"
        case "link":
            return link(inner, str(node.attrs["href"]))
    raise _unsupported(node)


def _table(table: Node, link: Linker) -> Iterator[str]:
    """Write a table as a list of definitions, which fits a terminal of any width."""
    head, *rows = (row.children for part in table.children for row in part.children)
    columns = [source(cell) for cell in head]
    if len(columns) == 2:
        yield from roff.definition(*map(roff.italic, columns))
    for row in rows:
        term, *cells = (_inline(cell, link) for cell in row)
        if len(columns) > 2:
            named = zip(columns[1:], cells, strict=True)
            cells = [f"{roff.escape(column)}: {cell}" for column, cell in named]
        yield from roff.definition(term, *cells)


def to_roff(nodes: list[Node], link: Linker) -> list[str]:
    lines = []
    for node in nodes:
        match node.type:
            case "paragraph":
                lines += roff.paragraph(_inline(node, link))
            case "fence":
                lines += roff.example(node.content.splitlines())
            case "table":
                lines += _table(node, link)
            case "bullet_list" | "ordered_list":
                for item in node.children:
                    text = " ".join(_inline(child, link) for child in item.children)
                    lines += roff.item(f"{item.info}." if item.info else r"\(bu", text)
            case _:
                raise _unsupported(node)
    return lines

"""Makes the man pages. Each has a program's help, and then its page of docs/."""

import re
import sys
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

from manual import helptext, roff
from runutils.common import suite
from runutils.common.cli.options import Tool

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = [each for program in Tool.installed() for each in (program, *program.subcommands)]
PROGRAMS = [command.name for command in COMMANDS if " " not in command.name]
# The page of docs/ that describes each program. One that shares a page has a section of it.
PAGE_OF = {program: program for program in PROGRAMS} | {"nqtail": "nq", "nqterm": "nq"}
OVERVIEW_SOURCES = ("conventions", "lists")
OVERVIEW = roff.bold("runutils") + "(7)"
# The sections of a help that end a man page.
_CLOSING = ("Environment", "Examples", "Exit status")


def _reference(program: str) -> str:
    return roff.bold(program) + "(1)"


def _link(label: str, target: str) -> str:
    if "://" in target:
        return f"{label} <{roff.escape(target)}>"
    path, _, anchor = target.partition("#")
    name, heading = path.removesuffix(".md"), anchor.replace("-", " ").upper()
    if not (name in PROGRAMS or name in OVERVIEW_SOURCES):
        place = f"{roff.italic(f'docs/{path}')} in the source" if name else f"see {heading}"
        return f"{label} ({place})"
    page = OVERVIEW if name in OVERVIEW_SOURCES else _reference(name)
    if heading:
        return f"{label} (see {heading} in {page})"
    return page if label == name else f"{label} (see {page})"


def _source(node: Node) -> str:
    """The plain text of a heading or a table's heading, on one line."""
    return " ".join(node.children[0].content.replace("`", "").split())


def _inline(node: Node) -> str:
    inner = "".join(map(_inline, node.children))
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
            return _link(inner, str(node.attrs["href"]))
    raise ValueError(f"Markdown that has no roff here:\n{node.pretty(show_text=True)}")


def _table(table: Node) -> str:
    """A table as a list of definitions, which fits a terminal of any width."""
    head, *rows = (row.children for part in table.children for row in part.children)
    columns = [_source(cell) for cell in head]
    text = roff.definition(*map(roff.italic, columns)) if len(columns) == 2 else ""
    names = [f"{roff.escape(column)}: " if len(columns) > 2 else "" for column in columns[1:]]
    for term, *cells in rows:
        meanings = (name + _inline(cell) for name, cell in zip(names, cells, strict=True))
        text += roff.definition(_inline(term), *meanings)
    return text


def _section(nodes: list[Node]) -> str:
    text = ""
    for node in nodes:
        if node.type == "fence":
            text += roff.example(node.content)
        elif node.type == "table":
            text += _table(node)
        elif node.tag == "h3":
            text += roff.headed(".SS", _source(node), "")
        elif node.type in ("bullet_list", "ordered_list"):
            for item in node.children:
                marker = f"{item.info}." if item.info else r"\(bu"
                text += f".IP {marker} 3\n" + roff.filled(" ".join(map(_inline, item.children)))
        else:
            text += roff.paragraph(_inline(node))
    return re.sub(r"(?m)^(\.SS .*\n)\.PP\n", r"\1", text)  # A heading starts a paragraph itself.


def _outline(name: str) -> list[tuple[str, list[Node]]]:
    """The page's title and each `##` heading, with the blocks under it."""
    sections: list[tuple[str, list[Node]]] = []
    page = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    for node in Node(MarkdownIt().enable("table").parse(page)).children:
        if node.tag in ("h1", "h2"):
            sections.append((_source(node), []))
        else:
            sections[-1][1].append(node)
    return sections


def _from_docs(program: str) -> dict[str, str]:
    """The sections that a program's man page takes from docs/."""
    (_, opening), *parts = _outline(PAGE_OF[program])
    if PAGE_OF[program] != program:
        parts = [(title, nodes) for title, nodes in parts if program in title]
        return {title: _section(nodes) for title, nodes in parts}
    return {"Getting started": _section(opening)} | {title: _section(each) for title, each in parts}


def _program_page(program: Tool) -> str:
    sections = helptext.to_roff(program.help())
    closing = {title: sections.pop(title) for title in _CLOSING}
    for command in program.subcommands:
        parts = helptext.to_roff(command.help()).items()
        sections[command.name] = "".join(roff.headed(".SS", title, body) for title, body in parts)
    for title, body in _from_docs(program.name).items():
        group = closing if title in closing else sections
        group[title] = group.get(title, "") + body
    text = "".join((sections | closing).values()) + _reference(PAGE_OF[program.name])
    related = [
        each for each in sorted(PROGRAMS) if each != program.name and _reference(each) in text
    ]
    closing["See also"] = roff.filled(", ".join([*map(_reference, related), OVERVIEW]))
    return roff.page(program.name, 1, _summary_of(program.name), sections | closing)


def _summary_of(program: str) -> str:
    """From the first line of its main module, which reads `NAME: what it does.`"""
    first_line = (sys.modules[suite.COMMANDS[program]].__doc__ or "").partition("\n")[0]
    return first_line.removeprefix(f"{program}: ").removesuffix(".")


def _overview_page() -> str:
    sections = {}
    for (title, introduction), *parts in map(_outline, OVERVIEW_SOURCES):
        subsections = (roff.headed(".SS", heading, _section(nodes)) for heading, nodes in parts)
        sections[title] = _section(introduction) + "".join(subsections)
    sections["See also"] = roff.filled(", ".join(map(_reference, sorted(PROGRAMS))))
    return roff.page("runutils", 7, "what the runutils commands have in common", sections)


def generated() -> dict[Path, str]:
    """Each file that `just docs` writes, with its text."""
    files = {ROOT / f"man/{each.name}.1": _program_page(each) for each in Tool.installed()}
    return files | {ROOT / "man/runutils.7": _overview_page()}

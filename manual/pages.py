"""Translates the Markdown in docs/ to man pages, and refreshes the help blocks in it."""

import re
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

from manual import helptext, roff
from runutils.common import suite

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = [each for program in suite.installed() for each in (program, *program.subcommands)]
PROGRAMS = [command.name for command in COMMANDS if " " not in command.name]
OVERVIEW_SOURCES = ("conventions", "child", "lists")
OVERVIEW = roff.bold("runutils") + "(7)"
HELP_MARKER = "<!-- `just docs` copies this block from the help text. -->"
HELPS = {command.name: command.help() for command in COMMANDS}
_NAMES = "|".join(sorted(HELPS, reverse=True))  # A subcommand goes before its program.
HELP_BLOCK = re.compile(rf"(?s)({HELP_MARKER}\n```text\n)Usage: ({_NAMES})\b.*?```")


def _read(name: str) -> str:
    """A page of docs/, with its help blocks brought up to date."""
    page = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    return HELP_BLOCK.sub(lambda block: f"{block[1]}{HELPS[block[2]]}```", page)


def _program_of(name: str) -> str:
    """The program whose help, or whose subcommand's, that page of docs/ shows, if any."""
    block = (ROOT / f"docs/{name}.md").exists() and HELP_BLOCK.search(_read(name))
    return block[2].split()[0] if block else ""


def _reference(program: str) -> str:
    return roff.bold(program) + "(1)"


def _link(label: str, target: str) -> str:
    if "://" in target:
        return f"{label} <{roff.escape(target)}>"
    path, _, anchor = target.partition("#")
    name, heading = path.removesuffix(".md"), anchor.replace("-", " ").upper()
    if not (_program_of(name) or name in OVERVIEW_SOURCES):
        place = f"{roff.italic(f'docs/{path}')} in the source" if name else f"see {heading}"
        return f"{label} ({place})"
    page = OVERVIEW if name in OVERVIEW_SOURCES else _reference(_program_of(name))
    if heading:
        return f"{label} (see {heading} in {page})"
    return page if label == name else f"{label} (see {page})"


def _source(node: Node) -> str:
    """The Markdown text of a heading, paragraph or table cell, on one line."""
    return " ".join(node.children[0].content.split())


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


def _split_help(nodes: list[Node]) -> tuple[str, dict[str, str]]:
    """The roff before a help block, and the help's sections. What follows joins its description."""
    text = ""
    for at, node in enumerate(nodes):
        if node.content.strip() == HELP_MARKER:
            sections = helptext.to_roff(nodes[at + 1].content)
            sections["Description"] += _section(nodes[at + 2 :])
            return text, sections
        if node.type == "fence":
            text += roff.example(node.content)
        elif node.type == "table":
            text += _table(node)
        elif node.type in ("bullet_list", "ordered_list"):
            for item in node.children:
                marker = f"{item.info}." if item.info else r"\(bu"
                text += f".IP {marker} 3\n" + roff.filled(" ".join(map(_inline, item.children)))
        else:
            text += roff.paragraph(_inline(node))
    return text, {}


def _section(nodes: list[Node]) -> str:
    """Translate a section. The parts of a subcommand's help in it become subsections."""
    text, parts = _split_help(nodes)
    return text + "".join(roff.headed(".SS", title, body) for title, body in parts.items())


def _outline(name: str) -> list[tuple[str, list[Node]]]:
    """The page's title and each `##` heading, with the blocks under it."""
    sections: list[tuple[str, list[Node]]] = []
    for node in Node(MarkdownIt().enable("table").parse(_read(name))).children:
        if node.tag in ("h1", "h2"):
            sections.append((_source(node), []))
        else:
            sections[-1][1].append(node)
    return sections


def _program_page(program: str, further: list[str]) -> str:
    (_, introduction), *parts = (part for name in (program, *further) for part in _outline(name))
    _, sections = _split_help(introduction)
    last = {title: sections.pop(title) for title in ("Environment", "Examples", "Exit status")}
    for title, nodes in parts:
        group = last if title in last else sections
        group[title] = group.get(title, "") + _section(nodes)
    text = "".join((sections | last).values())
    related = [each for each in sorted(PROGRAMS) if each != program and _reference(each) in text]
    last["See also"] = roff.filled(", ".join([*map(_reference, related), OVERVIEW]))
    summary = _source(introduction[0]).removesuffix(".")
    return roff.page(program, 1, summary[0].lower() + summary[1:], sections | last)


def _overview_page() -> str:
    sections = {}
    for (title, introduction), *parts in map(_outline, OVERVIEW_SOURCES):
        subsections = (roff.headed(".SS", heading, _section(nodes)) for heading, nodes in parts)
        sections[title] = _section(introduction) + "".join(subsections)
    sections["See also"] = roff.filled(", ".join(map(_reference, sorted(PROGRAMS))))
    return roff.page("runutils", 7, "what the runutils commands have in common", sections)


def generated() -> dict[Path, str]:
    """Each file that `just docs` writes, with its text. A subcommand's page joins its program's."""
    names = [path.stem for path in sorted(ROOT.glob("docs/*.md")) if _program_of(path.stem)]
    files = {ROOT / f"docs/{name}.md": _read(name) for name in names}
    for program in PROGRAMS:
        further = [name for name in names if _program_of(name) == program != name]
        files[ROOT / f"man/{program}.1"] = _program_page(program, further)
    return files | {ROOT / "man/runutils.7": _overview_page()}

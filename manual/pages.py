"""What each generated file holds."""

from pathlib import Path

from common import suite
from common.cli import tool
from manual import helptext, markdown, roff

ROOT = Path(tool.ROOT)
COMMANDS = [each for program in suite.installed() for each in (program, *program.subcommands)]
PROGRAMS = [command.name for command in COMMANDS if " " not in command.name]
OVERVIEW_SOURCES = ("conventions", "child")
CLOSING_SECTIONS = ("Environment", "Examples", "Exit status")


def _source(name: str) -> str:
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def _helps(program: str) -> list[str]:
    """The program's own, and then those of its subcommands."""
    return [command.help() for command in COMMANDS if command.name.split()[0] == program]


class Links:
    """Turns a page's links into words that lead there, and remembers the programs they name."""

    def __init__(self) -> None:
        self.programs: set[str] = set()

    def __call__(self, label: str, target: str) -> str:
        if "://" in target:
            return f"{label} <{roff.escape(target)}>"
        path, _, anchor = target.partition("#")
        name = path.removesuffix(".md")
        heading = anchor.replace("-", " ").upper()
        if name in PROGRAMS:
            self.programs.add(name)
            page = roff.reference(name, 1)
        elif name in OVERVIEW_SOURCES:
            page = roff.reference("runutils", 7)
        elif name:
            return f"{label} ({roff.italic(f'docs/{path}')} in the source)"
        else:
            return f"{label} (see {heading})"
        if heading:
            return f"{label} (see {heading} in {page})"
        return page if label == name else f"{label} (see {page})"


def _references(programs: set[str]) -> list[str]:
    return [roff.reference(program, 1) for program in sorted(programs)]


def _with_subcommand(text: str, links: Links) -> list[str]:
    """A section of a page, where a help block may stand for a subcommand."""
    before, *rest = markdown.HELP_BLOCK.split(text)
    lines = markdown.to_roff(before, links)
    for help_text, after in zip(rest[::2], rest[1::2], strict=True):
        parts = helptext.to_roff(help_text)
        parts["Description"] += markdown.to_roff(after, links)
        for title, body in parts.items():
            lines += roff.subsection(title, body)
    return lines


def _program_page(program: str, source: str) -> str:
    links = Links()
    _, introduction, own_sections = markdown.outline(source)
    summary, help_text, more = markdown.HELP_BLOCK.split(introduction + "\n")
    sections = helptext.to_roff(help_text)
    sections["Description"] += markdown.to_roff(more, links)
    closing = {title: sections.pop(title) for title in CLOSING_SECTIONS}
    for title, text in own_sections.items():
        home = closing[title] if title in closing else sections.setdefault(title, [])
        home += _with_subcommand(text, links)
    related = [*_references(links.programs - {program}), roff.reference("runutils", 7)]
    closing["See also"] = roff.paragraph(", ".join(related))
    summary = " ".join(summary.split()).removesuffix(".")
    return roff.page(program, 1, summary[0].lower() + summary[1:], sections | closing)


def _overview_page() -> str:
    links = Links()
    sections = {}
    for name in OVERVIEW_SOURCES:
        title, introduction, parts = markdown.outline(_source(name))
        sections[title] = markdown.to_roff(introduction, links)
        for heading, text in parts.items():
            sections[title] += roff.subsection(heading, markdown.to_roff(text, links))
    sections["See also"] = roff.paragraph(", ".join(_references(set(PROGRAMS))))
    return roff.page("runutils", 7, "what the runutils commands have in common", sections)


def generated() -> dict[Path, str]:
    """Each file that `just docs` writes, with its text."""
    files = {ROOT / "man" / "runutils.7": _overview_page()}
    for program in PROGRAMS:
        source = markdown.with_help(_source(program), _helps(program))
        files[ROOT / "docs" / f"{program}.md"] = source
        files[ROOT / "man" / f"{program}.1"] = _program_page(program, source)
    return files

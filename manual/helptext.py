"""A help text's sections, and their translation to roff."""

import re

from common.cli.helptext import help_entries
from manual import roff

_ROW = re.compile(r"  (\S.*?)  +(.*)")
_FLAG = re.compile(r"(?<![\w-])(--?[A-Za-z][\w-]*)")


def titled_sections(text: str) -> dict[str, list[str]]:
    """The lines under each `Title:`, which follow the usage and the description."""
    blocks = (block.splitlines() for block in text.split("\n\n")[2:])
    return {title.removesuffix(":"): lines for title, *lines in blocks}


def rows(lines: list[str]) -> list[tuple[str, str]]:
    """Each term with its meaning. A line that is only a sentence has an empty term."""
    found: list[tuple[str, str]] = []
    for line in lines:
        if line.startswith("   "):
            term, meaning = found.pop()
            found.append((term, f"{meaning} {line.strip()}"))
        elif row := _ROW.fullmatch(line):
            found.append((row[1], row[2]))
        else:
            found.append(("", line.strip()))
    return found


def _prose(text: str) -> str:
    parts = enumerate(_FLAG.split(text))
    return "".join(roff.bold(part) if index % 2 else roff.escape(part) for index, part in parts)


def _synopsis(usage: str) -> list[str]:
    forms = (line.removeprefix("Usage:").strip() for line in usage.splitlines())
    # A remark beside a form points to more help, which the page already holds.
    return roff.separate_lines(roff.syntax(form.partition("  (")[0]) for form in forms)


def _options(section: list[str]) -> list[str]:
    lines = []
    for entry in help_entries("\n".join(["Options:", *section, ""])):
        term = ", ".join(map(roff.bold, entry.spellings))
        if entry.value:
            term += f" {roff.italic(entry.value)}"
        lines += roff.definition(term, _prose(entry.description))
    return lines


def _definitions(lines: list[str]) -> list[str]:
    result = []
    for term, meaning in rows(lines):
        markup = _prose(meaning)
        result += roff.definition(roff.bold(term), markup) if term else roff.paragraph(markup)
    return result


def to_roff(text: str) -> dict[str, list[str]]:
    """Return the roff of each of the help's sections, by title and in order."""
    usage, description, _ = text.split("\n\n", 2)
    sections = {"Synopsis": _synopsis(usage), "Description": roff.paragraph(_prose(description))}
    for title, lines in titled_sections(text).items():
        if title.lower().endswith("options"):
            sections[title] = _options(lines)
        elif title == "Examples":
            sections[title] = roff.example([line.removeprefix("  ") for line in lines])
        else:
            sections[title] = _definitions(lines)
    return sections

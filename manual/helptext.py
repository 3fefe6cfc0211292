"""A help text's sections, and their translation to roff."""

import re
import textwrap

from manual import roff
from runutils.common.cli.helptext import HelpEntry, help_entries


def titled_sections(text: str) -> dict[str, str]:
    """The lines under each `Title:`, which follow the usage and the description."""
    return dict(re.findall(r"^(\w.*):\n((?: .*\n)+)", text, re.MULTILINE))


def rows(section: str) -> list[tuple[str, str]]:
    """Each term with its meaning. A line that is only a sentence has an empty term."""
    unwrapped = re.sub(r"\n {3,}", " ", section)
    return re.findall(r"^  (?:(\S.*?)  +)?(.*)", unwrapped, re.MULTILINE)


def _prose(text: str) -> str:
    parts = enumerate(re.split(r"(?<![\w-])(--?[A-Za-z][\w-]*)", text))
    return "".join(roff.bold(part) if index % 2 else roff.escape(part) for index, part in parts)


def _syntax(word: re.Match[str]) -> str:
    """What is typed as it stands in bold, and placeholders in italics."""
    style = roff.italic if word[0].isalpha() and word[0].isupper() else roff.bold
    return style(word[0]) if word[1] else roff.escape(word[0])


def _option(entry: HelpEntry) -> str:
    value = f" {roff.italic(entry.value)}" if entry.value else ""
    term = ", ".join(map(roff.bold, entry.spellings)) + value
    return roff.definition(term, _prose(entry.description))


def _row(term: str, meaning: str) -> str:
    markup = _prose(meaning)
    return roff.definition(roff.bold(term), markup) if term else roff.paragraph(markup)


def to_roff(text: str) -> dict[str, str]:
    """Return the roff of each of the help's sections, by title and in order."""
    usage, description, rest = text.removeprefix("Usage:").split("\n\n", 2)
    # A remark beside a form points to more help, which the page already holds.
    forms = (line.strip().partition("  (")[0] for line in usage.splitlines())
    synopsis = roff.filled(*(re.sub(r"([\w-]+)|.", _syntax, form) for form in forms))
    sections = {"Synopsis": synopsis, "Description": roff.paragraph(_prose(description))}
    for title, body in titled_sections(rest).items():
        if title.lower().endswith("options"):
            sections[title] = "".join(map(_option, help_entries(f"{title}:\n{body}")))
        elif title == "Examples":
            sections[title] = roff.example(textwrap.dedent(body))
        else:
            sections[title] = "".join(_row(*row) for row in rows(body))
    return sections

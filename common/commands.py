"""The suite's commands, with their option tables and help, for completions and the manual."""

import os
import re
from typing import NamedTuple

from common import ROOT
from common.cli.options import STANDARD, Option
from common.process import stacks

_ENTRY = re.compile(r" {2,6}((?:-[\w-]+, )*-[\w-]+)(?: ([A-Z]+))? +(.*)")


class HelpEntry(NamedTuple):
    spellings: list[str]
    value: str
    description: str


class Command(NamedTuple):
    """`name` is as typed, so a subcommand's has two words. `help_file` is relative to ROOT."""

    name: str
    module: str
    help_file: str
    table: str = "OPTIONS"

    def options(self) -> list[Option]:
        return [*getattr(stacks.load(self.module), self.table), *STANDARD]

    def help(self) -> str:
        with open(f"{ROOT}/{self.help_file}", encoding="utf-8") as file:
            return file.read()


COMMANDS = (
    Command("lq", "lq.main", "lq/help.txt"),
    Command("lq work", "lq.main", "lq/work-help.txt", "WORK_OPTIONS"),
    Command("memoize", "memoize.main", "memoize/help.txt"),
    Command("nq", "nq.options", "nq/help.txt"),
    Command("nqtail", "nqtail.main", "nqtail/help.txt"),
    Command("nqterm", "nq.term", "nq/nqterm-help.txt"),
    Command("once", "once.main", "once/help.txt"),
    Command("prefix", "prefix.main", "prefix/help.txt"),
    Command("ratelimit", "ratelimit.main", "ratelimit/help.txt"),
    Command("retry", "retry.main", "retry/help.txt"),
    Command("spew", "spew.main", "spew/help.txt"),
    Command("sqlock", "sqlock.settings", "sqlock/help.txt"),
    Command("watchdog", "watchdog.main", "watchdog/help.txt"),
)


def installed() -> list[Command]:
    """Those of this installation: a tool installed alone has no others beside it."""
    return [command for command in COMMANDS if os.path.exists(f"{ROOT}/{command.help_file}")]


def help_entries(text: str) -> list[HelpEntry]:
    """Read the Options section of a help text, joining each description into one line."""
    section = text.partition("\nOptions:\n")[2].partition("\n\n")[0]
    entries: list[HelpEntry] = []
    for line in section.splitlines():
        if match := _ENTRY.fullmatch(line):
            entries.append(HelpEntry(match[1].split(", "), match[2] or "", match[3]))
        else:
            last = entries.pop()
            entries.append(last._replace(description=f"{last.description} {line.strip()}"))
    return entries

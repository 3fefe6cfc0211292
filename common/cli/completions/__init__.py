"""Tab completion: a shell's own code from beside this file, then our option tables as calls to it.

Each shell reads the line as common.options does, guided by two kinds of call:

    _runutils_option COMMAND TAKES DESCRIPTION SPELLING...
    _runutils_command COMMAND OPERANDS

TAKES is `flag`, `mode OPERANDS` for a flag that changes the operands, or what the value is:
`files`, `directories`, `variables`, `commands`, `words WORD...` or, with commas, `list WORD...`.
OPERANDS is `command`, `jobs`, `queue` (one word, and then a command), `words` (none to offer),
`nothing` or `subcommand`. A subcommand is a COMMAND of two words, and is offered after the first.
"""

import shlex
import signal
from collections.abc import Iterator

from runutils.common.cli.helptext import help_entries
from runutils.common.cli.options import COMPLETIONS, ROOT, Option, Tool

_SIGNALS = [known.name.removeprefix("SIG") for known in signal.Signals]
_VALUES = {
    "CMD": "commands",
    "DIR": "directories",
    "FILE": "files",
    "NAME": "variables",
    "PATH": "files",
    "SIGNAL": " ".join(["list", *_SIGNALS]),
}


def script(shell: str, programs: list[Tool]) -> str:
    if shell not in COMPLETIONS.choices.split():
        raise ValueError("expected bash, zsh or fish")
    with open(f"{ROOT}/common/cli/completions/complete.{shell}", encoding="utf-8") as file:
        code = file.read()
    tools = (tool for program in programs for tool in (program, *program.subcommands))
    calls = (call for tool in tools for call in _calls(tool))
    return code + "\n" + "".join(f"{shlex.join(call)}\n" for call in calls)


def _calls(tool: Tool) -> Iterator[list[str]]:
    entries = help_entries(tool.help())
    descriptions = {word: entry.description for entry in entries for word in entry.spellings}
    for option in tool.all_options:
        description = descriptions.get(option.name, "")
        yield ["_runutils_option", tool.name, _takes(option), description, *option.spellings]
    yield ["_runutils_command", tool.name, tool.operands]


def _takes(option: Option) -> str:
    if option.value:
        return _VALUES.get(option.value, f"words {option.choices}")
    return f"mode {option.operands}" if option.operands else "flag"

"""Tab completion: a shell's own code from beside this file, then our option tables as calls to it.

Each shell reads the line as common.options does, guided by two kinds of call:

    _runutils_option COMMAND TAKES DESCRIPTION SPELLING...
    _runutils_command COMMAND OPERANDS

TAKES is `flag`, `mode OPERANDS` for a flag that changes the operands, or what the value is:
`files`, `directories`, `variables`, `commands`, `words WORD...` or, with commas, `list WORD...`.
OPERANDS is `command`, `jobs`, `queue` (one word, and then a command), `subcommand` or `nothing`.
"""

import shlex
import signal
from collections.abc import Iterator

from common import ROOT, commands
from common.cli.options import COMPLETIONS, Option

_OPERANDS = {"lq": "subcommand", "lq work": "queue", "nqtail": "jobs"}
_MODES = {
    "nq --wait": "jobs",
    "nq --test": "jobs",
    "nq --kill": "jobs",
    "nq --list": "nothing",
    "nq --clean": "nothing",
}
_SIGNALS = [known.name.removeprefix("SIG") for known in signal.Signals]
_VALUES = {
    "CMD": "commands",
    "DIR": "directories",
    "FILE": "files",
    "NAME": "variables",
    "PATH": "files",
    "SIGNAL": " ".join(["list", *_SIGNALS]),
}


def script(shell: str) -> str:
    if shell not in COMPLETIONS.choices.split():
        raise ValueError("expected bash, zsh or fish")
    with open(f"{ROOT}/common/cli/completions/complete.{shell}", encoding="utf-8") as file:
        code = file.read()
    calls = (call for command in commands.installed() for call in _calls(command))
    return code + "\n" + "".join(f"{shlex.join(call)}\n" for call in calls)


def _calls(command: commands.Command) -> Iterator[list[str]]:
    entries = commands.help_entries(command.help())
    descriptions = {word: entry.description for entry in entries for word in entry.spellings}
    for option in command.options():
        takes = _takes(command.name, option)
        description = descriptions.get(option.name, "")
        yield ["_runutils_option", command.name, takes, description, *option.spellings]
    yield ["_runutils_command", command.name, _OPERANDS.get(command.name, "command")]


def _takes(command: str, option: Option) -> str:
    if option.value:
        return _VALUES.get(option.value, f"words {option.choices}")
    operands = _MODES.get(f"{command} {option.name}")
    return f"mode {operands}" if operands else "flag"

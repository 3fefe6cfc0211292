"""Which words of a command name its programs, as `retry -n 3 nice sh build.sh` names four."""

import os

from runutils.common import suite
from runutils.common.cli import exits
from runutils.common.cli.options import Tool
from runutils.common.process import programs

# Other people's programs that run the rest of their command line.
_LAUNCHERS = ("env", "nice", "ionice", "nohup", "setsid", "stdbuf", "time", "timeout", "xargs")
# Programs whose first operand is a script. A version may follow the name, as in python3.12.
_INTERPRETERS = ("sh", "bash", "dash", "ksh", "zsh", "python", "perl", "ruby", "node", "php")
# Their options whose value is the next word.
_OPTIONS_WITH_VALUE = ("-W", "-X", "-r", "--require")


def program_words(words: list[str]) -> list[str]:
    """Each program's word. Our own wrappers are left out, as they do not make the output.

    The script of an interpreter is given as a path with a slash, as it is not sought on PATH.
    """
    found = []
    while words:
        name = os.path.basename(words[0])
        if not _is_ours(words[0]):
            found.append(words[0])
        if name.rstrip("0123456789.") in _INTERPRETERS:
            return found + _script_in(words[1:])
        words = _command_of(name, words[1:])
    return found


def _is_ours(word: str) -> bool:
    path = programs.find_or_none(word)
    return path is not None and bool(programs.tool_at(path))


def _command_of(name: str, arguments: list[str]) -> list[str]:
    """The command that a program of that name would run, if any."""
    if tool := Tool.load(name):
        try:
            return tool.parse(arguments)[1].operands if tool.wraps else []
        except exits.Failure:
            return []
    if name in _LAUNCHERS or name in suite.COMMANDS:
        for at, word in enumerate(arguments):
            if programs.find_or_none(word):
                return arguments[at:]
    return []


def _script_in(arguments: list[str]) -> list[str]:
    """The script among an interpreter's arguments, as a list of one or none."""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if word in ("-", "-c", "-m"):
            break
        follows_shell_option = before.startswith("-") and before.endswith("o")  # -euo pipefail
        is_value = before in _OPTIONS_WITH_VALUE or follows_shell_option
        if not (word.startswith("-") or is_value):
            is_script = os.path.isfile(word) and not word.startswith("/dev/")
            return [word if "/" in word else f"./{word}"] if is_script else []
    return []

"""The commands within a command: what ssh, `su -c`, a shell's script and the like go on to run.

Each placeholder is first replaced by a mark, which is then followed through every round of parsing.
Nothing here changes a command. It only tells where a line will land, for others to refuse it.
"""

import os
import re
import shutil
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from runutils.common import suite
from runutils.common.jobs import shell, shellwords

# Programs that drop our environment on the way to their command.
CLEANERS = {"env", "sudo", "doas", "docker", "podman", "kubectl"}
# Words after which a later word may be a command, with a `--` of its own.
WRAPPERS = {*CLEANERS, *suite.COMMANDS, "nice", "ionice", "nohup", "setsid", "stdbuf", "time"}
WRAPPERS |= {"timeout", "flock", "xargs", "chrt", "taskset", "setpriv", "ssh", "exec", "run"}
FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}
# Whatever else may stand before ssh.
_LEADERS = WRAPPERS | {"sshpass", "command", "chronic", "unshare", "runuser", "systemd-run"}
_LEADERS |= {"if", "then", "elif", "else", "while", "until", "do", "!", "{", "find", "busybox"}
_SHELLS = {*shell.NAMES, "fish", "csh", "tcsh", "rbash", "yash", "posh", "$SHELL", "${SHELL}"}
_SSH_OPTION_WITH_VALUE = re.compile(r"-[^BbcDEeFIiJLlmOoPpQRSWw]*[BbcDEeFIiJLlmOoPpQRSWw]")
_WITH_COMMAND_OPTION = ("su", "runuser", "sg", "script", "fish")
_COMMAND_OPTION = re.compile(r"-[a-z]*c|--command|--session-command")


class Script(NamedTuple):
    """Text that a program has a shell parse."""

    program: str
    text: str
    parameters: tuple[str, ...] = ()  # From $0 on.
    position: int | None = None  # Among the command's words, if it is one of them.


class Landing(NamedTuple):
    """A placeholder whose value `program` has parsed, within that quote or none."""

    placeholder: str
    program: str
    quote: str | None


class Survey:
    """All `commands`, with marks in their words, and the `landings` of the placeholders."""

    def __init__(self, words: list[str], placeholder: re.Pattern[str], protected: set[int]) -> None:
        """`protected` has the positions of the scripts that get variables instead of values."""
        self.commands: list[list[str]] = []
        self.landings: list[Landing] = []
        marked = [placeholder.sub(lambda found: shellwords.mark(found[0]), word) for word in words]
        self._visit(marked, protected)

    def _visit(self, words: list[str], protected: set[int]) -> None:
        self.commands.append(words)
        for script in _scripts_of(words):
            if shellwords.is_mark(script.text):
                continue  # The line is meant as a command.
            parsed = shellwords.Parsed(script.text, script.parameters)
            if script.position not in protected:
                self.landings += [
                    Landing(each, script.program, quote) for each, quote in parsed.marks
                ]
            for command in parsed.commands:
                self._visit(command, set())


def _scripts_of(words: list[str]) -> Iterator[Script]:
    for at, word in enumerate(words):
        name, rest = os.path.basename(word), words[at + 1 :]
        if name in ("ssh", "eval", "watch") and _is_program(words, at):
            yield Script(name, " ".join(_joined_arguments(name, rest)))
            return
        if name in _SHELLS:
            position, is_inline = shell.find_script(words, at)
            if is_inline and position < len(words):
                yield Script(name, words[position], tuple(words[position + 1 :]), position)
                return
        for text in _command_options(name, rest):
            # In `su -s /bin/sh -c`, it passes for that shell's script, and gets variables.
            yield Script(name, text, position=words.index(text) if text in words else None)
        for position in hook_positions(words, at):
            yield Script(name, re.sub(r"\A--[\w-]+=", "", words[position]), position=position)


def hook_positions(words: list[str], at: int) -> Iterator[int]:
    """Where the hooks stand, if the word at that position is a wrapper of ours that has some."""
    for option in suite.HOOKS.get(os.path.basename(words[at]), ()):
        for position, (before, word) in enumerate(pairwise(words[at:]), at + 1):
            if before == option or word.startswith(f"{option}="):
                yield position


def _is_program(words: list[str], at: int) -> bool:
    """Whether the word is run, unlike the ssh of `echo ssh` and `nice rsync -e ssh`."""
    if at == 0 or words[at - 1] in FIND_ACTIONS:
        return True
    if os.path.basename(words[0]) not in _LEADERS and "=" not in words[0]:
        return False
    for before, word in pairwise(words[:at]):
        # In `sudo -u git ssh`, git is only an option's value.
        may_be_value = _is_option(before) and not _is_option(words[at - 1])
        is_other = os.path.basename(word) not in _LEADERS and "\0" not in word
        if is_other and not may_be_value and shutil.which(word):
            return False
    return True


def _is_option(word: str) -> bool:
    return word.startswith("-") and word != "--"


def _joined_arguments(name: str, arguments: list[str]) -> list[str]:
    """Those that ssh, watch or eval joins into a script."""
    if name == "ssh":  # Options may stand on both sides of the host.
        from_host = _after_options(arguments, _SSH_OPTION_WITH_VALUE)
        return _after_options(from_host[1:], _SSH_OPTION_WITH_VALUE)
    if name == "watch":
        command = _after_options(arguments, re.compile(r"-[a-z]*[nq]|--interval|--equexit"))
        options = arguments[: len(arguments) - len(command)]
        return [] if "-x" in options or "--exec" in options else command
    return arguments


def _after_options(words: list[str], takes_value: re.Pattern[str]) -> list[str]:
    while words and words[0].startswith("-"):
        words = words[2:] if takes_value.fullmatch(words[0]) else words[1:]
    return words


def _command_options(name: str, arguments: list[str]) -> Iterator[str]:
    """The values of the program's own -c, which is not that of `flock FILE wc -c`."""
    if name == "flock":
        takes_value = re.compile(r"-[a-z]*[wE]|--timeout|--wait|--conflict-exit-code")
        arguments = _after_options(arguments, takes_value)[1:3]
    elif name not in _WITH_COMMAND_OPTION:
        return
    elif name == "runuser" and {"-u", "--user"} & set(arguments):
        return  # In this form it runs the command with no shell.
    for before, word in pairwise(["", *arguments]):
        if _COMMAND_OPTION.fullmatch(before):
            yield word
            return
        if attached := re.match(r"--command=|--session-command=|-c(?=.)", word):
            yield word[attached.end() :]
            return

"""From a line to a command. The line stays text: it becomes neither shell code nor an option."""

import json
import os
import re
import shutil
from collections.abc import Callable
from itertools import pairwise

from runutils.common import suite
from runutils.common.cli import exits
from runutils.common.jobs import shell
from runutils.common.jobs.lists import column_key
from runutils.common.process.programs import CannotStart

# Programs that drop our environment on the way to their command.
_CLEANERS = {"env", "sudo", "doas", "docker", "podman", "kubectl"}
# Words after which a later word may be a command, with a `--` of its own.
_WRAPPERS = {*_CLEANERS, *suite.COMMANDS, "nice", "ionice", "nohup", "setsid", "stdbuf", "time"}
_WRAPPERS |= {"timeout", "flock", "xargs", "chrt", "taskset", "setpriv", "ssh", "exec", "run"}
_PARTS: dict[str, Callable[[str], str]] = {
    "{.}": lambda line: re.sub(r"\.[^/.]*\Z", "", line),
    "{/}": lambda line: line.rpartition("/")[2],
    "{//}": lambda line: os.path.dirname(line.rstrip("/") or line) or ".",
    "{/.}": lambda line: _PARTS["{.}"](_PARTS["{/}"](line)),
}
# Doubled braces are Go's.
_PART = r"\{\}|(?<!\{)\{(?:\.|/|//|/\.)\}|\{(?:\.|/|//|/\.)\}(?!\})"
# After $ it is the shell's, and after % curl's. Code in braces has a symbol, or a blank first.
_COLUMN = r"\{\}|(?<![$%{])\{(?!\d+\})\w(?:[\w -]*\w)?\}"
_NUMBER = re.compile(r"-?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)


class Refused(CannotStart):
    """This line cannot be given to the command, though others can."""


def column_names(words: list[str]) -> list[str]:
    """The names in braces that can only be meant for columns."""
    return [found[1:-1] for word in words for found in re.findall(_COLUMN, word)]


class Template:
    def __init__(
        self, words: list[str], marker: str = "", columns: list[str] | None = None
    ) -> None:
        """`marker` alone stands for the line. With `columns`, a line is a JSON object of them."""
        self._is_table = columns is not None
        pattern = re.escape(marker) if marker else _PART
        if columns is not None:
            names = "|".join(r"\s+".join(map(re.escape, name.split())) for name in columns if name)
            pattern = rf"(?<![${{])(?i:\{{(?:{names})\}})"
        self._placeholder = re.compile(pattern)
        self._parts = {} if marker else _PARTS
        if not any(map(self._placeholder.search, words)):
            words = [*words, marker or "{}"]
        self.words = words
        self.placeholders = [each for word in words for each in self._placeholder.findall(word)]
        self.names_program = bool(self._placeholder.search(words[0]))
        self._names = [os.path.basename(word) for word in words]
        # The variable for each placeholder in a script, and those that a script calculates with.
        self._variables: dict[str, str] = {}
        self._numbers: set[str] = set()
        # By position: each script as it is run, and the words before which the variables are set.
        self._scripts: dict[int, str] = {}
        self._assigned_at: set[int] = set()
        # From here on, words are operands of a shell's script.
        self._operands_at = len(words)
        for at in range(len(words)):
            self._find_scripts(at)

    def _find_scripts(self, at: int) -> None:
        """Those of the word at that position, if it is a shell or a wrapper with hooks."""
        words, earlier = self.words, set(self._names[:at])
        for later, (before, word) in enumerate(pairwise(words[at:]), at + 1):
            for option in suite.HOOKS.get(self._names[at], ()):
                if before == option or word.startswith(f"{option}="):
                    self._add_script(later, at)
        if self._names[at] in shell.NAMES:
            script, is_inline = shell.find_script(words, at)
            if is_inline and script < len(words):
                self._add_script(script, at)
            if not at or is_inline or earlier & _WRAPPERS:
                self._operands_at = min(self._operands_at, script + 1)

    def _add_script(self, at: int, program: int) -> None:
        script, earlier = self.words[at], set(self._names[:program])
        is_a_line = self._placeholder.fullmatch(script) and script not in self._parts
        if self._placeholder.search(script) and not is_a_line:
            self._scripts[at] = shell.replace(script, self._placeholder, self._reference)
            # ssh gives its arguments to a shell, so no value may stand among them.
            self._assigned_at.add(program if earlier & _CLEANERS and "ssh" not in earlier else 0)

    def _reference(self, placeholder: str, is_arithmetic: bool) -> str:
        """It fails, and is not empty, if some program on the way has dropped the variable."""
        name = self._variables.setdefault(placeholder, f"RUNUTILS_{len(self._variables) + 1}")
        if is_arithmetic:
            self._numbers.add(placeholder)  # bash would run what any other text holds.
        return f"${{{name}?}}"

    def _values(self, line: str) -> Callable[[str], str]:
        if self._is_table:
            cells: dict[str, str] = json.loads(line)
            return lambda placeholder: cells[column_key(placeholder[1:-1])]
        return lambda placeholder: self._parts.get(placeholder, str)(line)

    def fill(self, line: str) -> list[str]:
        value, command = self._values(line), []
        for at, word in enumerate(self.words):
            if at in self._assigned_at:
                command.append("/usr/bin/env")
                command += [f"{name}={value(each)}" for each, name in self._variables.items()]
            command.append(
                self._scripts.get(at) or self._placeholder.sub(lambda each: value(each[0]), word)
            )
        return command

    def check(self, line: str) -> None:
        """Raise Refused if the line would be more than text to the command."""
        value = self._values(line)
        for text in map(value, self._numbers):
            if not _NUMBER.fullmatch(text.strip()):
                message = f"not run, as the script calculates with it and it is no number: '{text}'"
                raise Refused(message, exits.FAILED)
        for at, word in enumerate(self.words[: self._operands_at]):
            if at in self._scripts or not (first := self._placeholder.match(word)):
                continue
            text = self._placeholder.sub(lambda each: value(each[0]), word)
            is_option = text.startswith("-") and not _NUMBER.fullmatch(value(first[0]))
            if is_option and not self._follows_dashes(at):
                message = f"not run, as it would be read as an option: '{text}' (put -- before it)"
                raise Refused(message, exits.FAILED)

    def _follows_dashes(self, at: int) -> bool:
        """Whether a `--` has ended the options of the command, and not only those of a wrapper."""
        if "--" not in self.words[:at]:
            return False
        dashes = at - 1 - self.words[:at][::-1].index("--")
        is_wrapped = not _WRAPPERS.isdisjoint(self._names[:dashes])
        return not (is_wrapped and any(map(shutil.which, self.words[dashes + 1 : at])))

"""From a line to a command. The line stays text: it becomes neither shell code nor an option."""

import json
import os
import re
import shutil
from collections.abc import Callable
from functools import cached_property

from runutils.common.cli import exits
from runutils.common.jobs import shell
from runutils.common.jobs.commands import CLEANERS, WRAPPERS, Landing, Survey, hook_positions
from runutils.common.jobs.lists import column_key
from runutils.common.process.programs import CannotStart

_PARTS: dict[str, Callable[[str], str]] = {
    "{.}": lambda line: re.sub(r"\.[^/.]*\Z", "", line),
    "{/}": lambda line: line.rpartition("/")[2],
    "{//}": lambda line: os.path.dirname(line.rstrip("/") or line) or ".",
    "{/.}": lambda line: _PARTS["{.}"](_PARTS["{/}"](line)),
}
# Doubled braces are Go's.
_PART = r"\{\}|(?<!\{)\{(?:\.|/|//|/\.)\}|\{(?:\.|/|//|/\.)\}(?!\})"
_NUMBER = re.compile(r"-?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
# What a shell takes for more than text, within each kind of quote. fish has escapes within both.
_SPECIAL = {
    None: re.compile(r"""[ \t\n|&;<>()$`\\"'*?\[{]|\A[#~]"""),
    "'": re.compile(r"['\\]"),
    '"': re.compile(r'["$`\\]'),
}
_SAFE_FORMS = {
    "ssh": r"""sh -c 'printf "%s\n" {} | ssh HOST "read -r x; COMMAND \"\$x\""'""",
    "flock": "flock FILE sh -c 'COMMAND {}'",
    "su": """su USER -c 'COMMAND "$1"' -- sh {}""",
    "fish": "fish -c 'COMMAND $argv' {}",
    "eval": "COMMAND {}, without eval",
    "watch": "watch -x COMMAND {}",
}


class Refused(CannotStart):
    """This line cannot be given to the command, though others can."""


class Template:
    def __init__(
        self, words: list[str], marker: str = "", columns: list[str] | None = None
    ) -> None:
        """`marker` alone stands for the line. With `columns`, a line is a JSON object of them."""
        self.marker = marker
        self._is_table = columns is not None
        pattern = re.escape(marker) if marker else _PART
        if columns is not None:
            names = "|".join(r"\s+".join(map(re.escape, name.split())) for name in columns if name)
            pattern = rf"(?<![${{])(?i:\{{(?:{names})\}})"
        self._placeholder = re.compile(pattern)
        self._parts = {} if marker else _PARTS
        if not any(map(self._placeholder.search, words)):
            line = marker or "{}"
            # The first word after a script is its $0.
            words = [*words, line, line] if _ends_in_script_for_1(words) else [*words, line]
        self.words = words
        self.placeholders = [each for word in words for each in self._placeholder.findall(word)]
        self._filled_at = {at for at, word in enumerate(words) if self._placeholder.search(word)}
        self.names_program = 0 in self._filled_at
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
        for hook in hook_positions(words, at):
            self._add_script(hook, at)
        if self._names[at] in shell.NAMES:
            script, is_inline = shell.find_script(words, at)
            if is_inline and script < len(words):
                self._add_script(script, at)
            if not at or is_inline or earlier & WRAPPERS:
                self._operands_at = min(self._operands_at, script + 1)

    def _add_script(self, at: int, program: int) -> None:
        script, earlier = self.words[at], set(self._names[:program])
        is_a_line = self._placeholder.fullmatch(script) and script not in self._parts
        if self._placeholder.search(script) and not is_a_line:
            self._scripts[at] = shell.replace(script, self._placeholder, self._reference)
            # ssh gives its arguments to a shell, so no value may stand among them.
            self._assigned_at.add(program if earlier & CLEANERS and "ssh" not in earlier else 0)

    def _reference(self, placeholder: str, is_arithmetic: bool) -> str:
        """It fails, and is not empty, if some program on the way has dropped the variable."""
        name = self._variables.setdefault(placeholder, f"RUNUTILS_{len(self._variables) + 1}")
        if is_arithmetic:
            self._numbers.add(placeholder)  # bash would run what any other text holds.
        return f"${{{name}?}}"

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.words, self._placeholder, protected=set(self._scripts))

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
            if at in self._scripts:
                command.append(self._scripts[at])
            elif at in self._filled_at:
                command.append(self._placeholder.sub(lambda each: value(each[0]), word))
            else:
                command.append(word)
        return command

    def check(self, line: str) -> None:
        """Raise Refused if the line would be more than text to the command."""
        value = self._values(line)
        for text in map(value, self._numbers):
            if not _NUMBER.fullmatch(text.strip()):
                message = f"not run, as the script calculates with it and it is no number: '{text}'"
                raise Refused(message, exits.FAILED)
        for landing in self.survey.landings:
            if _SPECIAL[landing.quote].search(text := value(landing.placeholder)):
                cause = f"not run, as {landing.program} would have it parsed again"
                raise Refused(
                    f"{cause}: '{text}' (write {_safe_form(landing, text)})", exits.FAILED
                )
        for at in self._filled_at:
            word = self.words[at]
            if at >= self._operands_at or at in self._scripts:
                continue
            if not (first := self._placeholder.match(word)):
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
        is_wrapped = not WRAPPERS.isdisjoint(self._names[:dashes])
        return not (is_wrapped and any(map(shutil.which, self.words[dashes + 1 : at])))


def _ends_in_script_for_1(words: list[str]) -> bool:
    """Whether the last word is a shell's script that reads $1, and would not get a line twice."""
    if not re.search(r"\$(\{#?)?1", words[-1]) or re.search(r"\$\{?[@*]", words[-1]):
        return False
    shells = (at for at, word in enumerate(words) if os.path.basename(word) in shell.NAMES)
    return any(shell.find_script(words, at) == (len(words) - 1, True) for at in shells)


def _safe_form(landing: Landing, text: str) -> str:
    """A command that gives the program that text as it is."""
    if landing.program == "ssh" and not landing.quote and not _SPECIAL["'"].search(text):
        form = """ssh HOST "COMMAND '{}'\""""
    else:
        form = _SAFE_FORMS.get(landing.program, """sh -c 'COMMAND "$1"' sh {}""")
    return form.replace("{}", landing.placeholder)

"""Declaring a command and parsing its line. argparse would take longer to import than we run."""

import os
import sys

from runutils.common import suite
from runutils.common.cli.exits import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    Value = TypeVar("Value")
    Default = TypeVar("Default")

# The directory of the package `runutils`, which holds `common` and the tools.
ROOT = __file__.rsplit("/", 3)[0]
_COMMAND_STARTS_AT = {"command": 1, "queue": 2}
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Option:
    """`Option("-n --max", "N")` takes a value, which `"[N]"` makes optional; the rest are flags.

    Settings are looked up by `name`, the first long spelling. `choices` is for completions. A flag
    with `operands` changes what the words after the options are. `needs` names other options, of
    which one must be given with this one.
    """

    def __init__(
        self,
        spellings: str,
        value: str = "",
        env: str = "",
        choices: str = "",
        operands: str = "",
        needs: str = "",
    ) -> None:
        self.spellings = spellings.split()
        self.name = next((word for word in self.spellings if word[1] == "-"), spellings)
        self.value = value
        self.env = env
        self.choices = choices
        self.operands = operands
        self.needs = needs.split()


COMPLETIONS = Option("--completions", "SHELL", choices="bash zsh fish")
STANDARD = (Option("-v --verbose"), COMPLETIONS, Option("-h --help"), Option("--version"))
FOREGROUND = Option("--foreground")


class Arguments:
    """A parsed command line: the options given, and the operands.

    Where the options end depends on what the operands are:

    - `command`: at the first operand.
    - `queue`, which is one word and then a command: at the second.
    - any other kind (`jobs`, `subcommand`, `words`, `nothing`): only at `--`.
    """

    def __init__(self, table: "Sequence[Option]", words: list[str], kind: str = "command") -> None:
        self.words = words
        self.operands: list[str] = []
        self._options = {word: option for option in table for word in option.spellings}
        self._given: dict[str, list[str]] = {}
        self._bare: set[str] = set()
        self._unread = words[::-1]
        self._kind = kind
        while self._unread and self._read_next():
            pass
        self.operands += self._unread[::-1]

    def _read_next(self) -> bool:
        """Read one word, and any value that belongs to it. Returns False once the options end."""
        word = self._unread.pop()
        if word == "--":
            # In `-- QUEUE -j 2 COMMAND` it only keeps the queue's name from being an option.
            is_before_queue = self._kind == "queue" and not self.operands and bool(self._unread)
            if is_before_queue:
                self.operands.append(self._unread.pop())
            return is_before_queue
        if word.startswith("--"):
            spelling, equals, value = word.partition("=")
            self._store(spelling, value if equals else None)
        elif word.startswith("-") and word != "-":
            self._read_cluster(word)
        else:
            self.operands.append(word)
            return len(self.operands) != _COMMAND_STARTS_AT.get(self._kind_of_operands())
        return True

    def _kind_of_operands(self) -> str:
        """A flag that has been given may change it, as `--list` does."""
        for option in self._options.values():
            if option.operands and self.has(option.name):
                return option.operands
        return self._kind

    def _read_cluster(self, word: str) -> None:
        """Read short options such as `-abc`, `-n3` or `-n=3`."""
        has_unknown_letter = any(f"-{letter}" not in self._options for letter in word[1:])
        if has_unknown_letter and f"-{word}" in self._options:
            raise Failure(f"unknown flag: {word} (did you mean -{word}?)")
        rest = word[1:]
        while rest:
            spelling, rest = f"-{rest[0]}", rest[1:]
            if len(rest) > 1 and rest[0] == "=":
                self._store(spelling, rest[1:])
                return
            if self._find(spelling).value:
                self._store(spelling, rest or None)
                return
            if rest[:1].isdigit():
                raise Failure(f"{spelling} takes no value: '{rest}' (see --help)")
            self._store(spelling, None)

    def _find(self, spelling: str) -> Option:
        if spelling in self._options:
            return self._options[spelling]
        import difflib

        names = [word[2:] for word in self._options if word[1] == "-"]
        typed = spelling[2:].lower()
        close = [name for name in names if typed and name.startswith(typed)]
        close += difflib.get_close_matches(typed, names, cutoff=0.7)
        if not typed:
            raise Failure(f"unknown flag: {spelling} (see --help)")
        hint = f" (did you mean --{close[0]}?)" if close else ""
        raise Failure(f"unknown flag: {spelling}{hint}")

    def _store(self, spelling: str, value: str | None) -> None:
        """Note an option. `value` is what its own word held, as in `--max=3`."""
        option = self._find(spelling)
        if not option.value:
            self._store_flag(option, value)
            return
        if value is None and option.value.startswith("[") and not self._is_value_next():
            self._bare.add(option.name)
            return
        if value is None and not self._unread:
            raise Failure(f"flag needs an argument: {' or '.join(option.spellings)}")
        self._given.setdefault(option.name, []).append(
            self._unread.pop() if value is None else value
        )

    def _store_flag(self, option: Option, value: str | None) -> None:
        is_set = True if value is None else _BOOLEANS.get(value.lower())
        if is_set is None:
            raise Failure(f"{option.name} takes no value: '{value}'")
        self._given[option.name] = [""] if is_set else []

    def _is_value_next(self) -> bool:
        """Whether the next word can be an optional value, as neither an option nor a path can."""
        return bool(self._unread) and not (self._unread[-1][:1] == "-" or "/" in self._unread[-1])

    def has(self, name: str) -> bool:
        """Whether the option is on the command line."""
        name = self._options[name].name
        return name in self._bare or bool(self._given.get(name))

    def all(self, name: str, convert: "Callable[[str], Value]") -> "list[Value]":
        """Each value given for the option, or else that of its environment variable."""
        option = self._options[name]
        source, texts = name, self._given.get(name, [])
        if not texts and option.env and os.environ.get(option.env):
            source, texts = option.env, [os.environ[option.env]]
        values = []
        for text in texts:
            try:
                values.append(convert(text))
            except ValueError as error:
                from runutils.common.cli import hints

                cause = hints.for_typography(text) or error
                raise Failure(f"invalid {source}: '{text}' ({cause})") from None
        return values

    def get(
        self, name: str, convert: "Callable[[str], Value]", default: "Default"
    ) -> "Value | Default":
        """The last value given, or the default. `convert` refuses a value with ValueError."""
        values = self.all(name, convert)
        return values[-1] if values else default

    def text(self, name: str) -> str:
        return self.get(name, str, "")

    def one_of(self, *names: str) -> str:
        """Which of these options was given, if any."""
        given = [name for name in names if self.has(name)]
        if len(given) > 1:
            raise Failure(f"{' and '.join(given)} are mutually exclusive")
        return given[0] if given else ""

    def check_needs(self) -> None:
        for option in self._options.values():
            if option.needs and self.has(option.name) and not any(map(self.has, option.needs)):
                raise Failure(f"{option.name} needs {' or '.join(option.needs)}")

    def command(self, after: int = 0) -> list[str]:
        """The command to run: the operands, but for the first `after`."""
        if not (words := self.operands[after:]):
            raise Failure("no command given (see --help)")
        if not words[0].isascii():
            from runutils.common.cli import hints

            if hint := hints.for_dash(words[0]):
                raise Failure(f"unknown flag: {words[0]} ({hint})")
        return words


class Tool:
    """A command's declaration, which running it, stacks, completions and the manual all read.

    - `name` is as it is typed, so a subcommand's has two words.
    - `policy` does the work, and returns the exit status, or -N to die of signal N.
    - `operands` is what follows the options; `Arguments` lists the kinds.
    - `wraps`: it runs the command that it is given, so its 126 and 127 mean "could not start".
    - `fuses`: in a stack, it may share an interpreter with its neighbours.
    - `needs_arguments`: with none, it prints its help.
    """

    def __init__(
        self,
        name: str,
        options: "Sequence[Option]",
        policy: "Callable[[Arguments], int]",
        *,
        help_file: str = "",
        operands: str = "command",
        wraps: bool = False,
        fuses: bool = False,
        needs_arguments: bool = True,
        subcommands: "Sequence[Tool]" = (),
    ) -> None:
        self.name = name
        self.program = name.partition(" ")[0]
        self.options = options
        self.all_options = [*options, *STANDARD]
        self.policy = policy
        self.operands = operands
        self.wraps = wraps
        self.fuses = fuses
        self.needs_arguments = needs_arguments
        self.subcommands = subcommands
        self._help_file = help_file or f"{name}/help.txt"

    @staticmethod
    def load(name: str) -> "Tool | None":
        """The declaration of that program, or None if this installation lacks it."""
        if name not in suite.COMMANDS:
            return None
        try:
            __import__(suite.COMMANDS[name])
        except ImportError:
            return None
        tool: Tool = sys.modules[suite.COMMANDS[name]].TOOL
        return tool

    @staticmethod
    def installed() -> "list[Tool]":
        """The programs of this installation. A tool that was installed alone has no others."""
        return [tool for tool in map(Tool.load, suite.COMMANDS) if tool]

    def help(self) -> str:
        with open(f"{ROOT}/{self._help_file}", encoding="utf-8") as file:
            return file.read()

    def parse(self, words: list[str]) -> "tuple[Tool, Arguments]":
        """The command that the words ask for, which may be a subcommand, and its arguments."""
        # Only -v may stand before a subcommand's name.
        at = 1 if words[:1] in (["-v"], ["--verbose"]) else 0
        for subcommand in self.subcommands:
            if at < len(words) and subcommand.name == f"{self.name} {words[at]}":
                return subcommand.parse(words[:at] + words[at + 1 :])
        return self, Arguments(self.all_options, words, self.operands)


def not_empty(text: str) -> str:
    if not text:
        raise ValueError("it is empty")
    return text


def whole_number(least: int = 0, most: int | None = None) -> "Callable[[str], int]":
    def convert(text: str) -> int:
        digits = text.strip().removeprefix("+")
        if digits.isdecimal() and least <= int(digits) and (most is None or int(digits) <= most):
            return int(digits)
        bounds = f", {least} or more" if most is None else f" from {least} to {most}"
        raise ValueError(f"expected a whole number{bounds}")

    return convert

"""Reading the user's crontab for the lines that always start a labelled runlog.

Only `cd DIR &&`, assignments, env, nice, ionice and timeout may stand before runlog. Anything else
there, such as `[ -e flag ] &&` or a gate, may be meant not to start it. What we cannot understand
is passed over: that job is watched no less than without a crontab, while a false alarm would teach
people to ignore the check.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments, Option

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_VARIABLE = re.compile(r"([A-Za-z_]\w*)\s*=\s*(.*)")
_ENTRY = re.compile(r"(@\w+|[\d*]\S*(?:\s+\S+){4})\s+(.+)")
# cron ends the command at the first % that has no backslash.
_COMMAND = re.compile(r"(?:\\.|[^\\%])*")
_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^()]*\)|`[^`]*`|[^\s'"\\`;&|<>()])+"""
_TOKEN = re.compile(rf"\s*(?:(?P<redirection>\d?(?:>>|>&|>|<)\s*{_WORD})|(?P<word>{_WORD}|&&))")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)")
# The programs that always run their command, each with its options whose value is the next word.
_LAUNCHERS = {
    "env": (),
    "nice": ("-n", "--adjustment"),
    "ionice": ("-c", "--class", "-n", "--classdata"),
    "timeout": ("-k", "--kill-after", "-s", "--signal"),
}
# The variables that say where a history is.
_PLACES = ("RUNLOG_DIR", "XDG_STATE_HOME", "HOME")
_QUERIES = ("--list", "--show", "--check", "--forget", "--help", "--version")


class Line(NamedTuple):
    # Five fields, as `0 3 * * 1-5`.
    schedule: str
    label: str
    history: str


class _NotUnderstood(Exception):
    pass


def read() -> str | None:
    """The user's crontab, or None where there is no cron. Raises Failure if cron will not tell."""
    try:
        answer = subprocess.run(
            ["crontab", "-l"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"LC_ALL": "C"},
            check=False,
        )
    except FileNotFoundError:
        return None
    complaint = os.fsdecode(answer.stderr).strip()
    # The second is how BusyBox says that the user has none.
    has_none = "no crontab" in complaint or "No such file" in complaint
    if answer.returncode and complaint and not has_none:
        raise exits.Failure(f"crontab -l failed: {complaint}")
    return os.fsdecode(answer.stdout)


def lines_of(text: str, options: Sequence[Option]) -> Iterator[Line]:
    """`options` are runlog's own. Lines below CRON_TZ are left out, as crons differ on it."""
    variables = {"HOME": os.path.expanduser("~")}
    for row in map(str.strip, text.split("\n")):
        if variable := _VARIABLE.fullmatch(row):
            name, value = variable.groups()
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            variables[name] = value[1:-1] if is_quoted else value
        elif (entry := _ENTRY.fullmatch(row)) and not variables.get("CRON_TZ"):
            schedule = _SHORTHANDS.get(entry[1], " ".join(entry[1].split()))
            try:
                yield Line(schedule, *_Command(entry[2], variables).job(options))
            except (_NotUnderstood, exits.Failure):
                if "runlog" in row:
                    messages.log(f"passing over a line of the crontab: '{row}'")


class _Command:
    """The command of one line, which we read as sh would, from left to right."""

    def __init__(self, text: str, variables: dict[str, str]) -> None:
        self._unread = _words_of(text)
        # The shell's own variables, and those that runlog would be started with.
        self._variables = variables
        self._environment = {name: variables[name] for name in _PLACES if name in variables}
        self._directory: str | None = variables["HOME"]

    def job(self, options: Sequence[Option]) -> tuple[str, str]:
        """The label, and the real path of the history."""
        while self._peek() == "cd":
            self._read_cd()
        self._read_assignments()
        while (program := os.path.basename(self._take().strip("'\""))) in _LAUNCHERS:
            self._read_launcher(program)
        if program != "runlog":
            raise _NotUnderstood
        own = self._unread[: [*self._unread, "&&"].index("&&")]
        arguments = Arguments(options, [self._marked(word) for word in own])
        label = arguments.text("--label")
        if not label or "\0" in label or any(map(arguments.has, _QUERIES)):
            raise _NotUnderstood
        return label, self._history(arguments.text("--dir") if arguments.has("--dir") else "")

    def _peek(self) -> str:
        return self._unread[0] if self._unread else ""

    def _take(self) -> str:
        if not self._unread:
            raise _NotUnderstood
        return self._unread.pop(0)

    def _read_cd(self) -> None:
        _, place = self._take(), self._expanded(self._take())
        if self._take() != "&&":
            raise _NotUnderstood
        if place is not None and (os.path.isabs(place) or self._directory):
            self._directory = os.path.join(self._directory or "", place)
        else:
            self._directory = None

    def _read_assignments(self) -> None:
        while assignment := _ASSIGNMENT.fullmatch(self._peek()):
            self._take()
            if assignment[1] in _PLACES:
                if (value := self._expanded(assignment[2])) is None:
                    raise _NotUnderstood
                self._environment[assignment[1]] = value

    def _read_launcher(self, program: str) -> None:
        while self._peek().startswith("-"):
            option = self._take()
            if option in _LAUNCHERS[program]:
                self._take()
            elif program == "env" and option in ("-", "-i", "--ignore-environment"):
                self._environment = {"HOME": os.path.expanduser("~")}
            elif program == "env" and option in ("-u", "--unset"):
                self._environment.pop(self._take(), None)
            elif program == "env" and option != "--":
                raise _NotUnderstood
        if program == "timeout":
            self._take()
        elif program == "env":
            self._read_assignments()

    def _marked(self, word: str) -> str:
        """Its text, and then a NUL if sh expands it. No literal word can have one."""
        return _unquoted(word) if _is_literal(word) else f"{_unquoted(word)}\0"

    def _expanded(self, word: str) -> str | None:
        """A path, with `~` and the crontab's variables filled in; None if it needs more."""
        if word == "~" or word.startswith("~/"):
            word = f"$HOME{word[1:]}"
        if _is_literal(word):
            return _unquoted(word)
        if "'" in word or "\\" in word:
            return None

        def value_of(found: re.Match[str]) -> str:
            return self._variables.get(found[1] or found[2], "\0")

        text = re.sub(r"\$(?:(\w+)|\{(\w+)\})", value_of, word.replace('"', ""))
        return None if re.search(r"[\0$`*?\[]", text) else text

    def _history(self, chosen: str) -> str:
        text, is_expanded, _ = chosen.partition("\0")
        place = self._expanded(f'"{text}"') if is_expanded else text
        if place is None:
            raise _NotUnderstood
        home = self._environment.get("HOME") or os.path.expanduser("~")
        if not (place := place or self._environment.get("RUNLOG_DIR")):
            state = self._environment.get("XDG_STATE_HOME", "")
            place = f"{state if os.path.isabs(state) else home + '/.local/state'}/runlog"
        elif place == "~" or place.startswith("~/"):
            place = home + place[1:]  # runlog expands that itself.
        if not (os.path.isabs(place) or self._directory):
            raise _NotUnderstood
        return os.path.realpath(os.path.join(self._directory or "", place))


def _words_of(text: str) -> list[str]:
    """Each word as typed, and each `&&`, up to any other operator. Redirections are dropped."""
    command = _COMMAND.findall(text)[0].replace("\\%", "%")
    words, at = [], 0
    while (token := _TOKEN.match(command, at)) and not token[0].lstrip().startswith("#"):
        if token["word"]:
            words.append(token["word"])
        at = token.end()
    return words


def _is_literal(word: str) -> bool:
    """Whether sh does no more to it than remove quotes."""
    pieces = re.findall(r"""'[^']*'|\\.|"((?:\\.|[^"\\])*)"|(.)""", word)
    in_quotes = re.sub(r"\\.", "", "".join(quoted for quoted, _ in pieces))
    bare = "".join(char for _, char in pieces)
    return not (re.search("[$`]", in_quotes) or re.search(r"[$`*?\[]", bare))


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        raise _NotUnderstood from None

"""The suite's commands in groups that share conventions, read from their declarations."""

from common.commands import COMMANDS

PROGRAMS = [tool for tool in COMMANDS if " " not in tool.name]


def taking(*flags):
    """The names of the programs that have all of these options."""
    return [
        tool.name for tool in PROGRAMS if set(flags) <= {option.name for option in tool.options()}
    ]


WRAPPERS = taking("--foreground")
# The folders under tests/fixtures whose cases run once for each of several commands.
GROUPS = {
    "every-command": taking(),
    "every-wrapper": WRAPPERS,
    "every-gate": taking("--busy-exit"),
    "every-local-gate": taking("--busy-exit", "--dir"),
    "every-queue-tool": [name for name in taking("--dir") if name not in WRAPPERS],
    "every-submitter": taking("--if-ok"),
}
_PLAIN_OPTIONS = {
    "prefix": ["-p", "", "-d", ""],
    "retry": ["-n1"],
    "sqlock": ["--connect-timeout", "5m", "--hold", "0"],
}


def plain_options(name):
    """The options with which a wrapper runs a command once and leaves its output as it is."""
    return _PLAIN_OPTIONS.get(name, [])

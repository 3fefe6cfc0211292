"""The suite's commands in groups that share conventions, read from their declarations."""

from runutils.common import suite
from runutils.common.cli.options import Tool

# Tool.installed() leaves out a tool that cannot be imported, which must fail the tests instead.
PROGRAMS = Tool.installed()
assert [tool.name for tool in PROGRAMS] == list(suite.COMMANDS), "a tool cannot be imported"

WRAPPERS = [tool.name for tool in PROGRAMS if tool.wraps]
FUSING_WRAPPERS = [tool.name for tool in PROGRAMS if tool.fuses]


def taking(*flags):
    """The names of the programs that have all of these options."""
    return [tool.name for tool in PROGRAMS if set(flags) <= {each.name for each in tool.options}]


# The folders under tests/fixtures whose cases run once for each of several commands.
GROUPS = {
    "every-command": list(suite.COMMANDS),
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

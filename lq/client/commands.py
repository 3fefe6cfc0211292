"""The declarations of lq add, status, list, requeue and wait. Each imports its work when run."""

from collections.abc import Callable
from importlib import import_module

from common.cli.options import Arguments, Option
from common.cli.tool import Tool
from lq import tokens


def _command(name: str, module: str, *options: Option) -> Tool:
    def policy(arguments: Arguments) -> int:
        run: Callable[[Arguments], int] = import_module(f"lq.client.{module}").run
        return run(arguments)

    return Tool(
        f"lq {name}",
        (*options, tokens.OPTION),
        policy,
        help_file=f"lq/{name}-help.txt",
        operands="words",
        needs_arguments=name != "status",
    )


COMMANDS = (
    _command("add", "add", Option("--new"), Option("--first"), Option("--delay", "DUR")),
    _command("status", "status", Option("--watch"), Option("--json")),
    _command("list", "listing", Option("-n --lines", "N"), Option("-l --long"), Option("--json")),
    _command("requeue", "requeue"),
    _command("wait", "wait"),
)

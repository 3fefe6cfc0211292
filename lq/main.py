"""lq: queues of lines over HTTP, and a worker for them."""

from importlib import import_module

from runutils.common import program
from runutils.common.cli.options import Arguments, Option, Tool
from runutils.lq import tokens


def _serve(arguments: Arguments) -> int:
    from runutils.lq.server.listener import serve

    return serve(arguments)


def _subcommand(name: str, module: str, *options: Option) -> Tool:
    def policy(arguments: Arguments) -> int:
        """Import the subcommand's module only when it is run."""
        return int(getattr(import_module(f"runutils.lq.client.{module}"), f"run_{name}")(arguments))

    return Tool(
        f"lq {name}",
        (*options, tokens.OPTION),
        policy,
        help_file=f"lq/{name}-help.txt",
        operands="queue" if name == "work" else "words",
        wraps=name == "work",
        needs_arguments=name != "status",
    )


OPTIONS = (
    Option("-b --bind", "ADDR"),
    Option("--data", "FILE"),
    Option("--memory"),
    Option("--store", "URL", env="LQ_STORE"),
    Option("--store-prefix", "TEXT"),
    tokens.OPTION,
    Option("--no-auth"),
    Option("--tls-cert", "FILE"),
    Option("--tls-key", "FILE"),
    Option("--max-body", "SIZE"),
    Option("--max-line", "SIZE"),
    Option("--max-memory", "SIZE"),
    Option("--client-timeout", "DUR"),
    Option("-d --debug"),
)
WORK = _subcommand(
    "work",
    "worker",
    Option("-j --jobs", "N"),
    Option("--drain"),
    Option("--status"),
    Option("--retries", "N"),
    Option("--retry-delay", "DUR", needs="--retries"),
    Option("--stream"),
    Option("--halt-after", "N"),
    Option("--grace", "DUR"),
    Option("--lease", "DUR"),
    Option("--tries", "N"),
    Option("-I --replace", "STRING"),
)
COMMANDS = (
    WORK,
    _subcommand("add", "editing", Option("--new"), Option("--first"), Option("--delay", "DUR")),
    _subcommand("status", "viewing", Option("--watch"), Option("--json")),
    _subcommand(
        "list", "listing", Option("-n --lines", "N"), Option("-l --long"), Option("--json")
    ),
    _subcommand("requeue", "editing"),
    _subcommand("remove", "editing"),
    _subcommand("wait", "viewing"),
)
TOOL = Tool("lq", OPTIONS, _serve, operands="subcommand", subcommands=COMMANDS)


def main() -> None:
    program.run(TOOL)

"""sqlock: one run across many hosts."""

from runutils.common import program
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool
from runutils.common.state import gates

OPTIONS = (
    Option("-u --url", "URL", env="SQLOCK_URL"),
    Option("--defaults-file", "FILE"),
    Option("--connect-timeout", "DUR"),
    *gates.OPTIONS,
    gates.STUCK,
    Option("--status"),
    Option("--json", needs="--status"),
    Option("--hold", "DUR"),
    Option("-i --interval", "DUR"),
    Option("--count-failed", needs="--interval"),
    Option("--lease", "DUR"),
    Option("-g --grace", "DUR"),
    FOREGROUND,
)


def sqlock(arguments: Arguments) -> int:
    # Imported here, as a wrapper around us reads only the declaration.
    from runutils.sqlock.caller import Caller
    from runutils.sqlock.settings import Settings

    if arguments.has("--status"):
        from runutils.sqlock import status

        return status.show(Settings(arguments), arguments.has("--json"))
    return Caller(Settings(arguments)).run()


TOOL = Tool("sqlock", OPTIONS, sqlock, wraps=True)


def main() -> None:
    program.run(TOOL)

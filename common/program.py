"""How every tool starts: undo Python's changes to the process, parse, and call the policy."""

import gc
import os
import sys

from runutils.common import __version__, suite

# A tool imports this module first. Any other program that imports a tool keeps Python's defaults.
if os.path.basename(sys.argv[0]) in suite.COMMANDS:
    # Start-up makes no garbage. Collections among the imports below would take a thirtieth of a
    # run, and after a fork a collection copies every page that it visits.
    gc.set_threshold(20_000)
    from runutils.common.system import signals

    signals.drop_keyboard_interrupt()  # Ctrl-C is then silent during the other imports.

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Tool
from runutils.common.process import stack
from runutils.common.system import descriptors, proc, signals
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

# Python's substitutes for the C locale.
_COERCED_LOCALES = (b"C.UTF-8", b"C.utf8", b"UTF-8")


def run(tool: Tool) -> "NoReturn":
    """Run the tool on the command line, and exit as its policy says."""
    messages.speak_as(tool.program)
    end_with(lambda: _start(tool))


def _start(program: Tool) -> int:
    signals.drop_keyboard_interrupt()
    descriptors.fill_closed_streams()
    _undo_locale_coercion()
    tool, arguments = program.parse(sys.argv[1:])
    messages.speak_as(tool.program, verbose=arguments.has("--verbose"))
    if arguments.has("--help") or (tool.needs_arguments and not arguments.words):
        return _show(tool.help())
    if arguments.has("--version"):
        return _show(
            f'{{\n  "Path": "runutils/{tool.program}",\n  "Version": "{__version__}"\n}}\n'
        )
    if arguments.has("--completions"):
        from runutils.common.cli.completions import script

        return _show(arguments.get("--completions", lambda sh: script(sh, Tool.installed()), ""))
    arguments.check_needs()
    if any("://" in word for word in arguments.words):
        from runutils.common.cli import secrets

        secrets.hide_from_ps()
    if tool.wraps:
        stack.join(reports=tool.operands == "command")
    else:
        stack.close_inherited()
    if tool.wraps and os.getpid() == 1:
        from runutils.common.process import init

        init.fork_and_reap()
    return tool.policy(arguments)


def end_with(work: "Callable[[], int]") -> "NoReturn":
    """Exit with the status that `work` returns, or explain what it raises. -N dies of signal N."""
    try:
        status = work()
    except exits.Interrupted as interrupted:
        status = -interrupted.number
    except KeyboardInterrupt:  # asyncio puts Python's handler back when its loop closes.
        status = -signal.SIGINT
    except BrokenPipeError:
        status = 0
    except Exception as error:
        messages.say(exits.explain(error))
        status = error.status if isinstance(error, exits.Failure) else exits.FAILED
    try:
        messages.flush()
    except exits.Interrupted as interrupted:
        status = -interrupted.number
    if status < 0:
        signals.die_of(-status)
    # Nothing is buffered, and tearing the interpreter down takes milliseconds.
    os._exit(exits.final(status))


def _show(text: str) -> int:
    from runutils.common.streams import output

    output.write(1, text.encode())
    return 0


def _undo_locale_coercion() -> None:
    if os.environb.get(b"LC_CTYPE") in _COERCED_LOCALES:
        original = _original_locale()
        if original is None:
            del os.environb[b"LC_CTYPE"]
        else:
            os.environb[b"LC_CTYPE"] = original


def _original_locale() -> bytes | None:
    """LC_CTYPE as the caller passed it."""
    if (environment := proc.initial_environment()) is not None:
        return environment.get(b"LC_CTYPE")
    # The C locale is also what turns UTF-8 mode on.
    return None if sys.flags.utf8_mode else os.environb[b"LC_CTYPE"]

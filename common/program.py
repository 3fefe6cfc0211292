"""How every tool starts and ends."""

import os
import sys

from common import ROOT, __version__
from common.cli import exits
from common.cli.options import STANDARD, Arguments, Option
from common.process import signals
from common.process.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import NoReturn

# Python's substitutes for the C locale.
_COERCED_LOCALES = (b"C.UTF-8", b"C.utf8", b"UTF-8")

fused = False
closed_streams: list[int] = []


def run(
    tool: str,
    table: "Sequence[Option]",
    policy: "Callable[[Arguments], int]",
    *,
    help_file: str = "",
    needs_arguments: bool = True,
    mixed: bool = False,
) -> "NoReturn":
    """Parse the command line, and end as `policy` says."""

    def start() -> int:
        _undo_python_start_up()
        words = sys.argv[1:]
        arguments = Arguments([*STANDARD, *table], words, mixed)
        exits.verbose = arguments.has("--verbose")
        if arguments.has("--help") or (needs_arguments and not words):
            return _show(_read_help(help_file or f"{tool}/help.txt"))
        if arguments.has("--version"):
            return _show(f'{{\n  "Path": "runutils/{tool}",\n  "Version": "{__version__}"\n}}\n')
        if arguments.has("--completions"):
            from common.cli.completions import script

            return _show(arguments.get("--completions", script, ""))
        return policy(arguments)

    exits.tool = tool
    end_with(start)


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
        exits.say(exits.explain(error))
        status = error.status if isinstance(error, exits.Failure) else exits.FAILED
    if status < 0:
        signals.die_of(-status)
    os._exit(status)  # Nothing is buffered, and tearing the interpreter down takes milliseconds.


def _read_help(name: str) -> str:
    with open(f"{ROOT}/{name}", encoding="utf-8") as file:
        return file.read()


def _show(text: str) -> int:
    from common.streams import output

    output.write(1, text.encode())
    return 0


def _undo_python_start_up() -> None:
    signals.drop_keyboard_interrupt()
    _fill_closed_streams()
    if not fused and os.environb.get(b"LC_CTYPE") in _COERCED_LOCALES:
        original = _original_locale()
        if original is None:
            del os.environb[b"LC_CTYPE"]
        else:
            os.environb[b"LC_CTYPE"] = original


def _fill_closed_streams() -> None:
    """Keep our files off 0, 1 and 2. The stand-ins refuse writes, and close again on exec."""
    closed_streams.clear()
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        closed_streams.append(descriptor)
    os.close(descriptor)


def _original_locale() -> bytes | None:
    """LC_CTYPE as the caller passed it."""
    try:
        with open("/proc/self/environ", "rb", buffering=0) as file:
            entries = file.read().split(b"\0")
    except OSError:
        # The C locale is also what turns UTF-8 mode on.
        return None if sys.flags.utf8_mode else os.environb[b"LC_CTYPE"]
    return next((entry[9:] for entry in entries if entry.startswith(b"LC_CTYPE=")), None)

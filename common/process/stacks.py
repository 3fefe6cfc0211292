"""A wrapper whose command is another wrapper forks it, and spares it a second interpreter.

This is the one place where a tool is loaded by name.
"""

import os
import sys

from common import WRAPPERS, program
from common.cli import exits
from common.process import command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import NoReturn

# Where this installation's scripts are. Found once, for all the wrappers of a stack.
_scripts = ""


def load(module: str) -> "ModuleType":
    __import__(module)
    return sys.modules[module]


def way_to_become(tool: str, path: str, words: list[str]) -> "Callable[[str, list[str]], NoReturn]":
    """In place of exec if the wrapper at that path is of this installation."""
    global _scripts
    if exits.tool not in WRAPPERS or os.environ.get("RUNUTILS_FUSE") == "0":
        return command.become
    try:
        if not _scripts:
            _scripts = os.path.dirname(os.path.realpath(sys.argv[0]))
        if not os.path.samefile(path, f"{_scripts}/{tool}"):
            return command.become
        # After a fork, an import must also copy each page that it touches. So the outermost
        # wrapper loads all that the words suggest; a wrong guess only wastes a millisecond.
        for name in {tool, *(word.rpartition("/")[2] for word in words)}.intersection(WRAPPERS):
            load(f"{name}.main")
    except (OSError, ImportError):
        return command.become
    return lambda path, arguments: _call_main(tool, path, arguments)


def _call_main(tool: str, path: str, arguments: list[str]) -> "NoReturn":
    """Leave descriptors, name and arguments as exec would."""
    for descriptor in command.open_descriptors():
        if not os.get_inheritable(descriptor):
            os.close(descriptor)
    command.rename_process(path.rpartition("/")[2])
    program.fused = True
    sys.argv = [path, *arguments[1:]]
    sys.exit(load(f"{tool}.main").main())

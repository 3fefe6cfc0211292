"""Fusing: a wrapper whose command is another wrapper forks it, and spares it an interpreter."""

import os
import sys

from common import suite
from common.process import descriptors, executable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# The real path of the outermost wrapper's launcher, beside which are its installation's others.
_launcher = ""


def prepare(name: str, path: str, words: list[str]) -> bool:
    """Load the tool at that path, if it can be fused with us. Returns whether it can."""
    global _launcher
    if os.environ.get("RUNUTILS_FUSE") == "0":
        return False
    _launcher = _launcher or os.path.realpath(sys.argv[0])
    scripts, outermost = os.path.split(_launcher)
    try:
        if not (_fuses(outermost) and os.path.samefile(path, f"{scripts}/{name}") and _fuses(name)):
            return False
    except OSError:
        return False
    # After a fork, an import must also copy each page that it touches. So the outermost wrapper
    # loads all that the words suggest; a wrong guess only wastes a little time.
    for word in words:
        suite.load(word.rpartition("/")[2])
    return True


def _fuses(name: str) -> bool:
    tool = suite.load(name)
    return tool is not None and tool.fuses


def become(name: str, path: str, words: list[str]) -> "NoReturn":
    """Call the tool's `main`, with descriptors, name and arguments as exec would leave them."""
    descriptors.close_as_exec_would()
    executable.rename_process(path.rpartition("/")[2])
    sys.argv = [path, *words[1:]]
    sys.exit(sys.modules[suite.COMMANDS[name]].main())

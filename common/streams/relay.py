"""Carrying on the output of what a command left behind, so that its next write does not kill it."""

import os
from collections.abc import Callable

from runutils.common.cli import exits
from runutils.common.process import loop, stack
from runutils.common.streams import output
from runutils.common.system import descriptors, proc


def start(source: int, destination: int | None, carry: Callable[[], None]) -> None:
    """Call `carry` in a process with a session of its own, which ends with the stream."""
    if destination is not None:
        stack.show_awaited(destination)
    # Stdout is known for a log by being the same as stderr, so both then stay open.
    streams = [1, 2] if destination == 1 and output.same_destination(1, 2) else [destination]
    with exits.TryingTo("fork", "relay"):
        pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            if os.fork() == 0:
                descriptors.close_all_but([source, *filter(None, streams)])
                os.chdir("/")
                proc.rename("output-relay")
                loop.restore()
                carry()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    os.close(source)

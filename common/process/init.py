"""Process 1 of a container: it inherits every orphan, and no signal acts on it by default."""

import os

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.system import signals


def fork_and_reap() -> None:
    """Return in a child, which goes on as the tool. We pass it signals, and reap until it ends."""
    loop.start()
    tool = os.fork()
    if tool == 0:
        loop.restore()
        return

    def on_signal(number: int, from_terminal: bool) -> None:
        if number == signals.signal.SIGCHLD:
            _reap(tool)
        # The keys reach our whole group, but a hang-up only the session's leader.
        elif not from_terminal or number not in (*signals.FROM_KEYBOARD, *signals.STOPS):
            signals.send(tool, number)

    loop.add_listener(on_signal)
    loop.wait(lambda: False)


def _reap(tool: int) -> None:
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == tool:
            os._exit(exits.status_of(os.waitstatus_to_exitcode(ended[1])))

"""Pseudo-terminals for a command's output."""

import os
import termios

_DEFAULT_SIZE = (24, 80)

# For a command whose stdout is a pseudo-terminal, where nobody could answer a pager. A program's
# own variable outranks both PAGER and its configuration, such as git's core.pager.
NO_PAGERS = {
    f"{program}PAGER": "cat"
    for program in ("", "GIT_", "MAN", "SYSTEMD_", "PSQL_", "GH_", "AWS_", "BAT_", "DELTA_")
}


def open_for_output() -> tuple[int, int]:
    """A pseudo-terminal that passes bytes unchanged: our end, and the command's."""
    master, slave = os.openpty()
    settings = termios.tcgetattr(slave)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    copy_size(master)
    return master, slave


def copy_size(master: int) -> None:
    """Give the pseudo-terminal the size of our own terminal."""
    try:
        sizes = [termios.tcgetwinsize(stream) for stream in (1, 2, 0) if os.isatty(stream)]
        termios.tcsetwinsize(master, sizes[0] if sizes else _DEFAULT_SIZE)
    except termios.error:
        return  # One of the two is gone.

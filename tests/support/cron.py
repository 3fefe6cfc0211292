"""Running a line of a crontab as cron would."""

import os
import re
import sys
from pathlib import Path

PAGE = (Path(__file__).resolve().parents[2] / "docs/cron.md").read_text()


def stand_in(name, code):
    Path(name).write_text(f"#!/bin/sh\n{code}\n")
    os.chmod(name, 0o755)


def setting(name):
    """The manual's line that sets this variable, for a home in the working directory."""
    return re.search(rf"^{name}=.*", PAGE, re.MULTILINE)[0].replace("/home/me", os.getcwd())


def install_tools():
    home = Path.cwd()
    if not (home / ".local/bin").exists():
        (home / ".local/bin").mkdir(parents=True)
        for program in Path(sys.executable).parent.iterdir():
            (home / ".local/bin" / program.name).symlink_to(program)


def as_cron(line, *variables):
    """The argv by which cron runs a line, below the manual's PATH and these variables of ours."""
    install_tools()
    *_, command = line.strip().split(maxsplit=5)
    # cron ends the command at a bare %, and takes the backslash off any other.
    command = re.split(r"(?<!\\)%", command)[0].replace(r"\%", "%")
    marks = [name for name in os.environ if name.startswith("TEST_MARK_")]
    return (
        *("env", "-i", f"HOME={Path.cwd()}", "LOGNAME=me", "SHELL=/bin/sh"),
        setting("PATH"),
        *(f"{name}={os.environ[name]}" for name in (*marks, *variables)),
        *("/bin/sh", "-c", command),
    )

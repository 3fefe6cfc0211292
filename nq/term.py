"""nqterm: enqueue a job, and follow it in a new window of tmux or screen."""

import os
import sys

from runutils.common import program
from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments, Tool
from runutils.common.jobs import jobid
from runutils.common.jobs.queuedir import ARCHIVES, JOB_OPTIONS
from runutils.common.process import programs
from runutils.common.process.child import Child
from runutils.common.process.launch import Command
from runutils.nq.commands.submit import submit
from runutils.nq.main import queue_to_fill

# The script that the window runs, where Ctrl-C cancels the job. $1 is nqtail, $2 nq, $3 the id.
WINDOW = """\
trap 'cancelled=1' INT; "$1" "$3"; trap '' INT QUIT
if [ -n "${cancelled-}" ]; then echo; "$2" -k "$3"; "$1" -n "$3" 2>/dev/null | tail -n 1; fi
echo '[Ctrl-D closes this window.]'; exec cat >/dev/null"""


def window_command(queue_path: str, job_id: str) -> list[str]:
    """The command that follows the job in the new window.

    Its paths are absolute, as the window gets the environment and directory of tmux or screen.
    """
    places = {"NQDIR": queue_path} | {name: os.environ.get(name, "") for name in ARCHIVES}
    # The last slash keeps tmux from taking a final ";" for the end of its command.
    settings = [f"{name}={path and os.path.abspath(path) + '/'}" for name, path in places.items()]
    try:
        nqtail = os.path.abspath(programs.find("nqtail"))
    except programs.CannotStart:
        raise exits.Failure("nqtail is not on PATH") from None
    nq = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "nq")
    return ["env", *settings, "sh", "-c", WINDOW, "sh", nqtail, nq, job_id]


def open_window(window: list[str], title: str) -> None:
    opener = ["tmux", "new-window", "-d", "-n"] if os.environ.get("TMUX") else ["screen", "-t"]
    # screen has no -d, but it switches to the new window only if its stdin is a terminal.
    with open(os.devnull, "rb") as nothing:
        command = Command([*opener, title, *window], foreground=True)
        status = Child(command, stdin=nothing.fileno()).finish().status
    if status:
        raise exits.Failure(f"{opener[0]} exited with status {status}")


def nqterm(arguments: Arguments) -> int:
    queue = queue_to_fill(arguments)
    job_id = submit(arguments, queue)
    if os.environ.get("TMUX") or os.environ.get("STY"):
        try:
            open_window(window_command(queue.path, job_id), f"nq {jobid.pid(job_id)}")
        except (exits.Failure, OSError) as error:
            # Exit with 0 all the same, or the caller might queue the job a second time.
            messages.say(f"the job is queued, but has no window: {exits.explain(error)}")
    return 0


TOOL = Tool("nqterm", JOB_OPTIONS, nqterm, help_file="nq/nqterm-help.txt")


def main() -> None:
    program.run(TOOL)

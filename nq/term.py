"""nqterm: enqueue a job, and follow it in a new window of tmux or screen."""

import os
import sys

from common import program
from common.cli import exits
from common.cli.options import Arguments
from common.jobs.queuedir import ARCHIVES
from common.process import command
from common.process.child import Child
from nq.options import FOR_JOBS
from nq.submit import Submission, submit

OPTIONS = FOR_JOBS
# Its arguments are nqtail, nq and the id.
WINDOW = """\
trap 'cancelled=1' INT; "$1" "$3"; trap '' INT QUIT
if [ -n "${cancelled-}" ]; then echo; "$2" -k "$3"; "$1" -n "$3" 2>/dev/null | tail -n 1; fi
echo '[Ctrl-D closes this window.]'; exec cat >/dev/null"""


def window_command(queue_path: str, job_id: str) -> list[str]:
    """The window has the multiplexer's environment and directory, not ours."""
    places = {"NQDIR": queue_path} | {name: os.environ.get(name, "") for name in ARCHIVES}
    # The last slash keeps tmux from taking a final ";" for the end of its command.
    settings = [f"{name}={path and os.path.abspath(path) + '/'}" for name, path in places.items()]
    try:
        nqtail = os.path.abspath(command.find("nqtail"))
    except command.CannotStart:
        raise exits.Failure("nqtail is not on PATH") from None
    nq = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "nq")
    return ["env", *settings, "sh", "-c", WINDOW, "sh", nqtail, nq, job_id]


def open_window(window: list[str], title: str) -> None:
    opener = ["tmux", "new-window", "-d", "-n"] if os.environ.get("TMUX") else ["screen", "-t"]
    # screen has no -d, but it switches to the new window only if its stdin is a terminal.
    with open(os.devnull, "rb") as nothing:
        status = Child([*opener, title, *window], stdin=nothing.fileno(), foreground=True).finish()
    if status:
        raise exits.Failure(f"{opener[0]} exited with status {status}")


def nqterm(arguments: Arguments) -> int:
    submission = Submission(arguments, sys.argv[1:])
    job_id = submit(submission)
    if os.environ.get("TMUX") or os.environ.get("STY"):
        try:
            open_window(window_command(submission.queue.path, job_id), f"nq {job_id[13:]}")
        except (exits.Failure, OSError) as error:
            # Not a failing status: that would invite queueing the job a second time.
            exits.say(f"the job is queued, but has no window: {exits.explain(error)}")
    return 0


def main() -> None:
    program.run("nqterm", OPTIONS, nqterm, help_file="nq/nqterm-help.txt")

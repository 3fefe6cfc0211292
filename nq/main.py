"""nq: a job queue with no daemon."""

from common import program
from common.cli import exits
from common.cli.options import Arguments, whole_number
from common.cli.tool import Tool
from common.jobs import queuedir
from common.jobs.jobid import is_id
from common.jobs.queuedir import Queue
from common.streams import output
from nq.options import MOST_JOBS, OPTIONS

USAGE = "usage: nq [-c] [-q] [-j N] [--if-ok] COMMAND... | -w | -t | -l | -k ID... (see --help)\n"
MODES_WITH_IDS = ("--wait", "--test", "--kill", "--rerun")
STEERING = ("--pause", "--resume", "--set-jobs")
MODES = (*MODES_WITH_IDS, "--list", "--clean", *STEERING)
ONLY_FOR_QUEUEING = ("--jobs", "--if-ok", "--if-all-ok", "--first", "--no-stdin", "--each")
NEEDS = {
    "--status": "--wait",
    "--json": "--list",
    "--state": "--list",
    "--all": "--kill",
    "--null": "--each",
    "--failed": "--rerun",
    "--keep-failed": "--clean",
}


def steer(mode: str, arguments: Arguments) -> int:
    from nq import controls

    if mode == "--set-jobs":
        subject, text = "jobs", str(arguments.get(mode, whole_number(0, MOST_JOBS), 0) or "")
    else:
        subject, text = "paused", "yes" if mode == "--pause" else ""
    return controls.change(Queue.chosen_by(arguments), subject, text)


def act_on_jobs(mode: str, queue: Queue, ids: list[str], arguments: Arguments) -> int:
    quiet = arguments.has("--quiet")
    if mode == "--kill":
        from nq.cancel import kill

        return kill(queue, ids, arguments.has("--all"))
    if mode == "--clean":
        from nq.clean import clean

        return clean(queue, arguments.has("--keep-failed"), quiet)
    if mode == "--rerun":
        from nq.rerun import rerun

        return rerun(queue, ids, arguments)
    from nq import waiting

    for typed in ids:
        if typed.isdigit() or is_id(f",{typed}"):
            exits.say(f"not a job id, so it counts as done: '{typed}' (nq -l lists them)")
    if mode == "--test":
        return 1 if next(waiting.unfinished(queue, ids), None) else 0
    wait = waiting.wait_for_status if arguments.has("--status") else waiting.wait
    return wait(queue, ids, quiet)


def nq(arguments: Arguments) -> int:
    if not arguments.words:
        output.write(2, USAGE.encode())
        return 1
    mode = arguments.one_of(*MODES)
    for option, needed in NEEDS.items():
        if arguments.has(option) and not arguments.has(needed):
            raise exits.Failure(f"{option} needs {needed}")
    if not mode and arguments.has("--each"):
        from nq.each import queue_each

        return queue_each(arguments)
    if not mode:
        from nq.submit import Submission, submit

        submit(Submission(arguments))
        return 0
    for option in ONLY_FOR_QUEUEING:
        if (mode, option) != ("--rerun", "--jobs"):
            arguments.one_of(mode, option)
    ids = queuedir.typed_ids(arguments)
    if ids and mode not in MODES_WITH_IDS:
        raise exits.Failure(f"{mode} takes no operand: '{ids[0]}'")
    if mode in STEERING:
        return steer(mode, arguments)
    if mode == "--list":
        from nq import listing

        return listing.show(arguments)
    return act_on_jobs(mode, Queue.looked_at(arguments), ids, arguments)


TOOL = Tool("nq", OPTIONS, nq, needs_arguments=False)


def main() -> None:
    program.run(TOOL)

"""nq: a job queue with no daemon."""

from runutils.common import program
from runutils.common.cli import exits
from runutils.common.cli.options import Arguments, Option, Tool, whole_number
from runutils.common.jobs.queuedir import JOB_OPTIONS, Queue
from runutils.common.streams import output
from runutils.nq.running.schedule import MOST_JOBS

OPTIONS = (
    *JOB_OPTIONS,
    Option("--each"),
    Option("--skip-done", needs="--each"),
    Option("-0 --null", needs="--each"),
    Option("--csv", needs="--each"),
    Option("-I --replace", "STRING", needs="--each"),
    Option("--pause", operands="nothing"),
    Option("--resume", operands="nothing"),
    Option("--set-jobs", "N", operands="nothing"),
    Option("--rerun", operands="jobs"),
    Option("--failed", needs="--rerun"),
    Option("--new-env", needs="--rerun"),
    Option("-w --wait", operands="jobs"),
    Option("--status", needs="--wait"),
    Option("-t --test", operands="jobs"),
    Option("-l --list", operands="nothing"),
    Option("--json", needs="--list"),
    Option("--state", "STATES", needs="--list --rerun"),
    Option("-k --kill", operands="jobs"),
    Option("--all", needs="--kill --clean"),
    Option("--clean", operands="nothing"),
    Option("--keep-failed", needs="--clean"),
)
USAGE = "usage: nq [-c] [-q] [-j N] [--if-ok] COMMAND... | -w | -t | -l | -k ID... (see --help)\n"
MODES_WITH_IDS = ("--wait", "--test", "--kill", "--rerun")
STEERING = ("--pause", "--resume", "--set-jobs")
MODES = (*MODES_WITH_IDS, "--list", "--clean", *STEERING)
# The module of nq.commands for each mode that does not steer.
MODULES = {
    "--wait": "wait",
    "--test": "wait",
    "--kill": "cancel",
    "--rerun": "rerun",
    "--list": "listing",
    "--clean": "clean",
}
ONLY_FOR_QUEUEING = ("--jobs", "--if-ok", "--if-all-ok", "--first", "--no-stdin", "--each")


def open_queue(arguments: Arguments, create: bool) -> Queue:
    """The queue, with the notes that a release before 2.0.0 left there taken over."""
    queue = Queue.chosen_by(arguments, create)
    if not queue.is_missing and not queue.has_state("order") and has_old_notes(queue):
        from runutils.nq.commands.upgrade import take_over

        take_over(queue)
    return queue


def has_old_notes(queue: Queue) -> bool:
    from runutils.common.system import files

    names = files.attribute_names(queue.descriptor) + queue.listing()
    return any(name.startswith(("user.nq.", ".nq-")) for name in names)


def queue_to_fill(arguments: Arguments) -> Queue:
    """Open the queue for new jobs. A bad command line is refused before a directory is made."""
    from runutils.nq.commands.submit import limit_of

    arguments.command()
    limit_of(arguments)
    # A --first job that needed the outcome of the jobs behind it would never start.
    arguments.one_of("--first", "--if-ok", "--if-all-ok")
    return open_queue(arguments, create=True)


def steer(mode: str, arguments: Arguments) -> int:
    """Set a control. Jobs start under the same lock, so none goes by the old value afterwards."""
    if mode == "--set-jobs":
        name, text = "jobs", f"{arguments.get(mode, whole_number(0, MOST_JOBS), 0)}\n"
    elif mode == "--pause":
        name, text = "paused", "yes\n"
    else:
        name, text = "paused", ""
    queue = open_queue(arguments, create=True)
    with exits.TryingTo("write in the queue's directory", queue.path), queue:
        queue.make_state()
        queue.write_state(name, text)
    queue.announce_change()
    return 0


def run_module(name: str, queue: Queue, arguments: Arguments) -> int:
    """Import only that module of nq.commands, to start sooner, and call its `run`."""
    module = __import__(f"runutils.nq.commands.{name}", fromlist=["run"])
    return int(module.run(queue, arguments))


def refuse_what_mode_cannot_use(mode: str, arguments: Arguments) -> None:
    for option in ONLY_FOR_QUEUEING:
        if not (mode == "--rerun" and option == "--jobs"):
            arguments.one_of(mode, option)
    if arguments.operands and mode not in MODES_WITH_IDS:
        raise exits.Failure(f"{mode} takes no operand: '{arguments.operands[0]}'")


def nq(arguments: Arguments) -> int:
    if not arguments.words:
        output.write(2, USAGE.encode())
        return 1
    mode = arguments.one_of(*MODES)
    if not mode:
        module = "each" if arguments.has("--each") else "submit"
        return run_module(module, queue_to_fill(arguments), arguments)
    refuse_what_mode_cannot_use(mode, arguments)
    if mode in STEERING:
        return steer(mode, arguments)
    return run_module(MODULES[mode], open_queue(arguments, create=False), arguments)


TOOL = Tool("nq", OPTIONS, nq, needs_arguments=False)


def main() -> None:
    program.run(TOOL)

"""watchdog: kill a command that stalls."""

import time

from runutils.common import program
from runutils.common.cli import durations, exits, messages
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool
from runutils.common.process import loop, stack
from runutils.common.process.child import Child
from runutils.common.process.launch import Command
from runutils.common.streams import output
from runutils.common.streams.capture import Capture, Sink
from runutils.common.system import descriptors, pipes, proc, signals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runutils.watchdog.activity import Activity

# The longest time between looks at the tree's reads and writes.
IO_INTERVAL = 5.0

OPTIONS = (
    Option("-i --idle", "DUR"),
    Option("-g --grace", "DUR"),
    Option("-e --stderr"),
    Option("--io"),
    Option("-s --signal", "SIGNAL"),
    Option("--report"),
    Option("--on-stall", "CMD"),
    Option("--pty"),
    FOREGROUND,
)


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.idle = arguments.get("--idle", durations.parse_positive, 60.0)
        self.grace = arguments.get("--grace", durations.parse, 10.0)
        self.watch_stderr = arguments.has("--stderr")
        self.io = arguments.has("--io")
        self.signals = signals.sequence(arguments.all("--signal", signals.parse))
        self.report = arguments.has("--report")
        self.on_stall = arguments.text("--on-stall")
        self.pty = arguments.has("--pty")
        self.command = Command.given(arguments)


class Watched(Sink):
    """Passes a stream on, and knows when it last moved."""

    destination: int
    # Infinite during a write, as time spent waiting for a slow reader counts as progress.
    moved_at = 0.0

    def begin(self, pid: int, source: int) -> None:
        self._is_between_pipes = pipes.is_pipe(source) and pipes.is_pipe(self.destination)
        self.moved_at = time.monotonic()

    def take(self, source: int) -> int:
        before, self.moved_at = self.moved_at, float("inf")
        count = 0
        try:
            if self._is_between_pipes:
                count = output.move(source, self.destination)
            else:
                count = super().take(source)
        finally:
            self.moved_at = time.monotonic() if count else before
        return count


def watch(settings: Settings, child: Child, capture: Capture, streams: list[Watched]) -> None:
    """Wait until the command ends, or end it when it stalls.

    We wake a few times in each --idle, and take the latest of these for the last progress:

    - a watched stream moved;
    - a wrapper inside got output that it holds;
    - we were continued after a stop;
    - with --io, the command's tree read or wrote.
    """
    interval = settings.idle / 4
    if settings.io:
        interval = min(interval, IO_INTERVAL)
    held_stamp, held_at = capture.progress_at(), time.monotonic()
    activity = None
    time_left = settings.idle
    while time_left > 0 and not child.wait(min(time_left, interval)):
        if (stamp := capture.progress_at()) != held_stamp:
            held_stamp, held_at = stamp, to_monotonic(stamp)
        progress_at = max(loop.resumed_at, held_at, *(stream.moved_at for stream in streams))
        if settings.io:
            activity = sample_activity(settings, child, activity)
            if activity.moved_at is not None:
                progress_at = max(progress_at, activity.moved_at)
        elif time.monotonic() - progress_at >= interval and has_io_counters():
            # This silence may become a stall, whose message says whether --io would have helped.
            activity = sample_activity(settings, child, activity)
        else:
            activity = None
        time_left = progress_at + settings.idle - time.monotonic()
    if not child.wait(0):
        handle_stall(settings, child, hint_for(settings, activity))


def to_monotonic(wall_time: float) -> float:
    """That past moment by the monotonic clock."""
    age = max(time.time() - wall_time, 0)
    return time.monotonic() - age


def sample_activity(settings: Settings, child: Child, activity: "Activity | None") -> "Activity":
    """Take exactly one sample, as two at once would take a starting program for a reader."""
    from runutils.watchdog.activity import Activity

    if activity is None:
        leads_group = not settings.command.foreground
        return Activity(child.pid, leads_group, from_start=settings.io)
    activity.sample()
    return activity


def has_io_counters() -> bool:
    from runutils.common.system import accounting

    return accounting.is_kept()


def hint_for(settings: Settings, activity: "Activity | None") -> str | None:
    """Why there may have been progress that we did not count, if there is a likely reason."""
    if settings.io:
        if activity and activity.hidden:
            return f"not allowed to see those of {activity.hidden[0].describe()}"
        return None
    options = []
    if activity and activity.moved_at is not None:
        options.append("--io to count its reads and writes")
    if not (settings.watch_stderr or descriptors.was_closed(2)):
        options.append("-e if it shows its progress on stderr")
    return f"use {', or '.join(options)}" if options else None


def handle_stall(settings: Settings, child: Child, hint: str | None) -> None:
    """Say so, run --report and --on-stall, and end the command's tree."""
    from runutils.common.process import hooks

    missing = "output, reads or writes" if settings.io else "output"
    message = f"stalled: no {missing} for {durations.show(settings.idle)}; ending pid {child.pid}"
    messages.say(f"{message} ({hint})" if hint else message)
    child.tree()  # Note the descendants now, as the hook may orphan some.
    try:
        if settings.report:
            messages.write(tree_table(child, settings.command).encode())
        if settings.on_stall:
            hooks.run_script(settings.on_stall, {"WATCHDOG_PID": str(child.pid)}, settings.grace)
    finally:
        child.terminate(settings.signals, settings.grace)
    stack.report("stalled")


def tree_table(child: Child, command: Command) -> str:
    """The command's processes, each indented under its parent."""
    from runutils.common.system import accounting

    members = child.tree().members()[::-1]  # Reversed, as `pending` is taken from its end.
    pids = {process.pid for process in members}
    pending = [(process, "") for process in members if process.parent not in pids]
    table = f"{'PID':>7} STATE {'WCHAN':<22} COMMAND\n"
    while pending:
        process, indent = pending.pop()
        channel = accounting.wait_channel(process.pid) or "-"
        words = " ".join(proc.command_line(process.pid)).rstrip()
        if not words:  # Linux shows none during exec, or once the first thread has exited.
            words = " ".join(command.words) if process.pid == child.pid else process.describe()
        table += f"{process.pid:>7} {process.state:<5} {channel:<22} "
        table += f"{indent}{messages.printable(words)}\n"
        pending += [(each, indent + "  ") for each in members if each.parent == process.pid]
    return table


def watchdog(arguments: Arguments) -> int:
    settings = Settings(arguments)
    if settings.io and not has_io_counters():
        raise exits.Failure("--io needs Linux's /proc/PID/io, which this system lacks")
    stdout, stderr = Watched(1), None
    if settings.watch_stderr:
        stderr = stdout if output.same_destination(1, 2) else Watched(2)
    capture = Capture(stdout, stderr, settings.pty)
    child = Child(settings.command, capture)
    watch(settings, child, capture, [stdout, stderr] if stderr else [stdout])
    return child.finish().exit


TOOL = Tool("watchdog", OPTIONS, watchdog, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

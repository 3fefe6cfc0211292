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
        before, self.moved_at, count = self.moved_at, float("inf"), 0
        try:
            count = (
                output.move(source, self.destination)
                if self._is_between_pipes
                else super().take(source)
            )
        finally:
            self.moved_at = time.monotonic() if count else before
        return count


def watch(settings: Settings, child: Child, capture: Capture, streams: list[Watched]) -> None:
    """Wait until the command ends, or end it when it stalls."""
    left = idle = settings.idle
    interval = min(idle / 4, IO_INTERVAL) if settings.io else idle / 4
    touched, held_at, activity = capture.progress_at(), time.monotonic(), None
    while left > 0 and not child.wait(min(left, interval)):
        if touched != (latest := capture.progress_at()):  # A wrapper inside is holding output.
            touched, held_at = latest, time.monotonic() - max(time.time() - latest, 0)
        progress = max(loop.resumed_at, held_at, *(stream.moved_at for stream in streams))
        # Without --io we look only during a silence, to learn whether it would have helped.
        if settings.io or (time.monotonic() - progress >= interval and has_io_counters()):
            from runutils.watchdog.activity import Activity

            # One sample a turn: two at once would take a program that is starting for a reader.
            if activity:
                activity.sample()
            else:
                leads_group = not settings.command.foreground
                activity = Activity(child.pid, leads_group, from_start=settings.io)
            if settings.io:
                progress = max(progress, activity.moved_at)
        else:
            activity = None
        left = progress + idle - time.monotonic()
    if not child.wait(0):
        handle_stall(settings, child, hint_for(settings, activity))


def has_io_counters() -> bool:
    from runutils.common.system import accounting

    return accounting.is_kept()


def hint_for(settings: Settings, activity: "Activity | None") -> str:
    """The end of the line on a stall: why there may have been progress that we did not count."""
    if settings.io:
        hidden = activity.hidden if activity else None
        return f" (not allowed to see those of {hidden[0].describe()})" if hidden else ""
    options = ["--io to count its reads and writes"] if activity and activity.moved_at else []
    if not (settings.watch_stderr or descriptors.was_closed(2)):
        options.append("-e if it shows its progress on stderr")
    return f" (use {', or '.join(options)})" if options else ""


def handle_stall(settings: Settings, child: Child, hint: str) -> None:
    from runutils.common.process import hooks

    missing = "output, reads or writes" if settings.io else "output"
    cause = f"no {missing} for {durations.show(settings.idle)}"
    messages.say(f"stalled: {cause}; ending pid {child.pid}{hint}")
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

    members = child.tree().members()[::-1]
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
    streams = [Watched(1)]
    if settings.watch_stderr and not output.same_destination(1, 2):
        streams.append(Watched(2))
    capture = Capture(streams[0], streams[-1] if settings.watch_stderr else None, settings.pty)
    child = Child(settings.command, capture)
    watch(settings, child, capture, streams)
    return child.finish().exit


TOOL = Tool("watchdog", OPTIONS, watchdog, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

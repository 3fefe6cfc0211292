"""prefix: label each line of a command's output."""

import _thread
import os

from runutils.common import program
from runutils.common.cli import exits
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool, whole_number
from runutils.common.process import loop, stack
from runutils.common.process.child import Child
from runutils.common.process.launch import Command
from runutils.common.streams import output
from runutils.common.streams.capture import Capture, Pump
from runutils.common.system import descriptors
from runutils.prefix.lines import ESCAPE, Lines, Template

OPTIONS = (
    Option("-p --prefix", "TEMPLATE"),
    Option("-d --delimiter --sep", "TEXT"),
    Option("-e --also-stderr"),
    Option("-s --stream"),
    Option("-u --utc"),
    Option("--pad", "N"),
    Option("--color", "WHEN", choices="auto always never"),
    Option("--json"),
    Option("--pty"),
    FOREGROUND,
)
STREAM_NAMES = {1: b"STDOUT| ", 2: b"STDERR| "}


def color_choice(text: str) -> str:
    if text not in ("auto", "always", "never"):
        raise ValueError("expected auto, always or never")
    return text


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.command = Command.given(arguments)
        self.template = arguments.get("--prefix", os.fsencode, b"%T")
        self.delimiter = arguments.get("--delimiter", os.fsencode, b"\t")
        self.name_streams = arguments.has("--stream")
        self.also_stderr = self.name_streams or arguments.has("--also-stderr")
        self.utc = arguments.has("--utc")
        self.pad = arguments.get("--pad", whole_number(0, 1000), 0)
        self.color = arguments.get("--color", color_choice, "never")
        self.json = arguments.has("--json")
        self.pty = arguments.has("--pty")


def wants_color(settings: Settings, stream: int) -> bool:
    if settings.color != "auto":
        return settings.color == "always"
    is_declined = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return os.isatty(stream) and not is_declined


def template_for(settings: Settings, stream: int) -> Template:
    """The simplest kind of template that does what the settings ask for that stream."""
    text, after = settings.template, settings.delimiter
    if settings.json:
        from runutils.prefix.records import Records

        return Records(text, stream, settings.utc)
    before = STREAM_NAMES[stream] if settings.name_streams else b""
    color = wants_color(settings, stream)
    if color or settings.pad or ESCAPE in text + after:
        from runutils.prefix.styled import Styled

        return Styled(text, before, after, settings.utc, settings.pad, color)
    return Template(text, before, after, settings.utc)


def make_sinks(settings: Settings) -> tuple[Lines, Lines | None]:
    """The sinks for stdout and stderr. The second is None if stderr gets no labels."""

    def lines(stream: int, mutex: _thread.LockType) -> Lines:
        interactive = os.isatty(stream) and not settings.json  # Half an object is of no use.
        return Lines(stream, template_for(settings, stream), mutex, interactive)

    # A record lock does not exclude our own other thread.
    mutex = _thread.allocate_lock()
    stdout = lines(1, mutex)
    if not settings.also_stderr:
        return stdout, None
    if not output.same_destination(1, 2):
        return stdout, lines(2, _thread.allocate_lock())
    tells_streams_apart = settings.name_streams or settings.json or stdout.template.counts_lines
    if tells_streams_apart or descriptors.was_closed(1):
        return stdout, lines(2, mutex)
    return stdout, stdout  # One sink means one pipe for both, which keeps the order of the lines.


def label_stdin(arguments: Arguments, sink: Lines) -> int:
    """`prefix -`: label our own stdin, with no command."""
    if extra := arguments.operands[1:]:
        raise exits.Failure(f"unexpected argument after -: '{extra[0]}' (options go before it)")
    if arguments.has("--pty"):
        raise exits.Failure("--pty needs a command, not -")
    if descriptors.was_closed(0):
        raise exits.Failure("cannot read stdin: it is closed")
    sink.begin(os.getpid(), 0)
    pump = Pump(0, sink, 1, None)
    stop, stop_writer = os.pipe()
    task = loop.Task(pump.run, stop)
    try:
        loop.wait(lambda: task.done)
    except exits.Interrupted:
        # What has been read still goes out, as whole lines.
        pump.abandoned = True
        os.close(stop_writer)
        loop.wait(lambda: task.done, loop.PARTING_GRACE)
        raise
    if isinstance(task.error, OSError):
        raise exits.Failure(f"cannot read stdin: {task.error.strerror}")
    task.check()
    return 0


def prefix(arguments: Arguments) -> int:
    settings = Settings(arguments)
    stdout, stderr = make_sinks(settings)
    if settings.command.words[0] == "-":
        return label_stdin(arguments, stdout)
    stdout.kind = stack.KEPT if stack.is_stdout_kept() else stack.LOG
    return Child(settings.command, Capture(stdout, stderr, settings.pty)).finish().exit


TOOL = Tool("prefix", OPTIONS, prefix, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

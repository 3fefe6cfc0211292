"""prefix: label each line of a command's output."""

import _thread
import os

from common import program
from common.cli.options import FOREGROUND, Arguments, Option
from common.cli.tool import Tool
from common.process.child import Child
from common.process.launch import Command
from common.streams import output
from common.streams.capture import Capture
from prefix.lines import Lines
from prefix.template import Template

OPTIONS = (
    Option("-p --prefix", "TEMPLATE"),
    Option("-d --delimiter --sep", "TEXT"),
    Option("-e --also-stderr"),
    Option("-s --stream"),
    Option("-u --utc"),
    Option("--pty"),
    FOREGROUND,
)


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.command = Command.given(arguments)
        self.template = arguments.get("--prefix", str, "%T")
        self.delimiter = arguments.get("--delimiter", str, "\t")
        self.mark_streams = arguments.has("--stream")
        self.also_stderr = self.mark_streams or arguments.has("--also-stderr")
        self.utc = arguments.has("--utc")
        self.pty = arguments.has("--pty")


def label_stream(settings: Settings, stream: int, marker: str, turn: _thread.LockType) -> Lines:
    template = Template(
        os.fsencode(settings.template),
        before=marker.encode() if settings.mark_streams else b"",
        after=os.fsencode(settings.delimiter),
        utc=settings.utc,
    )
    return Lines(stream, template, turn)


def prefix(arguments: Arguments) -> int:
    settings = Settings(arguments)
    # A record lock does not exclude our own other thread.
    stdout_turn = _thread.allocate_lock()
    stderr_turn = stdout_turn if output.same_destination(1, 2) else _thread.allocate_lock()
    stdout = label_stream(settings, 1, "STDOUT| ", stdout_turn)
    stderr = label_stream(settings, 2, "STDERR| ", stderr_turn) if settings.also_stderr else None
    return Child(settings.command, Capture(stdout, stderr, settings.pty)).finish().exit


TOOL = Tool("prefix", OPTIONS, prefix, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

"""prefix: label each line of a command's output."""

import _thread
import os

from common import program
from common.cli.options import FOREGROUND, Arguments, Option
from common.cli.tool import Tool
from common.process import descriptors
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


def template_for(settings: Settings, marker: bytes) -> Template:
    return Template(
        os.fsencode(settings.template),
        before=marker if settings.mark_streams else b"",
        after=os.fsencode(settings.delimiter),
        utc=settings.utc,
    )


def label_streams(settings: Settings) -> tuple[Lines, Lines | None]:
    # A record lock does not exclude our own other thread.
    turn = _thread.allocate_lock()
    template = template_for(settings, b"STDOUT| ")
    stdout = Lines(1, template, turn)
    if not settings.also_stderr:
        return stdout, None
    if not output.same_destination(1, 2):
        turn = _thread.allocate_lock()
    elif not (settings.mark_streams or template.counts_lines() or descriptors.was_closed(1)):
        return stdout, stdout  # Only one pipe for both keeps the order of the lines.
    return stdout, Lines(2, template_for(settings, b"STDERR| "), turn)


def prefix(arguments: Arguments) -> int:
    settings = Settings(arguments)
    stdout, stderr = label_streams(settings)
    return Child(settings.command, Capture(stdout, stderr, settings.pty)).finish().exit


TOOL = Tool("prefix", OPTIONS, prefix, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

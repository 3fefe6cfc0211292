"""spew: emit a command's output as one block."""

import os

from runutils.common import program
from runutils.common.cli import exits, messages
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool, not_empty
from runutils.common.process import loop
from runutils.common.process.child import Child
from runutils.common.process.launch import Command
from runutils.common.streams import output
from runutils.common.streams.capture import Capture
from runutils.common.streams.spool import Held
from runutils.common.system import descriptors

OPTIONS = (Option("-o --output", "FILE"), Option("-e --stderr"), Option("-q --quiet"), FOREGROUND)


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.command = Command.given(arguments)
        self.output = arguments.get("--output", not_empty, None)
        self.quiet = arguments.has("--quiet")
        self.hold_stderr = self.quiet or arguments.has("--stderr")

    def emits_after(self, status: int) -> bool:
        return status != 0 or not self.quiet


class Block(Held):
    """Output held for one stream, and written under its lock."""

    def __init__(self, stream: int, quiet: bool) -> None:
        super().__init__(stream)
        self.destination = None if quiet else stream
        self._lock = output.Lock(stream)

    def start_streaming(self) -> None:
        self._lock.__enter__()  # Held until we exit.
        super().start_streaming()

    def emit(self) -> None:
        with self._lock:
            self.send(self.stream)


def emit(blocks: list[Block], capture: Capture, is_wanted: bool) -> None:
    """Write the blocks if they are wanted, and leave any later output to a relay.

    Raises if a block could not be held whole, and so has been streamed.
    """
    wanted = blocks if is_wanted else []
    try:
        for block in wanted:
            block.destination = block.stream
            if block.size:
                messages.log(f"emitting {block.size} bytes")
                loop.deliver(loop.Task(block.emit, needs_thread=False))
    finally:
        capture.relay()
    for block in blocks:
        if block.overflow:
            raise block.overflow


def spew_to_file(settings: Settings, path: str, stderr: Block | None) -> int:
    from runutils.spew.outfile import OutFile

    if descriptors.was_closed(1):
        descriptors.fill_closed_streams()  # Its stand-in now counts as open, and so gets a pipe.
    file = OutFile(path)
    status = exits.FAILED
    with file.new:
        capture = Capture(file, stderr)
        try:
            status = file.conclude(Child(settings.command, capture).finish())
        finally:
            emit([stderr] if stderr else [], capture, settings.emits_after(status))
    return status


def spew(arguments: Arguments) -> int:
    settings = Settings(arguments)
    stderr = Block(2, settings.quiet) if settings.hold_stderr else None
    if settings.output:
        return spew_to_file(settings, settings.output, stderr)
    stdout = Block(1, settings.quiet)
    # Stderr would tear other blocks in a shared file or pipe; on a terminal it carries prompts.
    if output.same_destination(1, 2) and (stderr or not os.isatty(2)):
        stderr = stdout
    capture = Capture(stdout, stderr)
    result = Child(settings.command, capture).finish()
    blocks = [stdout, stderr] if stderr else [stdout]
    emit(blocks, capture, settings.emits_after(result.status))
    return result.exit


TOOL = Tool("spew", OPTIONS, spew, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

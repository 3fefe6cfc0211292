"""Starts the command for one of a worker's lines, with its variables and its output."""

import os
import time
from typing import NamedTuple

from runutils.common.process import stack
from runutils.common.process.child import Child
from runutils.common.process.launch import Command, Program
from runutils.common.streams import output
from runutils.common.streams.capture import Capture, Sink
from runutils.common.streams.lazy import LazyCapture
from runutils.common.streams.status import Status
from runutils.common.system.signals import signal
from runutils.lq.client.leases import Lease
from runutils.lq.client.results import Block
from runutils.lq.client.settings import Settings

# The server keeps a KiB of stderr. Given more, it knows to cut at the start of a character.
ERROR_BYTES = 1025
# After a command that ended sooner than this, starting the next one quickly is worth its risk.
_BRIEF_RUN = 0.05
# For this long, one search of PATH serves the commands that follow.
_SEARCH_LASTS = 0.1


class StderrTail(Sink):
    """Passes a command's stderr on, and keeps the end of it."""

    kind = stack.LOG

    def __init__(self, display: Sink | None) -> None:
        super().__init__(2)
        self.kept = b""
        self._pass_on = (display or Sink(2)).write

    def write(self, data: bytes) -> None:
        self.kept = (self.kept + data)[-ERROR_BYTES:]
        self._pass_on(data)


class Run(NamedTuple):
    """One attempt at a line."""

    child: Child
    lease: Lease
    slot: int
    started: float
    capture: Capture
    stderr: StderrTail
    # Its stdout, if that is held.
    block: Block | None


class Starter:
    """Keeps what every start needs, so that it is not looked up again for each line."""

    def __init__(self, settings: Settings, status: Status) -> None:
        self._settings = settings
        self._status = status
        self._environment = dict(os.environb)
        self._on_terminal = os.isatty(2)
        self._stdout_kind = stack.kind_of(1)
        self._devnull = os.open(os.devnull, os.O_RDONLY)
        self._program: Program | None = None
        self._search_again_at = 0.0
        self._runs_are_brief = False

    def start(self, lease: Lease, slot: int) -> Run:
        """Raise CannotStart if the command cannot run, or Failure if no process can be had."""
        words = self._settings.command_for(lease.line)
        command = Command(
            words,
            variables={"LQ_SLOT": str(slot), "LQ_ATTEMPT": str(lease.attempt)},
            spawn_env=self._environment if self._runs_are_brief else None,
            program=self._find(words[0]),
        )
        block = Block(self._stdout_kind) if self._settings.holds else None
        stderr = StderrTail(self._sink_for(2))
        capture = LazyCapture(block or self._sink_for(1), stderr, pty=self._on_terminal)
        started = time.monotonic()
        child = Child(command, capture, stdin=self._devnull)
        if self._settings.grace:
            child.withhold(signal.SIGTERM)
        return Run(child, lease, slot, started, capture, stderr, block)

    def note_duration(self, seconds: float) -> None:
        """Learn how long the latest command took, which decides how the next is started."""
        self._runs_are_brief = seconds < _BRIEF_RUN

    def _find(self, name: str) -> Program:
        last, now = self._program, time.monotonic()
        is_recent = now < self._search_again_at
        if last and last.name == name and is_recent and os.access(last.path, os.X_OK):
            return last
        self._program, self._search_again_at = Program(name), now + _SEARCH_LASTS
        return self._program

    def _sink_for(self, stream: int) -> Sink | None:
        """On a terminal, commands write through the status line."""
        return self._status if self._status.is_live and output.same_destination(stream, 2) else None

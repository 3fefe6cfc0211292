"""lq work: run a command for each leased line, and tell how it went."""

import errno
import os
from contextlib import suppress
from typing import NamedTuple

from common.cli import exits
from common.process import executable, loop, signals
from common.process.child import Child
from common.process.launch import Command
from common.process.signals import signal
from common.streams import output
from common.streams.capture import Capture
from lq.client.display import Display
from lq.client.leases import Lease, Leases, Terms
from lq.client.remote import DONE, FAILED, TODO, Remote

# How long commands have between the signal that stops us and KILL.
STOP_GRACE = 5.0


class Settings(NamedTuple):
    command: list[str]
    jobs: int
    drain: bool
    lease: float
    tries: int

    @property
    def line_names_program(self) -> bool:
        return "{}" in self.command[0]

    def command_for(self, line: bytes) -> list[str]:
        text = os.fsdecode(line)
        if any("{}" in word for word in self.command):
            return [word.replace("{}", text) for word in self.command]
        return [*self.command, text]


class Worker:
    def __init__(self, settings: Settings, remote: Remote) -> None:
        program = settings.command[0]
        # A quoted command line would fail for every line, and one given to sh could be subverted.
        if " " in program.strip() and not (os.path.isabs(program) or os.path.exists(program)):
            cure = "no shell is involved: use sh -c '... \"$1\"' sh {}"
            raise executable.CannotStart(
                f"command not found: '{program}' ({cure})", exits.NOT_FOUND
            )
        if not settings.line_names_program:
            executable.find(program)
        self._settings = settings
        self._running: dict[Child, Lease] = {}
        self._stop_signal = 0
        loop.add_listener(self._on_signal)
        self._display = Display(remote)
        terms = Terms(settings.jobs, settings.lease, settings.tries, settings.drain)
        self._leases = Leases(remote, terms, self._display.say)

    def run(self) -> int:
        try:
            while not self._stop_signal and self._leases.check():
                self._start_arrived()
                loop.wait(self._has_news)
                self._end_taken()
                self._settle_ended()
        finally:
            self._leases.stop_fetching()
            self._end_commands()
            self._leases.close()
            self._display.close()
        if self._stop_signal in signals.INTERRUPTS:
            return -self._stop_signal
        return self._stop_signal and exits.SIGNALLED + self._stop_signal

    def _on_signal(self, number: int, _from_terminal: bool) -> None:
        """Runs before each Child forwards the signal."""
        if number in signals.ENDING:
            self._stop_signal = number
            self._note_descendants()
        elif signals.asks_to_end(number) and self._running:
            self._note_descendants()
        elif (number in signals.STOPS or signals.asks_to_end(number)) and not self._running:
            loop.act_as_usual(number)

    def _has_news(self) -> bool:
        has_ended = any(child.ended or lease.is_taken for child, lease in self._running.items())
        return bool(self._stop_signal) or has_ended or self._leases.has_news

    def _start_arrived(self) -> None:
        arrived = self._leases.arrived
        while arrived:
            # It leaves the list last, so that it is given back if we fail.
            try:
                self._running[self._start(arrived[0].line)] = arrived[0]
            except executable.CannotStart as failure:
                self._leases.settle(arrived[0], self._blame_line(failure))
            arrived.popleft()

    def _start(self, line: bytes) -> Child:
        command = Command(self._settings.command_for(line))
        capture = Capture(self._display.sink_for(1), self._display.sink_for(2), pty=True)
        with open(os.devnull, "rb") as nothing:
            return Child(command, capture, stdin=nothing.fileno())

    def _end_taken(self) -> None:
        for child, lease in self._running.items():
            if lease.is_taken and not child.ended:
                line = os.fsdecode(lease.line)
                self._display.say(f"another holder has taken it, so its command is ended: '{line}'")
                child.terminate(signals.DEFAULT_SEQUENCE, STOP_GRACE)

    def _settle_ended(self) -> None:
        for child in [child for child in self._running if child.ended]:
            if child.told_to_end:
                # A Ctrl-C may reach only a command that holds the terminal.
                self._stop_signal = self._stop_signal or child.told_to_end[0]
                continue
            lease, target = self._running.pop(child), TODO
            try:
                target = self._verdict(child)
            finally:
                self._leases.settle(lease, target)

    def _verdict(self, child: Child) -> str:
        """The queue that the command's line goes to. Only a fault of its own fails a line."""
        try:
            status = child.finish(0).status
        except executable.CannotStart as failure:
            return self._blame_line(failure)
        if status and not (output.has_reader(1) and output.has_reader(2)):
            self._stop_signal = self._stop_signal or signal.SIGPIPE
            return TODO
        return FAILED if status else DONE

    def _blame_line(self, failure: executable.CannotStart) -> str:
        if not self._settings.line_names_program and failure.code != errno.E2BIG:
            raise failure
        self._display.say(str(failure))
        return FAILED

    def _note_descendants(self) -> None:
        """Find each command's descendants now: once their parents end, they cannot be traced."""
        for child in self._running:
            child.tree()

    def _end_commands(self) -> None:
        self._note_descendants()
        for child in self._running:
            if not child.told_to_end:
                child.send(signal.SIGTERM)
        deadline = loop.deadline_after(STOP_GRACE)
        for child, lease in self._running.items():
            grace = loop.remaining(deadline) or 0
            child.terminate([signal.SIGCONT, signal.SIGKILL], grace)
            with suppress(exits.Failure):
                child.finish(0)
            self._leases.settle(lease, TODO)

"""lq work: run a command for each leased line, and report how it went."""

import errno
import os
import shlex
import time
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs.template import Refused
from runutils.common.process import loop, programs, stack
from runutils.common.process.child import Child
from runutils.common.process.launch import Command, Program
from runutils.common.streams import output
from runutils.common.streams.capture import Capture, Sink
from runutils.common.streams.lazy import LazyCapture
from runutils.common.streams.status import Status
from runutils.common.system import pipes, signals
from runutils.common.system.signals import signal
from runutils.lq.client.connection import counts_of
from runutils.lq.client.leases import Lease, Leases, Outcome
from runutils.lq.client.results import Block, Writer
from runutils.lq.client.settings import Settings

# How long commands have between the signal that stops us and KILL.
STOP_GRACE = 5.0
# After a command that ended sooner than this, starting the next one quickly is worth its risk.
BRIEF_RUN = 0.05
# timeout(1) sends TERM to us and then to our group, which is no second signal.
SAME_SIGNAL = 0.05
# The server keeps a KiB of stderr. Given more, it knows to cut at the start of a character.
ERROR_BYTES = 1025
_LAST_COUNTS_TIMEOUT = 1.0
_FULL_PAUSE = 1.0
# For this long, one search of PATH serves the commands that follow.
_SEARCH_LASTS = 0.1


def run_work(arguments: Arguments) -> int:
    return Worker(Settings(arguments)).run()


class Tail(Sink):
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
    child: Child
    lease: Lease
    slot: int
    started: float
    capture: Capture
    stderr: Tail
    # Its stdout, if that is held.
    block: Block | None


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._environment = dict(os.environb)
        self._program: Program | None = None
        self._search_again_at = 0.0
        self._on_terminal = os.isatty(2)
        self._stdout_kind = stack.kind_of(1)
        self._running: list[Run] = []
        self._failed = self._failed_in_a_row = 0
        self._is_halted = self._runs_are_brief = False
        # The signal that stops us, when it came, and when the running commands must be ended.
        self._stop_signal = 0
        self._signalled_at = 0.0
        self._end_at: float | None = None
        self._devnull = os.open(os.devnull, os.O_RDONLY)
        loop.add_listener(self._on_signal)
        self._status = Status(2)
        self._counts = ""
        self._status.follow(self._count)
        self._writer = Writer(self._status) if settings.holds else None
        # The runs that are over, and whose lines are settled once their blocks are written.
        self._unwritten: dict[Block, tuple[Run, Outcome]] = {}
        if settings.drain:
            settings.server.watch_for_setback(self._status.say)
        self._leases = Leases(settings, self._status.say)

    def run(self) -> int:
        try:
            while not (self._stop_signal or self._is_halted) and self._leases.check():
                self._start_pending()
                self._handle_events()
            self._leases.stop_fetching()
            while (self._running or self._unwritten) and loop.remaining(self._end_at) != 0:
                self._leases.give_back_pending()
                self._leases.check()
                self._handle_events()
        finally:
            self._leases.stop_fetching()
            self._end_commands()
            self._finish_writing()
            self._leases.close()
            if self._status.is_live:
                with suppress(exits.Failure):
                    loop.call(self._count, timeout=_LAST_COUNTS_TIMEOUT)
            self._status.close(self._counts)
            self._print_summary()
        if self._stop_signal in signals.INTERRUPTS:
            return -self._stop_signal
        if self._stop_signal:
            return exits.SIGNALLED + self._stop_signal
        if self._settings.server.has_gone_back:
            return exits.FAILED
        return 1 if self._is_halted or self._failed else 0

    def _on_signal(self, number: int, _from_terminal: bool) -> None:
        """Note a signal, before each Child forwards it."""
        if number == signal.SIGTERM and self._settings.grace and not self._stop_signal:
            self._stop_signal, self._signalled_at = number, time.monotonic()
            self._end_at = loop.deadline_after(self._settings.grace)
        elif number in signals.ENDING:
            if number != signal.SIGTERM or time.monotonic() > self._signalled_at + SAME_SIGNAL:
                self._stop(number)
                self._note_descendants()
        elif signals.asks_to_end(number) and self._running:
            self._note_descendants()
        elif (number in signals.STOPS or signals.asks_to_end(number)) and not self._running:
            loop.act_as_usual(number)

    def _stop(self, number: int) -> None:
        self._stop_signal, self._end_at = number, time.monotonic()

    def _handle_events(self) -> None:
        end_at = self._end_at

        def has_events() -> bool:
            if self._end_at != end_at or self._leases.has_events or self._finished():
                return True
            if self._writer and (self._writer.written or self._writer.task.done):
                return True
            return any(run.lease.is_taken and not run.child.ended for run in self._running)

        loop.wait(has_events, loop.remaining(end_at))
        self._end_taken()
        self._settle_ended()
        self._settle_written()

    def _finished(self) -> list[Run]:
        """Return the commands that have ended and whose output is written, daemons aside."""
        return [run for run in self._running if run.child.ended and run.capture.stop()]

    def _start_pending(self) -> None:
        pending = self._leases.pending
        while pending and not self._is_halted:
            # It leaves the list last, so that it is given back if we fail.
            try:
                self._start(pending[0])
            except programs.CannotStart as failure:
                self._leases.settle(pending[0], self._outcome_of_failed_start(pending[0], failure))
            except exits.Failure:
                if not self._running:
                    raise
                # No process or thread can be had now. The line waits, and the others go on.
                loop.wait(lambda: self._stop_signal or self._finished(), _FULL_PAUSE)
                return
            pending.popleft()

    def _start(self, lease: Lease) -> None:
        busy = {run.slot for run in self._running}
        slot = next(slot for slot in count(1) if slot not in busy)
        words = self._settings.command_for(lease.line)
        command = Command(
            words,
            variables={
                "LQ_SLOT": str(slot),
                "LQ_ATTEMPT": str(lease.attempt),
            },
            spawn_env=self._environment if self._runs_are_brief else None,
            program=self._find(words[0]),
        )
        block = Block(self._stdout_kind) if self._writer else None
        stderr = Tail(self._sink_for(2))
        capture = LazyCapture(block or self._sink_for(1), stderr, pty=self._on_terminal)
        started = time.monotonic()
        child = Child(command, capture, stdin=self._devnull)
        if self._settings.grace:
            child.withhold(signal.SIGTERM)
        self._running.append(Run(child, lease, slot, started, capture, stderr, block))
        if self._writer and block:
            self._writer.watch(block)

    def _find(self, name: str) -> Program:
        last, now = self._program, time.monotonic()
        is_recent = now < self._search_again_at
        if last and last.name == name and is_recent and os.access(last.path, os.X_OK):
            return last
        self._program, self._search_again_at = Program(name), now + _SEARCH_LASTS
        return self._program

    def _end_taken(self) -> None:
        for run in self._running:
            if run.lease.is_taken and not run.child.ended:
                line = os.fsdecode(run.lease.line)
                self._status.say(f"another holder has taken it, so its command is ended: '{line}'")
                run.child.terminate(signals.DEFAULT_SEQUENCE, STOP_GRACE)

    def _settle_ended(self) -> None:
        for run in self._finished():
            if run.child.told_to_end:
                # A Ctrl-C may reach only a command that holds the terminal.
                self._stop(self._stop_signal or run.child.told_to_end[0])
                continue
            self._running.remove(run)
            outcome = Outcome()
            try:
                outcome = self._outcome(run)
            finally:
                if self._stop_signal or self._is_halted:
                    self._leases.stop_fetching()
                self._conclude(run, outcome)

    def _conclude(self, run: Run, outcome: Outcome) -> None:
        """Settle the run's line, but not before its output is written."""
        settle, is_final = partial(self._leases.settle, run.lease, outcome), outcome.to != "waiting"
        if self._writer and run.block and self._writer.send(run.block, is_final, settle):
            self._unwritten[run.block] = run, outcome
        else:
            settle()
            run.capture.relay()

    def _settle_written(self) -> None:
        """A line whose output could not be written is given back, and we stop."""
        while self._writer and self._writer.written:
            block = self._writer.written.popleft()
            run, outcome = self._unwritten.pop(block)
            if block.error:
                self._leases.stop_fetching()
                self._leases.settle(run.lease, Outcome() if block.destination == 1 else outcome)
                if isinstance(block.error, exits.Failure):
                    raise block.error
                self._stop(self._stop_signal or signal.SIGPIPE)
            run.capture.relay()
        if self._writer:
            self._writer.task.check()

    def _finish_writing(self) -> None:
        """We are on our way out, so a stalled reader gets only a moment."""
        if writer := self._writer:
            loop.wait(lambda: len(writer.written) == len(self._unwritten), loop.PARTING_GRACE)
            while writer.written:
                with suppress(exits.Failure):
                    self._settle_written()
            for run, _ in self._unwritten.values():
                self._leases.settle(run.lease, Outcome())

    def _outcome(self, run: Run) -> Outcome:
        """Decide where the command's line goes. It is given back if it is not at fault."""
        seconds = round(time.monotonic() - run.started, 3)
        self._runs_are_brief = seconds < BRIEF_RUN
        try:
            status = run.child.finish(0).status
        except programs.CannotStart as failure:
            return self._outcome_of_failed_start(run.lease, failure)
        if run.lease.is_taken:
            return Outcome()
        if status == 0:
            self._failed_in_a_row = 0
            return Outcome("done", status, seconds)
        if not (pipes.has_reader(1) and pipes.has_reader(2)):
            self._stop(self._stop_signal or signal.SIGPIPE)
            return Outcome()
        outcome = Outcome("failed", status, seconds, run.stderr.kept)
        if run.lease.attempt <= self._settings.retries:
            delay = self._settings.delay_after(run.lease.attempt)
            outcome = outcome._replace(to="waiting", delay=round(delay, 3))
        return self._count_failure(run.lease, outcome)

    def _sink_for(self, stream: int) -> Sink | None:
        """On a terminal, commands write through the status line."""
        return self._status if self._status.is_live and output.same_destination(stream, 2) else None

    def _count(self) -> str:
        counts = counts_of(self._settings.queue, self._settings.server.sizes()).items()
        shown = (f"{count} {state}" for state, count in counts if count or state != "delayed")
        self._counts = ", ".join(shown)
        return self._counts

    def _outcome_of_failed_start(self, lease: Lease, failure: programs.CannotStart) -> Outcome:
        """Fail the line if it is why the command cannot start, or else raise the failure."""
        is_bad_line = isinstance(failure, Refused) or failure.code == errno.E2BIG
        if not (is_bad_line or self._settings.template.names_program):
            self._leases.stop_fetching()
            raise failure
        self._status.say(str(failure))
        error = os.fsencode(str(failure))[-ERROR_BYTES:]
        return self._count_failure(lease, Outcome("failed", failure.status, 0, error))

    def _count_failure(self, lease: Lease, outcome: Outcome) -> Outcome:
        self._failed += outcome.to == "failed"
        # Retries bunch at the end of a queue, where they say nothing about this worker.
        self._failed_in_a_row += lease.attempt == 1
        if self._failed_in_a_row == self._settings.halt_after:
            self._is_halted = True
            self._leases.stop_fetching()
        return outcome

    def _note_descendants(self) -> None:
        """Find each command's descendants now: once their parents end, they cannot be traced."""
        for run in self._running:
            run.child.tree()

    def _end_commands(self) -> None:
        self._note_descendants()
        for run in self._running:
            if not run.child.told_to_end:
                run.child.send(signal.SIGTERM)
        deadline = loop.deadline_after(STOP_GRACE)
        for run in self._running:
            run.child.terminate([signal.SIGCONT, signal.SIGKILL], loop.remaining(deadline) or 0)
            with suppress(exits.Failure):
                run.child.finish(0)
            self._conclude(run, Outcome())

    def _print_summary(self) -> None:
        settings, parts = self._settings, []
        if self._is_halted:
            parts.append(f"halted after {_counted(settings.halt_after or 0, 'failure')} in a row")
        if self._failed:
            url = shlex.quote(settings.server.url_of(settings.queue + b".failed"))
            parts.append(f"{_counted(self._failed, 'line')} failed; see: lq list --long {url}")
        if self._leases.found_no_queue and os.isatty(2):
            parts.append(f"no such queue, so nothing to do: '{os.fsdecode(settings.queue)}'")
        if parts:
            messages.say("; ".join(parts))


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

"""lq work: run a command for each leased line, and report how it went.

This module is the main thread's loop. A line passes through these others:

1. leases.py leases it, and renews the lease in the background.
2. runs.py starts its command.
3. tally.py decides where it goes, once the command has ended.
4. results.py writes its stdout, if that was held.
5. leases.py settles it with the server.

A line is never failed for something that is not its fault. If the worker is stopped, or cannot
write the output, it gives the line back. If it is KILLed, the line returns when its lease expires.
"""

import errno
import os
import time
from contextlib import suppress
from functools import partial
from itertools import count

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs.template import Refused
from runutils.common.process import loop, programs
from runutils.common.streams.status import Status
from runutils.common.system import pipes, signals
from runutils.common.system.signals import signal
from runutils.lq.client.leases import GIVE_BACK, Lease, Leases, Outcome
from runutils.lq.client.progress import Progress
from runutils.lq.client.results import Block, Writer
from runutils.lq.client.runs import Run, Starter
from runutils.lq.client.settings import Settings
from runutils.lq.client.tally import Tally

# How long commands have between the signal that stops us and KILL.
STOP_GRACE = 5.0
# timeout(1) sends TERM to us and then to our group, which is no second signal.
SAME_SIGNAL = 0.05
# How long to wait before trying again, at the limit on processes.
_FULL_PAUSE = 1.0


def run_work(arguments: Arguments) -> int:
    return Worker(Settings(arguments)).run()


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: list[Run] = []
        # The signal that stops us, when it came, and when the running commands must be ended.
        self._stop_signal: int | None = None
        self._signalled_at = 0.0
        self._end_at: float | None = None
        loop.add_listener(self._on_signal)
        self._status = Status(2)
        self._starter = Starter(settings, self._status)
        self._tally = Tally(settings)
        self._progress = Progress(settings, self._status)
        self._writer = Writer(self._status) if settings.holds else None
        # The runs that are over, and whose lines are settled once their blocks are written.
        self._unwritten: dict[Block, tuple[Run, Outcome]] = {}
        if settings.drain:
            settings.server.watch_for_setback(self._status.say)
        self._leases = Leases(settings, self._status.say)

    def run(self) -> int:
        try:
            self._take_lines()
            self._let_commands_finish()
        finally:
            self._leases.stop_fetching()
            self._end_commands()
            self._finish_writing()
            self._leases.close()
            self._progress.close()
            self._print_summary()
        return self._exit_status()

    @property
    def _is_stopping(self) -> bool:
        return self._stop_signal is not None or self._tally.is_halted

    def _take_lines(self) -> None:
        """Run lines until a signal, --halt-after or --drain ends the work."""
        while not self._is_stopping and self._leases.check():
            self._start_pending()
            self._handle_events()
        self._leases.stop_fetching()

    def _let_commands_finish(self) -> None:
        """Start no more lines, and wait for the running ones for as long as a signal allows."""
        while (self._running or self._unwritten) and loop.remaining(self._end_at) != 0:
            self._leases.give_back_pending()
            self._leases.check()
            self._handle_events()

    def _exit_status(self) -> int:
        if self._stop_signal is not None:
            if self._stop_signal in signals.INTERRUPTS:
                return -self._stop_signal  # To die of it, so that the caller's script stops too.
            return exits.SIGNALLED + self._stop_signal
        if self._settings.server.has_gone_back:
            return exits.FAILED
        return 1 if self._tally.is_halted or self._tally.failed else 0

    def _on_signal(self, number: int, _from_terminal: bool) -> None:
        """Note a signal, before each Child forwards it.

        - The first TERM under --grace stops us, and leaves the commands that long to finish.
        - Any other signal of ENDING stops us at once, unless it only repeats that TERM.
        - The rest are for the commands. While none runs, they do to us what they usually do.
        """
        if number == signal.SIGTERM and self._settings.grace and self._stop_signal is None:
            self._stop_signal, self._signalled_at = number, time.monotonic()
            self._end_at = loop.deadline_after(self._settings.grace)
        elif number in signals.ENDING:
            is_soon_after = time.monotonic() <= self._signalled_at + SAME_SIGNAL
            if not (number == signal.SIGTERM and is_soon_after):
                self._stop_signal, self._end_at = number, time.monotonic()
                self._note_descendants()
        elif self._running:
            if signals.asks_to_end(number):
                self._note_descendants()
        elif number in signals.STOPS or signals.asks_to_end(number):
            loop.act_as_usual(number)

    def _stop_as_if_by(self, number: int) -> None:
        """Stop at once. A signal that came earlier still decides our exit status."""
        if self._stop_signal is None:
            self._stop_signal = number
        self._end_at = time.monotonic()

    def _handle_events(self) -> None:
        """Wait until something happens to a line, a command or the worker, and deal with it."""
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
        while pending and not self._tally.is_halted:
            # It leaves the list last, so that it is given back if we fail.
            try:
                self._start(pending[0])
            except programs.CannotStart as failure:
                outcome = self._outcome_of_failed_start(pending[0], failure)
                if self._tally.is_halted:
                    self._leases.stop_fetching()
                self._leases.settle(pending[0], outcome)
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
        self._running.append(run := self._starter.start(lease, slot))
        if self._writer and run.block:
            self._writer.watch(run.block)

    def _end_taken(self) -> None:
        """End the commands whose lines now have another holder."""
        for run in self._running:
            if run.lease.is_taken and not run.child.ended:
                line = os.fsdecode(run.lease.line)
                self._status.say(f"another holder has taken it, so its command is ended: '{line}'")
                run.child.terminate(signals.DEFAULT_SEQUENCE, STOP_GRACE)

    def _settle_ended(self) -> None:
        for run in self._finished():
            if run.child.told_to_end:
                # A Ctrl-C may reach only a command that holds the terminal.
                self._stop_as_if_by(run.child.told_to_end[0])
                continue
            self._running.remove(run)
            outcome = GIVE_BACK
            try:
                outcome = self._outcome(run)
            finally:
                # First, or the request that settles this line would lease another.
                if self._is_stopping:
                    self._leases.stop_fetching()
                self._conclude(run, outcome)

    def _conclude(self, run: Run, outcome: Outcome) -> None:
        """Settle the run's line, but not before its output is written."""
        settle = partial(self._leases.settle, run.lease, outcome)
        is_final = outcome.to != "waiting"
        if self._writer and run.block and self._writer.send(run.block, is_final, settle):
            self._unwritten[run.block] = run, outcome
        else:
            settle()
            run.capture.relay()

    def _settle_written(self) -> None:
        """Finish the runs whose blocks the writer is done with. If it failed at one, we stop."""
        while self._writer and self._writer.written:
            block = self._writer.written.popleft()
            run, outcome = self._unwritten.pop(block)
            if block.error:
                self._leases.stop_fetching()
                # A line whose result is gone must run again. One that is to be retried will anyway.
                is_result = block.destination == 1
                self._leases.settle(run.lease, GIVE_BACK if is_result else outcome)
                if isinstance(block.error, exits.Failure):
                    raise block.error
                self._stop_as_if_by(signal.SIGPIPE)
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
                self._leases.settle(run.lease, GIVE_BACK)

    def _outcome(self, run: Run) -> Outcome:
        """Decide where the command's line goes. It is given back if it is not at fault."""
        seconds = round(time.monotonic() - run.started, 3)
        self._starter.note_duration(seconds)
        try:
            status = run.child.finish(0).status
        except programs.CannotStart as failure:
            return self._outcome_of_failed_start(run.lease, failure)
        if run.lease.is_taken:
            return GIVE_BACK
        if status == 0:
            return self._tally.succeed(seconds)
        if not (pipes.has_reader(1) and pipes.has_reader(2)):
            # The command has probably failed because our reader has left.
            self._stop_as_if_by(signal.SIGPIPE)
            return GIVE_BACK
        return self._tally.fail(run, status, seconds)

    def _outcome_of_failed_start(self, lease: Lease, failure: programs.CannotStart) -> Outcome:
        """Fail the line if it is why the command cannot start, or else raise the failure."""
        is_bad_line = isinstance(failure, Refused) or failure.code == errno.E2BIG
        if not (is_bad_line or self._settings.template.names_program):
            self._leases.stop_fetching()
            raise failure
        self._status.say(str(failure))
        return self._tally.fail_to_start(lease, failure)

    def _note_descendants(self) -> None:
        """Find each command's descendants now: once their parents end, they cannot be traced."""
        for run in self._running:
            run.child.tree()

    def _end_commands(self) -> None:
        """End the commands that still run, with TERM and then KILL, and give their lines back."""
        self._note_descendants()
        for run in self._running:
            if not run.child.told_to_end:
                run.child.send(signal.SIGTERM)
        deadline = loop.deadline_after(STOP_GRACE)
        for run in self._running:
            run.child.terminate([signal.SIGCONT, signal.SIGKILL], loop.remaining(deadline) or 0)
            with suppress(exits.Failure):
                run.child.finish(0)
            self._conclude(run, GIVE_BACK)

    def _print_summary(self) -> None:
        parts = self._tally.summary()
        if self._leases.found_no_queue and os.isatty(2):
            parts.append(f"no such queue, so nothing to do: '{os.fsdecode(self._settings.queue)}'")
        if parts:
            messages.say("; ".join(parts))

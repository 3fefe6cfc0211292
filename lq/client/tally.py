"""Decides where a line goes once it has run, and counts the worker's failures."""

import os
import shlex

from runutils.common.process.programs import CannotStart
from runutils.lq.client.leases import Lease, Outcome
from runutils.lq.client.runs import ERROR_BYTES, Run
from runutils.lq.client.settings import Settings


class Tally:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # How many lines have failed for good.
        self.failed = 0
        self._failed_in_a_row = 0
        # Whether --halt-after has been reached.
        self.is_halted = False

    def succeed(self, seconds: float) -> Outcome:
        self._failed_in_a_row = 0
        return Outcome("done", status=0, seconds=seconds)

    def fail(self, run: Run, status: int, seconds: float) -> Outcome:
        """The line waits for a retry if it has any left, and else has failed."""
        attempt, error = run.lease.attempt, run.stderr.kept
        self._count_towards_halt(run.lease)
        if attempt <= self._settings.retries:
            delay = round(self._settings.delay_after(attempt), 3)
            return Outcome("waiting", status, seconds, error, delay)
        self.failed += 1
        return Outcome("failed", status, seconds, error)

    def fail_to_start(self, lease: Lease, failure: CannotStart) -> Outcome:
        """A line that keeps its own command from starting is not retried."""
        self._count_towards_halt(lease)
        self.failed += 1
        error = os.fsencode(str(failure))[-ERROR_BYTES:]
        return Outcome("failed", failure.status, seconds=0, error=error)

    def _count_towards_halt(self, lease: Lease) -> None:
        # Retries bunch at the end of a queue, where they say nothing about this worker.
        if lease.attempt == 1:
            self._failed_in_a_row += 1
        if self._failed_in_a_row == self._settings.halt_after:
            self.is_halted = True

    def summary(self) -> list[str]:
        """Return what there is to say of the failures, as the worker exits."""
        settings, parts = self._settings, []
        if self.is_halted and settings.halt_after:
            parts.append(f"halted after {_counted(settings.halt_after, 'failure')} in a row")
        if self.failed:
            url = shlex.quote(settings.server.url_of(settings.queue + b".failed"))
            parts.append(f"{_counted(self.failed, 'line')} failed; see: lq list --long {url}")
        return parts


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"

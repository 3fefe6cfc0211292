"""lq work: lease lines, run a command for each, and report how it went.

Commands are started and watched on the main thread; each request to the server has its own.
"""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from common import command, exits, loop, signals
from common.child import Child
from common.signals import signal
from lq.display import Display
from lq.remote import DONE, FAILED, RUNNING, TODO, Remote, Unreachable

Answer = TypeVar("Answer")

# A server that has never answered is more likely a typo than a restart.
FIRST_CONTACT_PATIENCE = 5.0
# On a signal: for commands to end, and then for the server to take their lines back.
STOP_GRACE = 5.0
LONGEST_RETRY_PAUSE = 1.0
IDLE_WAIT = 50.0
# Nothing tells a draining worker that another has settled the last line, so it looks.
DRAIN_WAIT = 1.0


class Settings(NamedTuple):
    command: list[str]
    jobs: int
    drain: bool
    lease: float
    tries: int

    def command_for(self, line: bytes) -> list[str]:
        text = os.fsdecode(line)
        if any("{}" in word for word in self.command):
            return [word.replace("{}", text) for word in self.command]
        return [*self.command, text]


class Worker:
    def __init__(self, settings: Settings, remote: Remote) -> None:
        self._settings = settings
        self._remote = remote
        self._display = Display()
        self._running: dict[Child, bytes] = {}
        self._settling: dict[loop.Task, bytes] = {}
        self._fetch: loop.Task | None = None
        self._fetched: list[bytes] = []
        self._fetch_looks_for_end = False
        self._is_drained = False
        self._stop_signal = 0
        self._is_stopping = False
        self._give_up_at = loop.deadline_after(FIRST_CONTACT_PATIENCE)
        self._is_cut_off = False

    def run(self) -> int:
        if "{}" not in self._settings.command[0]:
            command.find(self._settings.command[0])
        loop.start()
        loop.listeners.append(self._on_signal)
        renewer = loop.Task(self._renew_for_ever)
        if self._display.is_live:
            loop.Task(self._show_counts_for_ever)
        try:
            while not self._stop_signal and not (self._is_drained and self._is_idle()):
                self._fetch_if_free()
                loop.wait(lambda: self._has_news() or renewer.done)
                renewer.check()
                self._settle_ended()
                self._start_fetched()
        finally:
            self._stop()
        if self._stop_signal in signals.INTERRUPTS:
            return -self._stop_signal
        return self._stop_signal and exits.SIGNALLED + self._stop_signal

    def _on_signal(self, number: int, _from_terminal: bool) -> None:
        if number in signals.ENDING:
            self._stop_signal = number  # Each Child forwards it.
        elif number in signals.STOPS and not self._running:
            loop.act_as_usual(number)

    def _is_idle(self) -> bool:
        return not self._running and not self._settling

    def _has_news(self) -> bool:
        tasks = [*self._settling, *([self._fetch] if self._fetch else [])]
        ended = any(child.ended for child in self._running)
        return bool(self._stop_signal) or ended or any(task.done for task in tasks)

    def _fetch_if_free(self) -> None:
        # A line counts until it is settled, so that no more than -j are ever leased.
        free = self._settings.jobs - len(self._running) - len(self._settling)
        looks_for_end = self._settings.drain and self._is_idle()
        if self._fetch is None and free:
            self._remote.allow_wait()
            self._fetch = loop.Task(self._lease, free, looks_for_end)
            self._fetch_looks_for_end = looks_for_end
        elif self._fetch and looks_for_end and not self._fetch_looks_for_end:
            self._remote.interrupt_wait()

    def _lease(self, count: int, looks_for_end: bool) -> None:
        settings = self._settings

        def lease(wait: float) -> list[bytes]:
            if self._is_stopping:
                return []
            return self._remote.lease(count, settings.lease, settings.tries, wait)

        if looks_for_end or self._give_up_at:
            self._fetched = self._persist(partial(lease, 0))
            if self._fetched or self._is_stopping:
                return
        if looks_for_end:
            sizes = self._persist(self._remote.sizes)
            self._is_drained = not sizes[TODO] and not sizes[RUNNING]
        if not self._is_drained:
            wait = DRAIN_WAIT if settings.drain else IDLE_WAIT
            self._fetched = self._persist(partial(lease, wait))

    def _start_fetched(self) -> None:
        if not (self._fetch and self._fetch.done) or self._stop_signal:
            return
        fetch, self._fetch = self._fetch, None
        fetch.check()
        while self._fetched:
            self._start(self._fetched[0])
            del self._fetched[0]

    def _start(self, line: bytes) -> None:
        nothing = os.open(os.devnull, os.O_RDONLY)
        try:
            child = Child(
                self._settings.command_for(line),
                stdin=nothing,
                stdout=self._display.sink_for(1),
                stderr=self._display.sink_for(2),
                pty=True,
            )
            self._running[child] = line
        except command.CannotStart as failure:
            self._fail_to_start(line, failure)
        finally:
            os.close(nothing)

    def _fail_to_start(self, line: bytes, failure: command.CannotStart) -> None:
        """A fault that is not this line's own would send the whole queue to q.failed."""
        if "{}" not in self._settings.command[0] and failure.code != errno.E2BIG:
            raise failure
        self._display.say(str(failure))
        self._settle(line, FAILED)

    def _settle_ended(self) -> None:
        for child in [child for child in self._running if child.ended and not child.told_to_end]:
            line = self._running[child]
            try:
                status = child.finish(0)
                self._settle(line, TODO if child.told_to_end else FAILED if status else DONE)
            except command.CannotStart as failure:
                self._fail_to_start(line, failure)
            del self._running[child]
        # A Ctrl-C may reach only a command that holds the terminal.
        for child in self._running:
            self._stop_signal = self._stop_signal or next(iter(child.told_to_end), 0)
        for task in [task for task in self._settling if task.done]:
            del self._settling[task]
            task.check()

    def _settle(self, line: bytes, target: str) -> None:
        def settle() -> None:
            if not self._persist(partial(self._remote.settle, line, target)):
                self._display.say(f"no longer ours, so it may run again: '{os.fsdecode(line)}'")
            elif exits.verbose:
                self._display.say(f"{target[1:] or 'given back'}: '{os.fsdecode(line)}'")

        self._settling[loop.Task(settle)] = line

    def _stop(self) -> None:
        """End the commands, and give back every line that is not done."""
        self._is_stopping = True
        self._remote.interrupt_wait()
        for child in self._running:
            if not child.told_to_end and not child.ended:
                child.send(signal.SIGTERM)
        loop.wait(lambda: all(child.ended for child in self._running), STOP_GRACE)
        for child, line in self._running.items():
            child.terminate([signal.SIGKILL], 0)
            self._settle(line, TODO)
        loop.wait(lambda: not self._fetch or self._fetch.done, DRAIN_WAIT)
        for line in self._fetched:
            self._settle(line, TODO)
        if not loop.wait(lambda: all(task.done for task in self._settling), STOP_GRACE):
            self._display.say("the server is away; our lines return when their leases expire")
        elif self._display.is_live:
            loop.call(self._show_counts, timeout=DRAIN_WAIT)
        self._display.close()

    def _persist(self, request: Callable[[], Answer]) -> Answer:
        """Ride out a restart of the server."""
        pause = 0.05
        while True:
            try:
                answer = request()
            except Unreachable as error:
                message = f"cannot reach {self._remote.address}: {error}"
                if loop.remaining(self._give_up_at) == 0:
                    raise exits.Failure(message) from None
                if not (self._is_cut_off or self._give_up_at or self._is_stopping):
                    self._is_cut_off = True
                    self._display.say(f"{message}; still trying")
                time.sleep(pause)
                pause = min(pause * 2, LONGEST_RETRY_PAUSE)
            else:
                self._give_up_at, self._is_cut_off = None, False
                return answer

    def _renew_for_ever(self) -> None:
        while True:
            time.sleep(min(self._settings.lease / 3, IDLE_WAIT))
            if self._held_lines():
                self._persist(self._renew)

    def _held_lines(self) -> list[bytes]:
        return [*self._fetched, *self._running.copy().values(), *self._settling.copy().values()]

    def _renew(self) -> None:
        if lines := self._held_lines():
            self._remote.renew(lines, self._settings.lease)

    def _show_counts_for_ever(self) -> None:
        while not self._is_stopping:
            self._show_counts()
            time.sleep(0.5)

    def _show_counts(self) -> None:
        with suppress(Unreachable, exits.Failure, ValueError):
            sizes = self._remote.sizes()
            counts = (f"{count} {queue[1:] or 'waiting'}" for queue, count in sizes.items())
            self._display.show(", ".join(counts))

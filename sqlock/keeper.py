"""The keeper takes the lock, keeps it while the command runs, and ends the command if it is lost.

It is a process in a session of its own, so it goes on if sqlock is suspended or KILLed. It sends
sqlock one byte when it has the lock, and otherwise only its exit status. It receives these lines:

    started PID     from the command's own process, just before exec
    ended STATUS    from sqlock, when the command is over
    release         from sqlock, to cut --hold short

An end of file without `ended` means that sqlock was KILLed, and that its guard has gone too. The
keeper then watches the command itself. If the keeper is KILLed, the lock goes with its session, and
the dead man's switch kills the command.

The server ends a session that is silent for a whole lease. So the keeper sends heartbeats, and
gives up half a lease after it sent the last one that was answered. The grace is a third of a lease
at most, so the command is dead before the server lets another host in.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from runutils.common.cli import durations, exits, messages
from runutils.common.cli.exits import Failure
from runutils.common.process import loop, stack, tree
from runutils.common.process.launch import DeadMansSwitch
from runutils.common.state import gates
from runutils.common.system import proc, processes, signals
from runutils.sqlock import client
from runutils.sqlock.backend import FAST_HEARTBEAT, SLOW_HEARTBEAT, HoldingSession
from runutils.sqlock.settings import Settings

Answer = TypeVar("Answer")

BUSY = "Didn't get the lock: Already locked by"
# Servers wait in whole seconds; for less than one, we try this often.
SHORT_WAIT = 0.05


class Cancelled(Exception):
    """sqlock went away before the command started."""


class NoAnswer(Failure):
    """The server is silent, so the lock may well be ours still."""


class Requests:
    """Makes calls that may block for ever, one at a time, and gives each a time limit.

    Its one thread starts at once, as the command may use up the limit on processes. A call that
    is given up keeps that thread, so it must be the last.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        loop.Task(self._serve)

    def _serve(self) -> None:
        while True:
            self._calls.get()()
            loop.wake()

    def call_within(
        self,
        timeout: float,
        work: Callable[[], Answer],
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> Answer:
        """Return or raise what `work` does, unless NoAnswer or Cancelled comes first."""
        answers: list[Answer] = []
        errors: list[BaseException] = []

        def call() -> None:
            try:
                answers.append(work())
            except BaseException as error:
                errors.append(error)

        self._calls.put(call)
        loop.wait(lambda: answers or errors or is_cancelled(), timeout)
        if errors:
            raise errors[0]
        if answers:
            return answers[0]
        if is_cancelled():
            raise Cancelled
        raise NoAnswer(f"no answer from the server in {durations.show(timeout)}")


class Keeper:
    def __init__(self, settings: Settings, switch: DeadMansSwitch) -> None:
        self.settings, self.gate = settings, settings.gate
        self.switch = switch
        self.requests = Requests()
        self.caller = os.getppid()
        # The command's pid and status, once they are known.
        self.pid: int | None = None
        self.status: int | None = None
        self.command_is_over = False
        # Whether sqlock has sent `release`, and whether it has closed its pipe.
        self.must_release = self.is_cancelled = False
        # When we sent the last heartbeat that was answered. The server's lease began after that.
        self.confirmed_at = 0.0

    def run(self, from_caller: int, to_caller: int) -> int:
        """Do the keeper's whole work, and return its exit status."""
        loop.Task(self._listen, from_caller)
        try:
            status = self._take_lock()
            return self._keep_lock(to_caller) if status is None else status
        except Cancelled:
            return exits.FAILED
        finally:
            client.close_all()

    def _listen(self, from_caller: int) -> None:
        """Note what sqlock sends, until the command is over. It runs on a thread of its own."""
        command = None
        with open(from_caller) as lines:
            for word, *numbers in map(str.split, lines):
                if word == "started":
                    self.pid = int(numbers[0])
                    command = processes.find(self.pid)
                elif word == "ended":
                    self.status, self.command_is_over = int(numbers[0]), True
                else:
                    self.must_release = True
                loop.wake()
        self.is_cancelled = True
        if command and self.status is None:
            while command.is_alive():
                processes.wait_for_exit(command.pid)
            tree.wait_for_killed(command.session)
        self.command_is_over = True

    def _request(self, work: Callable[..., Answer], *arguments: object, extra: float = 0) -> Answer:
        """Call the back end before the command starts, allowing --connect-timeout and `extra`."""
        timeout = self.settings.connect_timeout + extra
        try:
            call = partial(work, *arguments)
            return self.requests.call_within(timeout, call, lambda: self.is_cancelled)
        except (Failure, OSError) as error:
            raise self.settings.cannot("take the lock", error) from None

    def _pause(self, seconds: float) -> None:
        if loop.wait(lambda: self.is_cancelled, seconds):
            raise Cancelled

    def _take_lock(self) -> int | None:
        """Returns None once the command may start, or else the status to exit with.

        While the last run is too recent we wait without the lock, and then start over.
        """
        gate, interval = self.gate, self.settings.interval
        while True:
            self.backend = backend = self._request(self.settings.connect, bool(interval))
            if not self._request(backend.acquire, False):
                if self._would_deadlock():
                    cause = "an ancestor of this process: waiting would deadlock"
                    return gate.refuse(f"{BUSY} {cause}")
                if not self._wait_for_lock():
                    return self._turn_away(self._request(backend.holder) or HoldingSession())
            self._request(backend.claim, self.caller)
            age = self._start_run() if interval else None
            # A start from the future counts too, unless it is so far off that it must be wrong.
            if age is None or abs(age) >= interval:
                self._prepare_to_start()
                return None
            self._request(backend.release)
            last_start = time.monotonic() - age
            self._wait_for_interval(age)
            if gate.time_left() == 0:
                return gate.turn_away(f"{BUSY} {self._describe_run(time.monotonic() - last_start)}")

    def _prepare_to_start(self) -> None:
        """Count the run now if --count-failed says so, and send the first heartbeat."""
        if self.settings.interval and self.settings.counts_failed:
            self._request(partial(self.backend.record_run, is_early=True))
        self.confirmed_at = time.monotonic()
        if not self._request(self.backend.is_held):
            failure = Failure("it was granted and lost at once; is a proxy in between?")
            raise self.settings.cannot("take the lock", failure)

    def _wait_for_interval(self, age: float) -> None:
        """Sleep until the last run, now `age` old, is an interval old, or our time runs out."""
        if self.gate.time_left() != 0:
            messages.log(f"waiting: {self._describe_run(age)}")
            self._pause(loop.sooner(self.gate.time_left(), self.settings.interval - age))

    def _start_run(self) -> float | None:
        """Note our start, and return the age of the last one, if there was any.

        -s and -f first wait out an interval that is all but over. They keep the lock meanwhile, so
        that other callers are turned away at once.
        """
        interval = self.settings.interval
        age = self._request(self.backend.start_run)
        if age is None or not 0 < interval - age <= self.gate.patience(interval):
            return age
        messages.log(f"waiting: {self._describe_run(age)}")
        # The server's clock decides, but it may be coarse, or be set back.
        deadline = time.monotonic() + interval - age + 1
        while age is not None and age < interval and time.monotonic() < deadline:
            self._pause(min(interval - age, FAST_HEARTBEAT))  # Silence would end a short lease.
            age = self._request(self.backend.start_run)
        if age is not None and age > interval:
            self._request(self.backend.backdate_run, gates.overslept(age, interval))
        return age

    def _turn_away(self, holder: HoldingSession) -> int:
        reason = f"{BUSY} {holder.name or 'another session'}"
        gates.fail_if_stuck(reason, holder.age or 0, self.settings.stuck)
        return self.gate.turn_away(reason)

    def _describe_run(self, age: float) -> str:
        run = "a run" if self.settings.counts_failed else "a successful run"
        left = durations.show(self.settings.interval - age)
        return f"{run} that started {durations.show(age)} ago; the next may start in {left}"

    def _would_deadlock(self) -> bool:
        """Whether we would wait for ever, as the lock is held for an ancestor of ours."""
        if self.gate.time_left() is not None:
            return False  # Such a wait ends by itself, with the status that scripts expect of it.
        ancestors = list(proc.ancestors(self.caller))
        return any(self._request(self.backend.is_claimed_by, pid) for pid in ancestors)

    def _wait_for_lock(self) -> bool:
        """Try for the lock until we have it, or the gate's time runs out."""
        if self.gate.waits:
            messages.log("waiting for the lock")
        while (left := self.gate.time_left()) != 0:
            in_server = left is None or left >= 1
            if not in_server:
                self._pause(loop.sooner(left, SHORT_WAIT))
            if self._request(self.backend.acquire, in_server, extra=1):
                return True
        return False

    def _keep_lock(self, to_caller: int) -> int:
        """Let sqlock start the command, and hold the lock until that and --hold are over."""
        messages.log(f"acquired {self.settings.key}")
        hold_until = time.monotonic() + self.settings.hold
        self.hangup = loop.Task(self.backend.wait_for_hangup)
        with suppress(BrokenPipeError):
            os.write(to_caller, b"!")
        self._hold_during_command()
        self.switch.disarm()
        self._record_and_release(hold_until)
        return 0

    def _hold_during_command(self) -> None:
        """Return when the command is over. If we lose the lock first, end the command and raise."""
        settings = self.settings
        try:
            self._send_heartbeats(until=lambda: self.command_is_over)
            self._send_heartbeat()  # This one shows that the lock lasted to the very end.
        except (Failure, OSError) as error:
            is_silent = isinstance(error, NoAnswer)
            self._end_command(settings.grace_if_silent if is_silent else settings.grace_if_gone)
            stack.report("lock-lost")
            raise Failure(f"lost the lock: {exits.explain(error)}") from None

    def _record_and_release(self, hold_until: float) -> None:
        """Count a success for --interval, wait out --hold, and free the lock."""
        settings = self.settings
        must_record = settings.interval and self.status == 0 and not settings.counts_failed
        try:
            if must_record:
                self._call_within_lease(partial(self.backend.record_run, is_early=False))
            self._send_heartbeats(until=lambda: self.must_release, deadline=hold_until)
            self._call_within_lease(self.backend.release)
            messages.log("released the lock")
        except (Failure, OSError) as error:
            # The command ran under the lock from start to end, so only a missing record matters.
            if must_record:
                raise Failure(f"the run may not be recorded: {exits.explain(error)}") from None
            messages.log(f"lost the lock after the command had ended: {exits.explain(error)}")

    def _call_within_lease(self, work: Callable[[], Answer]) -> Answer:
        """Call the back end, and raise NoAnswer half a lease after the last good heartbeat."""
        deadline = self.confirmed_at + self.settings.lease / 2
        return self.requests.call_within(max(deadline - time.monotonic(), 0), work)

    def _send_heartbeat(self) -> None:
        sent_at = time.monotonic()
        if not self._call_within_lease(self.backend.is_held):
            raise Failure("it is no longer ours")
        self.confirmed_at = sent_at

    def _send_heartbeats(self, until: Callable[[], bool], deadline: float | None = None) -> None:
        """Send heartbeats until that condition holds, or that monotonic time comes.

        While `hangup` watches the session they can be slow, as its end wakes us for one at once.
        """
        while True:
            if self.hangup.done:
                wakes, period = until, FAST_HEARTBEAT
            else:
                wakes, period = lambda: until() or self.hangup.done, SLOW_HEARTBEAT
            period = min(period, self.settings.lease / 10)
            loop.wait(wakes, loop.sooner(loop.remaining(deadline), period))
            if until() or loop.remaining(deadline) == 0:
                return
            self._send_heartbeat()

    def _end_command(self, grace: float) -> None:
        if self.pid and not self.command_is_over:
            leads_group = not self.settings.foreground
            send = partial(signals.send, -self.pid if leads_group else self.pid)
            tree.Tree(self.pid, leads_group=leads_group).end(signals.DEFAULT_SEQUENCE, grace, send)
        self.switch.disarm()

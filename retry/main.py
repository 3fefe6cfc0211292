"""retry: run a command again until it works."""

import os

from common import program
from common.cli import durations, exits
from common.cli.options import FOREGROUND, Arguments, Option, whole_number
from common.process import command, loop, signals
from common.process.child import Child
from common.process.signals import signal
from common.streams import output
from common.streams.spool import Spool
from retry import backoff, replay

TYPE_CHECKING = False
if TYPE_CHECKING:
    import re

    from retry.match import Matcher

OPTIONS = (
    Option("-n --max", "N", env="RETRY_MAX"),
    Option("-d --delay", "DUR", env="RETRY_DELAY"),
    Option("-b --backoff", "KIND", env="RETRY_BACKOFF", choices="fixed linear fibonacci"),
    Option("-m --max-delay", "DUR"),
    Option("-j --jitter", "FRACTION"),
    Option("-t --timeout", "DUR"),
    Option("-T --total-timeout", "DUR"),
    Option("-s --signal", "SIGNAL"),
    Option("-c --code", "STATUS"),
    Option("-O --last-output"),
    Option("--match", "REGEX"),
    FOREGROUND,
)
LONGEST_GRACE = 5.0


def parse_codes(text: str) -> list[int]:
    return [whole_number(0, 255)(word) for word in text.replace(",", " ").split() or [""]]


def parse_jitter(text: str) -> float:
    return backoff.number_between(text, 0, 1, "a fraction from 0 to 1, like 0.2")


def parse_pattern(text: str) -> "re.Pattern[str]":
    from retry.match import compile_pattern

    return compile_pattern(text)


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.most = arguments.get("--max", whole_number(), 0)
        self.delay = arguments.get("--delay", durations.parse, 2.0)
        self.backoff = arguments.get("--backoff", backoff.parse, "fixed")
        self.max_delay = arguments.get("--max-delay", durations.parse, max(30.0, self.delay))
        self.jitter = arguments.get("--jitter", parse_jitter, 0.0)
        self.timeout = arguments.get("--timeout", durations.parse, 0.0) or None
        self.total_timeout = arguments.get("--total-timeout", durations.parse, 0.0) or None
        self.signals = signals.sequence(arguments.all("--signal", signals.parse))
        self.codes = {code for codes in arguments.all("--code", parse_codes) for code in codes}
        self.last_output = arguments.has("--last-output")
        self.pattern = arguments.get("--match", parse_pattern, None)
        self.foreground = arguments.has("--foreground")
        self.command = arguments.command()


class Attempt:
    """One run of the command, and how it went."""

    def __init__(self, settings: Settings, number: int, deadline: float | None) -> None:
        self.settings = settings
        self.number = number
        self.deadline = deadline
        self.status = self.outcome = 0
        self.started = True
        self.interrupted = self.out_of_time = False
        self.held = Spool(1) if settings.last_output else None
        self.matchers: list[Matcher] = []

    def run(self, stdin: replay.Stdin) -> None:
        os.environ["RETRY_ATTEMPT"] = str(self.number)
        source = stdin.open()
        try:
            child = self._start(source)
            stdin.feed(last=self.number == self.settings.most)
            self._supervise(child)
        except command.CannotStart as failure:
            exits.say(str(failure))
            self.status = self.outcome = failure.status
            self.started = False
        finally:
            stdin.close()

    def _start(self, stdin: int | None) -> Child:
        if self.settings.pattern:
            from retry.match import Matcher

            self.matchers = [Matcher(self.settings.pattern, self.held or 1)]
            if self.held or not output.same_destination(1, 2):
                self.matchers.append(Matcher(self.settings.pattern, 2))
        return Child(
            self.settings.command,
            stdin=stdin,
            stdout=self.matchers[0] if self.matchers else self.held,
            stderr=self.matchers[-1] if self.matchers else None,
            foreground=self.settings.foreground,
        )

    def _supervise(self, child: Child) -> None:
        timeout, left = self.settings.timeout, loop.remaining(self.deadline)
        total_is_nearer = left is not None and (timeout is None or left <= timeout)
        timed_out = not child.wait(left if total_is_nearer else timeout)
        if timed_out:
            self.out_of_time = total_is_nearer
            limit = (self.settings.total_timeout if total_is_nearer else timeout) or 0
            loop.announce(
                exits.log, f"attempt {self.number} timed out after {durations.show(limit)}"
            )
            child.terminate(self.settings.signals, min(limit / 2, LONGEST_GRACE))
        self.status = child.finish(loop.remaining(self.deadline))
        self.outcome = child.outcome
        self.interrupted = bool(child.told_to_end)
        self.out_of_time = self.out_of_time or (child.abandoned and not self.interrupted)
        if timed_out and self.status == 0:
            self.status = self.outcome = exits.TIMED_OUT
        # A wrapper of ours between us and a mistyped command reports it the same way.
        if self.status in (exits.CANNOT_RUN, exits.NOT_FOUND) and child.wrapper:
            self.started = False

    def deserves_another(self) -> bool:
        codes = self.settings.codes
        if self.interrupted or self.out_of_time or not output.has_reader(1):
            return False
        if self.status and self.matchers and not any(each.matched for each in self.matchers):
            return False
        return self.status in codes if codes else self.status != 0 and self.started

    def emit_held_output(self, stream: int) -> None:
        if self.held and self.held.size:
            loop.deliver(loop.Task(self.held.send, stream))


def next_delay(settings: Settings, attempt: int) -> float:
    seconds = backoff.delay(attempt, settings.delay, settings.backoff, settings.max_delay)
    return backoff.jittered(seconds, settings.jitter, int.from_bytes(os.urandom(4)) / 2**32)


def pause(seconds: float) -> None:
    """Sleep between attempts. USR1 and USR2 are meant for the command, and must not end us."""

    def on_signal(number: int, _from_terminal: bool) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            loop.act_as_usual(number)

    loop.start()
    loop.listeners.append(on_signal)
    loop.sleep(seconds)
    loop.listeners.remove(on_signal)


def retry(arguments: Arguments) -> int:
    settings = Settings(arguments)
    deadline = loop.deadline_after(settings.total_timeout)
    stdin = replay.for_attempts(settings.most)
    number = 0
    while True:
        number += 1
        attempt = Attempt(settings, number, deadline)
        attempt.run(stdin)
        report = f"attempt {number} exit {attempt.status}"
        again = attempt.deserves_another()
        if not again or number == settings.most:
            attempt.emit_held_output(1)
            exits.log(report)
            if again:
                exits.log(f"reached max {number} attempts")
            if attempt.out_of_time:
                break
            return attempt.outcome
        delay, left = next_delay(settings, number), loop.remaining(deadline)
        exits.log(f"{report}; sleeping {durations.show(delay)}")
        if left is not None and left <= delay:
            attempt.emit_held_output(1)
            pause(left)
            break
        attempt.emit_held_output(2)
        pause(delay)
        if not output.has_reader(1):
            return attempt.outcome
    exits.log(f"reached total timeout {durations.show(settings.total_timeout or 0)}")
    return exits.TIMED_OUT


def main() -> None:
    program.run("retry", OPTIONS, retry)

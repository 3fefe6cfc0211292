"""retry: run a command again until it works."""

import os

from common import program
from common.cli import durations, exits
from common.cli.options import FOREGROUND, Arguments, Option, whole_number
from common.cli.tool import Tool
from common.process import executable, loop, signals
from common.process.child import Child, Result
from common.process.launch import Command
from common.process.signals import signal
from common.streams import output
from common.streams.capture import Capture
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
        self.command = Command.given(arguments)


class Attempt:
    """One run of the command, and how it went."""

    def __init__(self, settings: Settings, number: int, deadline: float | None) -> None:
        self.settings = settings
        self.number = number
        self.deadline = deadline
        self.result = Result()
        self.out_of_time = False
        self.timed_out = False
        self.held = Spool(1) if settings.last_output else None
        self.matchers: list[Matcher] = []

    def run(self, stdin: replay.Stdin) -> None:
        os.environ["RETRY_ATTEMPT"] = str(self.number)
        source = stdin.open()
        try:
            child = self._start(source)
            stdin.feed(last=self.number == self.settings.most)
            self._supervise(child)
        except executable.CannotStart as failure:
            exits.say(str(failure))
            self.result.status = self.result.exit = failure.status
            self.result.started = False
        finally:
            stdin.close()

    def _start(self, stdin: int | None) -> Child:
        if self.settings.pattern:
            from retry.match import Matcher

            self.matchers = [Matcher(self.settings.pattern, self.held or 1)]
            if self.held or not output.same_destination(1, 2):
                self.matchers.append(Matcher(self.settings.pattern, 2))
            capture = Capture(self.matchers[0], self.matchers[-1])
        else:
            capture = Capture(self.held)
        return Child(self.settings.command, capture, stdin=stdin)

    def _supervise(self, child: Child) -> None:
        timeout, left = self.settings.timeout, loop.remaining(self.deadline)
        total_is_nearer = left is not None and (timeout is None or left <= timeout)
        if not child.wait(left if total_is_nearer else timeout):
            self.timed_out, self.out_of_time = True, total_is_nearer
            limit = (self.settings.total_timeout if total_is_nearer else timeout) or 0
            loop.announce(
                exits.log, f"attempt {self.number} timed out after {durations.show(limit)}"
            )
            child.terminate(self.settings.signals, min(limit / 2, LONGEST_GRACE))
        self.result = child.finish(loop.remaining(self.deadline))
        if self.result.output == "late" and not self.result.told_to_end:
            self.timed_out = self.out_of_time = True

    def deserves_another(self) -> bool:
        codes, result = self.settings.codes, self.result
        if result.told_to_end or self.out_of_time or not output.has_reader(1):
            return False
        if result.status and self.matchers and not any(each.matched for each in self.matchers):
            return False
        return result.status in codes if codes else result.status != 0 and result.started

    def report_timeout(self) -> None:
        """For the last attempt: the command that we ended may have said nothing itself."""
        if self.timed_out and not self.result.told_to_end:
            exits.report("timeout")
            limit = self.settings.total_timeout if self.out_of_time else self.settings.timeout
            after = durations.show(limit or 0) + (" in all" if self.out_of_time else "")
            loop.announce(exits.say, f"timed out after {after}; giving up at attempt {self.number}")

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

    loop.add_listener(on_signal)
    loop.sleep(seconds)
    loop.remove_listener(on_signal)


def retry(arguments: Arguments) -> int:
    settings = Settings(arguments)
    deadline = loop.deadline_after(settings.total_timeout)
    stdin = replay.for_attempts(settings.most)
    number = 0
    while True:
        number += 1
        attempt = Attempt(settings, number, deadline)
        attempt.run(stdin)
        report = f"attempt {number} exit {attempt.result.status}"
        again = attempt.deserves_another()
        if not again or number == settings.most:
            attempt.emit_held_output(1)
            exits.log(report)
            if again:
                exits.log(f"reached max {number} attempts")
            if attempt.out_of_time:
                break
            attempt.report_timeout()
            return attempt.result.exit
        delay, left = next_delay(settings, number), loop.remaining(deadline)
        exits.log(f"{report}; sleeping {durations.show(delay)}")
        if left is not None and left <= delay:
            attempt.emit_held_output(1)
            pause(left)
            break
        attempt.emit_held_output(2)
        pause(delay)
        if not output.has_reader(1):
            return attempt.result.exit
    attempt.report_timeout()
    exits.report("timeout")
    exits.log(f"reached total timeout {durations.show(settings.total_timeout or 0)}")
    return exits.TIMED_OUT


TOOL = Tool("retry", OPTIONS, retry, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

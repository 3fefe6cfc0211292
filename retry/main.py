"""retry: run a command again until it works."""

import os
import sys

from runutils.common import program
from runutils.common.cli import durations, exits, messages
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool, whole_number
from runutils.common.process import loop, stack
from runutils.common.process.child import Child, Result
from runutils.common.process.launch import Command
from runutils.common.process.programs import CannotStart
from runutils.common.system import pipes, signals
from runutils.retry.streams import Inputs, Outputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    import re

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
    Option("--ok", "STATUS"),
    Option("-O --last-output"),
    Option("--stream", env="RETRY_STREAM"),
    Option("--match", "REGEX"),
    Option("--retry-timeouts"),
    Option("--delay-from", "REGEX"),
    Option("--between", "CMD"),
    FOREGROUND,
)

DEFAULT_CAP = 30.0
LONGEST_GRACE = 5.0
# The bounds within which --delay-from follows the output without question.
SHORTEST_REQUEST, LONGEST_SILENT_REQUEST = 1.0, 3600.0
# These must end neither our sleep nor the shell of --between.
MEANT_FOR_THE_COMMAND = (signals.signal.SIGUSR1, signals.signal.SIGUSR2)
GOLDEN_RATIO = (1 + 5**0.5) / 2


def parse_codes(text: str) -> list[int]:
    words = text.replace(",", " ").split() or [""]  # No word at all is refused as a bad number.
    return [whole_number(0, 255)(word) for word in words]


def parse_switch(text: str) -> bool:
    """A variable's value for a flag. The flag itself has no text, and means true."""
    if (word := text.strip().lower()) not in ("", "1", "true", "0", "false"):
        raise ValueError("expected 1 or 0")
    return word not in ("0", "false")


def parse_number(text: str, least: float, most: float, expected: str) -> float:
    try:
        if least <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"expected {expected}")


def parse_backoff(text: str) -> str | float:
    """The name of a shape, or a factor."""
    word = text.strip().lower()
    word = {"fixed": "1", "lin": "linear", "fib": "fibonacci"}.get(word, word)
    if word in ("linear", "fibonacci"):
        return word
    return parse_number(word, 1, 1e300, "fixed, linear, fibonacci, or a factor of 1 or more")


def parse_jitter(text: str) -> float:
    return parse_number(text, 0, 1, "a fraction from 0 to 1, like 0.2")


def parse_pattern(text: str) -> "re.Pattern[str]":
    import re

    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"bad regular expression: {error}") from None


def parse_delay_pattern(text: str) -> "re.Pattern[str]":
    if not (pattern := parse_pattern(text)).groups:
        raise ValueError("put the delay in a group, as in 'Retry-After: (.+)'")
    return pattern


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.most = arguments.get("--max", whole_number(), 0)
        self.delay = arguments.get("--delay", durations.parse, 2.0)
        self.backoff = arguments.get("--backoff", parse_backoff, 1.0)
        self.max_delay = arguments.get("--max-delay", durations.parse, None)
        self.jitter = arguments.get("--jitter", parse_jitter, 0.0)
        self.timeout = arguments.get("--timeout", durations.parse, 0.0)
        self.total_timeout = arguments.get("--total-timeout", durations.parse, 0.0)
        self.deadline = loop.deadline_after(self.total_timeout or None)
        self.signals = signals.sequence(arguments.all("--signal", signals.parse))
        self.codes = {code for codes in arguments.all("--code", parse_codes) for code in codes}
        self.ok = {code for codes in arguments.all("--ok", parse_codes) for code in codes}
        self.last_output = arguments.one_of("--last-output", "--stream") == "--last-output"
        # Whether an attempt's stdout waits until we know that it is the last. Under `-c 0` it need
        # not, as an attempt that is followed by another has not failed.
        self.holds = self.last_output or not (
            arguments.get("--stream", parse_switch, False) or 0 in self.codes or stack.is_log(1)
        )
        self.pattern = arguments.get("--match", parse_pattern, None)
        self.retry_timeouts = arguments.has("--retry-timeouts")
        self.delay_pattern = arguments.get("--delay-from", parse_delay_pattern, None)
        self.between = arguments.text("--between")
        self.command = Command.given(arguments)


class Attempt:
    """One run of the command, and how it went."""

    def __init__(self, settings: Settings, number: int) -> None:
        self.settings = settings
        self.number = number
        self.is_last = number == settings.most
        self.result = Result()
        # Whether either timeout ended it, and whether that was the total one.
        self._timed_out = self._out_of_time = False
        holds = settings.holds and not self.is_last
        self.output = Outputs(holds, settings.last_output, settings.pattern, settings.delay_pattern)

    def run(self, inputs: Inputs) -> None:
        os.environ["RETRY_ATTEMPT"] = str(self.number)
        inputs.rewind()
        try:
            child = Child(
                self.settings.command,
                self.output.capture,
                before_exec=inputs.install,
                start_threads=(lambda: inputs.feed(self.is_last)) if inputs.replays else None,
            )
            self._supervise(child)
        except CannotStart as failure:
            messages.say(str(failure))
            self.result.status = self.result.exit = failure.status
            self.result.started = False
        finally:
            for replay in inputs.replays:
                replay.close()

    def _supervise(self, child: Child) -> None:
        self._wait_or_time_out(child)
        self.result = child.finish(loop.remaining(self.settings.deadline))
        if self.result.output == "late" and not self.result.told_to_end:
            self._timed_out = self._out_of_time = True
        self._apply_ok()

    def _wait_or_time_out(self, child: Child) -> None:
        """Wait for the command, and end it when the nearer of -t and -T passes."""
        settings = self.settings
        timeout = settings.timeout or None
        left = loop.remaining(settings.deadline)
        total_is_nearer = left is not None and (timeout is None or left <= timeout)
        if child.wait(left if total_is_nearer else timeout):
            return
        self._timed_out = True
        self._out_of_time = total_is_nearer
        limit = settings.total_timeout if total_is_nearer else settings.timeout
        messages.log(f"attempt {self.number} timed out after {durations.show(limit)}")
        self.terminate(child, limit)

    def _apply_ok(self) -> None:
        """--ok is for what the command did by itself, not for being ended or failing to start."""
        result = self.result
        is_its_own = result.started and not (self._timed_out or result.told_to_end)
        if result.status != 0 and result.status in self.settings.ok and is_its_own:
            messages.log(f"status {result.status} counts as success")
            stack.report("ok")
            result.status = result.exit = 0

    def terminate(self, child: Child, timeout: float) -> None:
        """End a command that has outlasted that timeout."""
        child.terminate(self.settings.signals, min(timeout / 2, LONGEST_GRACE))

    def should_retry(self) -> bool:
        is_stopped = self.result.told_to_end or self._out_of_time
        return not is_stopped and self._meets_conditions() and pipes.has_reader(1)

    def _meets_conditions(self) -> bool:
        """Whether --retry-timeouts, --match and -c call for another attempt."""
        settings, status = self.settings, self.result.status
        if self._timed_out and settings.retry_timeouts:
            return True
        if status and settings.pattern and not self.output.has_matched():
            return False
        if settings.codes:
            return status in settings.codes
        return status != 0 and self.result.started

    def finish(self, reached_max: bool = False) -> int:
        """Pass on the output of the last attempt, and return what retry exits with."""
        self.output.release(1)
        messages.log(f"attempt {self.number} exit {self.result.status}")
        if reached_max:
            messages.log(f"reached max {self.number} attempts")
        self.report_timeout()
        return reach_total_timeout(self.settings) if self._out_of_time else self.result.exit

    def ending(self) -> str:
        """How it ended, in words that follow "attempt 1"."""
        if self._timed_out:
            return f"timed out after {durations.show(self.settings.timeout)}"
        if not self.result.started:
            return "could not start"
        return f"ended with status {self.result.status}"

    def set_output_aside(self) -> None:
        """Another attempt follows, so what we hold of this one goes to stderr, if anywhere."""
        if held := self.output.held:
            if stack.is_recorded() and not self.settings.last_output:
                held.clear()  # On stderr, half of a dump would go into the history and the alerts.
            elif held.is_binary:
                messages.say(f"dropped attempt {self.number}'s binary stdout ({held.size} bytes)")
                held.clear()
        self.output.release(2)

    def report_timeout(self) -> None:
        """For the last attempt: the command that we ended may have said nothing itself."""
        if self._timed_out and not self.result.told_to_end:
            stack.report("timeout")
            limit = self.settings.total_timeout if self._out_of_time else self.settings.timeout
            after = durations.show(limit) + (" in all" if self._out_of_time else "")
            message = f"timed out after {after}; giving up at attempt {self.number}"
            if not (self._out_of_time or self._meets_conditions()):
                message += " (--retry-timeouts retries it whatever -c and --match say)"
            messages.say(message)


def retry(arguments: Arguments) -> int:
    settings = Settings(arguments)
    inputs = Inputs(settings.command.words, is_needed=settings.most != 1)
    attempt = Attempt(settings, 1)
    try:
        while True:
            attempt.run(inputs)
            if not attempt.should_retry():
                return attempt.finish()
            if attempt.is_last:
                return attempt.finish(reached_max=True)
            held = attempt.output.held
            if held and held.overflow:
                message = f"not retrying, as attempt {attempt.number}'s stdout was passed on"
                raise exits.Failure(f"{message}: {held.overflow}", attempt.finish() or exits.FAILED)
            inputs.check()
            if (status := prepare_next(settings, attempt)) is not None:
                return status
            attempt = Attempt(settings, attempt.number + 1)
    finally:
        attempt.output.release(1)
        inputs.report_loss()


def prepare_next(settings: Settings, attempt: Attempt) -> int | None:
    """Run --between and sleep. Returns a status if there can be no next attempt after all."""
    delay = delay_after(settings, attempt)

    def has_time() -> bool:
        left = loop.remaining(settings.deadline)
        return left is None or delay < left

    report = f"attempt {attempt.number} exit {attempt.result.status}"
    messages.log(f"{report}; sleeping {durations.show(delay)}")
    if settings.between and has_time() and (status := run_between(settings, attempt)) is not None:
        return status
    if not has_time():
        return wait_out_total_timeout(settings, attempt)
    attempt.set_output_aside()
    announce_sleep(attempt, delay)
    pause(delay)
    return None if pipes.has_reader(1) else attempt.result.exit


def wait_out_total_timeout(settings: Settings, attempt: Attempt) -> int:
    """-T will pass before another attempt could start, so that one was the last."""
    attempt.output.release(1)
    pause(loop.remaining(settings.deadline) or 0)
    limit = durations.show(settings.total_timeout)
    last = f"attempt {attempt.number} {attempt.ending()}"
    messages.say(f"timed out after {limit} in all; giving up after {last}")
    return reach_total_timeout(settings)


def reach_total_timeout(settings: Settings) -> int:
    stack.report("timeout")
    messages.log(f"reached total timeout {durations.show(settings.total_timeout)}")
    return exits.TIMED_OUT


def announce_sleep(attempt: Attempt, delay: float) -> None:
    """Tell whoever watches stderr, unless --verbose has."""
    from runutils.common.streams import notices

    if not messages.is_verbose() and notices.is_stderr_watched():
        most = attempt.settings.most
        which = f"{attempt.number} of {most}" if most else f"{attempt.number}"
        messages.say(f"attempt {which} {attempt.ending()}; sleeping {durations.show(delay)}")


def backoff_delay(attempt: int, base: float, backoff: str | float, cap: float) -> float:
    """The sleep after that attempt, counted from 1, before jitter. A cap of 0 is none."""
    try:
        if backoff == "fibonacci":
            growth: float = round(GOLDEN_RATIO**attempt / 5**0.5, 0)  # Binet's formula.
        elif backoff == "linear":
            growth = attempt
        else:
            growth = float(backoff) ** (attempt - 1)
    except OverflowError:
        growth = sys.float_info.max
    return min(base * growth, cap or durations.LONGEST)


def jittered(seconds: float, jitter: float, chance: float) -> float:
    """Vary the delay by that fraction either way, as `chance` runs from 0 to 1."""
    return seconds * (1 + jitter * (2 * chance - 1))


def delay_after(settings: Settings, attempt: Attempt) -> float:
    """How long to sleep: what the output asked for by --delay-from, or else the backoff."""
    cap = max(DEFAULT_CAP, settings.delay) if settings.max_delay is None else settings.max_delay
    usual = backoff_delay(attempt.number, settings.delay, settings.backoff, cap)
    delay = attempt.output.requested_delay()
    if delay is None:
        chance = int.from_bytes(os.urandom(4)) / 2**32
        return jittered(usual, settings.jitter, chance)
    if settings.max_delay:
        delay = min(delay, settings.max_delay)
    shortest = min(SHORTEST_REQUEST, usual)
    delay = max(delay, shortest)
    if loop.sooner(loop.remaining(settings.deadline), delay) > LONGEST_SILENT_REQUEST:
        messages.say(f"--delay-from: sleeping {durations.show(delay)}")
    return delay


def run_between(settings: Settings, attempt: Attempt) -> int | None:
    """Returns what retry must exit with, or None if it may go on."""
    from runutils.common.process import hooks

    variables = {"RETRY_STATUS": str(attempt.result.status), "RETRY_ATTEMPT": str(attempt.number)}
    hook = hooks.start_script(settings.between, variables)
    for number in MEANT_FOR_THE_COMMAND:
        hook.withhold(number)
    if not (in_time := hook.wait(loop.remaining(settings.deadline))):
        attempt.terminate(hook, settings.total_timeout)
    result = hook.finish()
    if result.told_to_end:
        return result.exit if result.cut_short else -result.told_to_end
    if not in_time:
        stack.report("timeout")
        limit = durations.show(settings.total_timeout)
        cause, status = f"timed out after {limit} in all", exits.TIMED_OUT
    elif result.status:
        attempt.report_timeout()
        # Under `-c 0` the attempt may have passed, which must not hide this failure.
        cause, status = f"failed with status {result.status}", attempt.result.exit or exits.FAILED
    else:
        return None
    messages.say(f"--between {cause}; giving up after attempt {attempt.number}")
    return status


def pause(seconds: float) -> None:
    """Sleep, and ignore the signals that are meant for a command, as none is running."""

    def on_signal(number: int, _from_terminal: bool) -> None:
        if number not in MEANT_FOR_THE_COMMAND:
            loop.act_as_usual(number)

    loop.add_listener(on_signal)
    loop.sleep(seconds)
    loop.remove_listener(on_signal)


TOOL = Tool("retry", OPTIONS, retry, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

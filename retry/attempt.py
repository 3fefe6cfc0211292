"""Running the command once, and judging whether to run it again."""

import os

from common.cli import durations, exits
from common.process import executable, loop
from common.process.child import Child, Result
from retry import replay
from retry.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from common.streams.capture import Capture
    from common.streams.spool import Spool
    from retry.match import Matcher

LONGEST_GRACE = 5.0


def end_tree(child: Child, settings: Settings, timeout: float) -> None:
    """End a command that has outlasted that timeout."""
    child.terminate(settings.signals, min(timeout / 2, LONGEST_GRACE))


def has_reader() -> bool:
    from common.streams import output

    return output.has_reader(1)


class Attempt:
    """One run of the command, and how it went."""

    def __init__(self, settings: Settings, number: int, deadline: float | None) -> None:
        self.settings = settings
        self.number = number
        self.deadline = deadline
        self.result = Result()
        self.out_of_time = False
        self.timed_out = False
        self.held: Spool | None = None
        self.matchers: list[Matcher] = []

    def run(self, stdin: replay.Stdin) -> None:
        os.environ["RETRY_ATTEMPT"] = str(self.number)
        source = stdin.open()
        try:
            child = Child(self.settings.command, self._capture(), stdin=source)
            stdin.feed(last=self.number == self.settings.most)
            self._supervise(child)
        except executable.CannotStart as failure:
            exits.say(str(failure))
            self.result.status = self.result.exit = failure.status
            self.result.started = False
        finally:
            stdin.close()

    def _capture(self) -> "Capture | None":
        settings = self.settings
        searches = settings.pattern or settings.delay_pattern
        if not (searches or settings.last_output):
            return None
        from common.streams.capture import Capture

        if settings.last_output:
            from common.streams.spool import Spool

            self.held = Spool(1)
        if not searches:
            return Capture(self.held)
        from retry import match

        self.matchers = match.for_streams(settings.pattern, settings.delay_pattern, self.held)
        return Capture(self.matchers[0], self.matchers[-1])

    def _supervise(self, child: Child) -> None:
        timeout, left = self.settings.timeout, loop.remaining(self.deadline)
        total_is_nearer = left is not None and (timeout is None or left <= timeout)
        if not child.wait(left if total_is_nearer else timeout):
            self.timed_out, self.out_of_time = True, total_is_nearer
            limit = (self.settings.total_timeout if total_is_nearer else timeout) or 0
            loop.announce(
                exits.log, f"attempt {self.number} timed out after {durations.show(limit)}"
            )
            end_tree(child, self.settings, limit)
        self.result = child.finish(loop.remaining(self.deadline))
        if self.result.output == "late" and not self.result.told_to_end:
            self.timed_out = self.out_of_time = True

    def deserves_another(self) -> bool:
        if self.result.told_to_end or self.out_of_time:
            return False
        wanted = (self.timed_out and self.settings.retry_timeouts) or self._passes_filters()
        return wanted and has_reader()

    def _passes_filters(self) -> bool:
        codes, result = self.settings.codes, self.result
        matched = not self.settings.pattern or any(each.matched for each in self.matchers)
        if result.status and not matched:
            return False
        return result.status in codes if codes else result.status != 0 and result.started

    def report_timeout(self) -> None:
        """For the last attempt: the command that we ended may have said nothing itself."""
        if self.timed_out and not self.result.told_to_end:
            exits.report("timeout")
            limit = self.settings.total_timeout if self.out_of_time else self.settings.timeout
            after = durations.show(limit or 0) + (" in all" if self.out_of_time else "")
            message = f"timed out after {after}; giving up at attempt {self.number}"
            if not (self.out_of_time or self.settings.retry_timeouts or self._passes_filters()):
                message += " (--retry-timeouts retries it whatever -c and --match say)"
            loop.announce(exits.say, message)

    def emit_held_output(self, stream: int) -> None:
        if self.held and self.held.size:
            loop.deliver(loop.Task(self.held.send, stream))

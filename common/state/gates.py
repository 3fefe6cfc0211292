"""What a tool does when its command may not start yet: wait, skip or fail."""

from runutils.common.cli import durations, exits, messages
from runutils.common.cli.options import Arguments, Option, whole_number
from runutils.common.process import loop, stack

OPTIONS = (
    Option("-w --wait"),
    Option("-s --skip"),
    Option("-f --fail"),
    Option("-t --timeout", "DUR"),
    Option("-E --busy-exit", "STATUS"),
    Option("-l --label", "LABEL"),
)
STUCK = Option("--stuck", "DUR", needs="--skip")


class Gate:
    """The options that every gate shares. The time for -t runs from when this is made."""

    def __init__(self, arguments: Arguments, default: str = "--wait") -> None:
        self.label = arguments.text("--label")
        self._timeout = arguments.get("--timeout", durations.parse, None)
        self._busy_status = arguments.get("--busy-exit", whole_number(0, 255), None)
        mode = arguments.one_of("--wait", "--skip", "--fail")
        if not mode:
            mode = default if self._timeout is None else "--wait"
        self.waits = mode == "--wait"
        self._skips = mode == "--skip"
        self._deadline = loop.deadline_after(self._timeout)

    def time_left(self) -> float | None:
        """How much longer we may wait; None is for ever."""
        return loop.remaining(self._deadline) if self.waits else 0

    def patience(self, interval: float) -> float:
        """How much of an interval's end -s and -f wait out, rather than turn the command away.

        A job that is scheduled once in each interval comes a moment early about every other time.
        """
        if self.waits:
            return 0
        most = min(interval / 20, 3)
        return most if self._timeout is None else min(most, self._timeout)

    def turn_away(self, reason: str) -> int:
        """Report that the command does not get to run, as a timeout, a skip or a refusal.

        Returns the status to exit with.
        """
        if self.waits:
            stack.report_turned_away("timeout")
            messages.say(f"timed out after {durations.show(self._timeout or 0)}: {reason}")
            return exits.TIMED_OUT
        if self._skips:
            stack.report_turned_away("skipped")
            messages.log(f"skipping: {reason}")
            return self._busy_status or 0
        return self.refuse(reason)

    def refuse(self, reason: str) -> int:
        """Report a refusal, whatever the mode is, and return the status to exit with."""
        stack.report_turned_away("refused")
        messages.say(reason)
        return exits.FAILED if self._busy_status is None else self._busy_status


def overslept(age: float, interval: float) -> float:
    """How far to date back a start that waited out the interval, `age` after the last one.

    Every sleep ends a little late. If that counted, each run of a schedule would wait longer than
    the one before, until one was turned away. A real delay does count.
    """
    return min(age - interval, interval / 1000, 0.02)


def fail_if_stuck(reason: str, age: float, limit: float | None) -> None:
    """Raise Failure if the lock has been held for `age` seconds, and --stuck allows fewer."""
    if limit is not None and age > limit:
        stack.report_turned_away("refused")
        held, most = durations.show(age), durations.show(limit)
        raise exits.Failure(f"{reason} for {held}: stuck for more than {most}")

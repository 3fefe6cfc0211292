"""retry: run a command again until it works."""

import os
import stat

from common import program
from common.cli import durations, exits
from common.cli.options import Arguments
from common.cli.tool import Tool
from common.process import loop
from retry import replay
from retry.attempt import Attempt, has_reader
from retry.settings import OPTIONS, Settings


def retry(arguments: Arguments) -> int:
    settings = Settings(arguments)
    deadline = loop.deadline_after(settings.total_timeout)
    stdin = stdin_for(settings.most)
    number = 0
    while True:
        number += 1
        attempt = Attempt(settings, number, deadline)
        attempt.run(stdin)
        again = attempt.deserves_another()
        if not again or number == settings.most:
            return end_with(attempt, reached_max=again)
        if (status := prepare_next(settings, attempt)) is not None:
            return status


def stdin_for(most: int) -> replay.Stdin:
    mode = os.fstat(0).st_mode
    if most == 1 or stat.S_ISCHR(mode):
        return replay.Stdin()
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        from retry.recorder import Recorded

        return Recorded()
    return replay.Rewound()


def end_with(attempt: Attempt, reached_max: bool) -> int:
    attempt.emit_held_output(1)
    exits.log(f"attempt {attempt.number} exit {attempt.result.status}")
    if reached_max:
        exits.log(f"reached max {attempt.number} attempts")
    if attempt.out_of_time:
        return end_out_of_time(attempt)
    attempt.report_timeout()
    return attempt.result.exit


def end_out_of_time(attempt: Attempt) -> int:
    attempt.report_timeout()
    exits.report("timeout")
    exits.log(f"reached total timeout {durations.show(attempt.settings.total_timeout or 0)}")
    return exits.TIMED_OUT


def prepare_next(settings: Settings, attempt: Attempt) -> int | None:
    """Run --between and sleep. Returns a status if there can be no next attempt after all."""
    from retry import interval

    delay = interval.delay_after(attempt, settings)

    def has_time() -> bool:
        left = loop.remaining(attempt.deadline)
        return left is None or delay < left

    report = f"attempt {attempt.number} exit {attempt.result.status}"
    exits.log(f"{report}; sleeping {durations.show(delay)}")
    if settings.between and has_time():
        from retry import between

        if (status := between.run(settings, attempt)) is not None:
            attempt.emit_held_output(1)
            return status
    if not has_time():
        attempt.emit_held_output(1)
        interval.pause(loop.remaining(attempt.deadline) or 0)
        return end_out_of_time(attempt)
    attempt.emit_held_output(2)
    interval.pause(delay)
    return None if has_reader() else attempt.result.exit


TOOL = Tool("retry", OPTIONS, retry, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

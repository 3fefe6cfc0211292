"""The time between two attempts: how long it is, and sleeping through it."""

import os

from common.process import loop
from common.process.signals import signal
from retry import backoff
from retry.attempt import Attempt
from retry.settings import Settings

DEFAULT_CAP = 30.0


def delay_after(attempt: Attempt, settings: Settings) -> float:
    cap = settings.max_delay
    if settings.delay_pattern:
        from retry import retry_after

        if (asked := retry_after.requested(attempt.matchers)) is not None:
            return min(asked, cap or asked)
    if cap is None:
        cap = max(DEFAULT_CAP, settings.delay)
    seconds = backoff.delay(attempt.number, settings.delay, settings.backoff, cap)
    return backoff.jittered(seconds, settings.jitter, int.from_bytes(os.urandom(4)) / 2**32)


def pause(seconds: float) -> None:
    """Sleep between attempts. USR1 and USR2 are meant for the command, and must not end us."""

    def on_signal(number: int, _from_terminal: bool) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            loop.act_as_usual(number)

    loop.add_listener(on_signal)
    loop.sleep(seconds)
    loop.remove_listener(on_signal)

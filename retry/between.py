"""Running the command of --between."""

from common.cli import durations, exits
from common.process import hooks, loop
from common.process.signals import signal
from retry.attempt import Attempt, end_tree
from retry.settings import Settings


def run(settings: Settings, attempt: Attempt) -> int | None:
    """Returns what retry must exit with, or None if it may go on."""
    variables = {"RETRY_STATUS": str(attempt.result.status), "RETRY_ATTEMPT": str(attempt.number)}
    hook = hooks.start_script(settings.between, variables)
    # These are meant for the command, and would kill the shell.
    hook.withhold(signal.SIGUSR1)
    hook.withhold(signal.SIGUSR2)
    limit = settings.total_timeout or 0
    if not (in_time := hook.wait(loop.remaining(attempt.deadline))):
        end_tree(hook, settings, limit)
    result = hook.finish()
    if result.told_to_end:
        return result.exit if result.cut_short else -result.told_to_end
    if not in_time:
        exits.report("timeout")
        cause, status = f"timed out after {durations.show(limit)} in all", exits.TIMED_OUT
    elif result.status:
        attempt.report_timeout()
        # Under `-c 0` the attempt may have passed, which must not hide this failure.
        cause, status = f"failed with status {result.status}", attempt.result.exit or exits.FAILED
    else:
        return None
    loop.announce(exits.say, f"--between {cause}; giving up after attempt {attempt.number}")
    return status

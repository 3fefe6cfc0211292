"""once: run one at a time."""

import time

from runutils.common import program
from runutils.common.cli import durations, messages
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool, whole_number
from runutils.common.process.launch import Command
from runutils.common.state import directories, gates, holders, keys
from runutils.once.slot import Slot, find_directories, take_free

OPTIONS = (
    *gates.OPTIONS,
    Option("-j --jobs", "N"),
    gates.STUCK,
    Option("-d --dir", "DIR", env="ONCE_DIR"),
    Option("--list", operands="nothing"),
    Option("--json", needs="--list"),
    FOREGROUND,
)
# A waiter keeps each slot's file open.
MOST_JOBS = 1000


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.gate = gates.Gate(arguments)
        self.jobs = arguments.get("--jobs", whole_number(1, MOST_JOBS), 1)
        self.stuck = arguments.get("--stuck", durations.parse, None)
        self.directory = arguments.text("--dir")
        self.command = Command.given(arguments)
        if self.gate.label:
            self.key = keys.of_label(self.gate.label)
        else:
            self.key = keys.of_fields([keys.working_directory(), *self.command.words])


def turn_away(settings: Settings, slots: list[Slot]) -> int:
    """Skip, refuse or time out, and name the oldest holder if we know it. Returns the status."""
    found = filter(None, (holders.find(slot.busy.path) for slot in slots))
    pid_since = {holder.since: holder.pid for holder in found if holder.since is not None}
    if not pid_since:
        return settings.gate.turn_away("lock held elsewhere")
    since = min(pid_since)
    pid, age = pid_since[since], max(time.time() - since, 0)
    reason = f"lock held elsewhere by pid {pid}" if pid else "lock held elsewhere"
    gates.fail_if_stuck(reason, age, settings.stuck)
    return settings.gate.turn_away(f"{reason} for {durations.show(age)}")


def once(arguments: Arguments) -> int:
    if arguments.has("--list"):
        from runutils.once import listing

        return listing.show(arguments)
    settings = Settings(arguments)
    places = find_directories(settings.directory)
    slots = [Slot(places, name) for name in directories.numbered(settings.key, settings.jobs)]
    slot = take_free(slots)
    if slot is None and settings.gate.waits:
        from runutils.once import waiting

        if waiting.would_deadlock(slots):
            cause = "by an ancestor of this process: waiting would deadlock"
            return settings.gate.refuse(f"lock held elsewhere, {cause}")
        messages.log(f"waiting for {slots[0].files[-1].path}")
        slot = waiting.wait_for_slot(slots, settings.gate)
    if slot is None:
        return turn_away(settings, slots)
    return slot.run(settings.command, settings.gate.label)


TOOL = Tool("once", OPTIONS, once, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

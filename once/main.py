"""once: run one at a time."""

import os

from common import program
from common.cli import durations, exits
from common.cli.options import FOREGROUND, Arguments, Option, whole_number
from common.cli.tool import Tool
from common.process import descriptors, loop
from common.process.guard import GuardedChild
from common.process.launch import Command
from common.state import directories, gates, keys, locks
from once import holder
from once.slot import Slot

OPTIONS = (
    *gates.OPTIONS,
    Option("-j --jobs", "N"),
    Option("--stuck", "DUR"),
    Option("-d --dir", "DIR", env="ONCE_DIR"),
    FOREGROUND,
)
# A waiter keeps each slot's file open.
MOST_JOBS = 1000
SURVIVOR_RECHECK = 1.0


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.gate = gates.Gate(arguments)
        self.jobs = arguments.get("--jobs", whole_number(1, MOST_JOBS), 1)
        self.stuck = arguments.get("--stuck", durations.parse, None)
        self.directory = arguments.text("--dir")
        self.command = Command.given(arguments)
        if self.stuck is not None and not self.gate.skips:
            raise exits.Failure("--stuck needs --skip")


def find_slots(settings: Settings) -> list[Slot]:
    label = settings.gate.label
    if label:
        key = keys.of_label(label)
    else:
        key = keys.of_fields([keys.working_directory(), *settings.command.words])
    directory = directories.directory("once", settings.directory)
    descriptor = directories.open_directory(directory)
    return [
        Slot(descriptor, path) for path in directories.numbered(f"{directory}/{key}", settings.jobs)
    ]


def take_free(slots: list[Slot]) -> Slot | None:
    return next((slot for slot in slots if slot.try_take()), None)


def held_by_ancestor(slot: Slot) -> bool:
    from common.process import processes
    from common.state import holders

    if slot.survivor is not None:
        return slot.survivor in processes.ancestors(os.getpid())
    try:
        return holders.held_by_ancestor(slot.open())
    finally:
        os.close(slot.descriptor)


def wait_for_slot(slots: list[Slot], gate: gates.Gate) -> Slot | None:
    if len(slots) == 1:
        return wait_at_front(slots, gate)
    # Watching a slot takes a thread, so only the first in line watches them all.
    line = locks.WaitQueue(directories.open_file(f"{slots[-1].path}.queue", os.O_RDONLY))
    slot = None
    while slot is None and gate.patience() != 0:
        line.wait(gate.patience())
        slot = take_free(slots) or (wait_at_front(slots, gate) if line.first else None)
    line.leave()
    return slot


def wait_at_front(slots: list[Slot], gate: gates.Gate) -> Slot | None:
    from common.process import processes

    while True:
        by_descriptor = {slot.open(): slot for slot in slots}
        winner = locks.lock_any(list(by_descriptor), gate.patience())
        if winner is None:
            return None
        slot = by_descriptor[winner]
        if slot.confirm():
            return slot
        if (survivor := slot.survivor) is not None:
            pause = loop.sooner(gate.patience(), SURVIVOR_RECHECK)
            loop.call(processes.wait_for_exit, survivor, pause)
        if (free := take_free(slots)) or gate.patience() == 0:
            return free


def turn_away(settings: Settings, slots: list[Slot]) -> int:
    holders = [found for slot in slots if (found := holder.pid_and_age(slot.path))]
    if not holders:
        return settings.gate.turn_away("lock held elsewhere")
    pid, age = max(holders, key=lambda found: found[1])
    reason = f"lock held elsewhere by pid {pid} for {durations.show(age)}"
    if settings.stuck is not None and age > settings.stuck:
        raise exits.Failure(f"{reason}: stuck for more than {durations.show(settings.stuck)}")
    return settings.gate.turn_away(reason)


def once(arguments: Arguments) -> int:
    settings = Settings(arguments)
    slots = find_slots(settings)
    slot = take_free(slots)
    if slot is None and settings.gate.waits:
        if all(map(held_by_ancestor, slots)):
            return settings.gate.refuse(
                "lock held elsewhere, by an ancestor of this process: waiting would deadlock"
            )
        exits.log(f"waiting for {slots[0].path}")
        slot = wait_for_slot(slots, settings.gate)
    if slot is None:
        return turn_away(settings, slots)
    try:
        exits.log(f"acquired {slot.path}")
        child = GuardedChild(
            settings.command,
            keep=slot.descriptors(),
            before_exec=lambda: descriptors.pass_on(slot.descriptor),
            take_over=slot.hold_during,
        )
        return child.finish().exit
    finally:
        slot.release()


TOOL = Tool("once", OPTIONS, once, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

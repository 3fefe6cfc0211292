"""ratelimit: bound how often a command starts."""

import os
import time

from common import program
from common.cli import durations, exits
from common.cli.options import FOREGROUND, Arguments, Option, whole_number
from common.cli.tool import Tool
from common.process import executable, loop
from common.process.child import Child
from common.process.launch import Command
from common.state import directories, gates, keys, locks

OPTIONS = (
    Option("-i --interval", "DUR", env="RATELIMIT_INTERVAL"),
    Option("-n --count", "N"),
    *gates.OPTIONS,
    Option("-d --dir", "DIR", env="RATELIMIT_DIR"),
    FOREGROUND,
)
# The directory's lock is held for microseconds, but on an overloaded machine hundreds may queue
# for it. Only a holder that was suspended should outlast this.
LOCK_PATIENCE = 120.0
# A stamp that matters for longer than this is kept from the cleaners of /tmp.
LONG_INTERVAL = 3600.0


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.gate = gates.Gate(arguments)
        self.interval = arguments.get("--interval", durations.parse, 1.0)
        self.count = arguments.get("--count", whole_number(1, 100_000), 1)
        self.directory = arguments.text("--dir")
        self.command = Command.given(arguments)


def stamp(path: str, lasting: bool = False) -> None:
    descriptor = directories.open_shared(path)
    if lasting:
        directories.set_in_use(descriptor, True)
    now = time.time_ns()
    try:
        try:
            os.utime(descriptor, ns=(now, now))
        except PermissionError:
            os.utime(descriptor)  # On another user's file, only the kernel's coarser "now".
    except OSError as error:
        raise exits.cannot("stamp", path, error) from None
    finally:
        os.close(descriptor)


def age(path: str) -> float:
    try:
        stamped = os.lstat(path).st_mtime_ns
    except FileNotFoundError:
        return float("inf")
    seconds = (time.time_ns() - stamped) / 1e9
    if seconds < 0:
        stamp(path)  # From the future: count it as now, so that it costs one interval.
    return max(seconds, 0)


def first_stamp(settings: Settings, key: str) -> str:
    return f"{directories.directory('ratelimit', settings.directory)}/{key}"


def claim(settings: Settings, key: str) -> float:
    """Stamp the oldest slot and return 0, or return how long it still has to cool down."""
    return directories.despite_removal(lambda: claim_at(settings, first_stamp(settings, key)))


def claim_at(settings: Settings, path: str) -> float:
    directory = os.path.dirname(path)
    lock = directories.open_directory(directory)
    patience = settings.gate.patience()
    if not locks.lock(lock, None if patience is None else max(patience, LOCK_PATIENCE)):
        raise exits.Failure(f"another process keeps the state directory locked: '{directory}'")
    try:
        oldest, slot = max((age(slot), slot) for slot in directories.numbered(path, settings.count))
        if oldest < settings.interval:
            return settings.interval - oldest
        stamp(slot, lasting=settings.interval > LONG_INTERVAL)
        return 0
    finally:
        locks.release(lock)


def wait_for_slot(settings: Settings, key: str, cooldown: float) -> float:
    """Wait for our turn and claim a slot. Returns 0, or the cooldown left when time ran out."""
    queue = directories.despite_removal(
        lambda: directories.open_shared(f"{first_stamp(settings, key)}.queue")
    )
    line = locks.WaitQueue(queue)
    while cooldown and (patience := settings.gate.patience()) != 0:
        due = time.monotonic() + cooldown
        if line.first:
            loop.sleep(loop.sooner(patience, cooldown))
        else:
            line.wait(patience)
        # A cooldown that we have seen holds even if its stamp has been removed since.
        cooldown = loop.remaining(due) or claim(settings, key)
    line.leave()
    return cooldown


def ratelimit(arguments: Arguments) -> int:
    settings = Settings(arguments)
    executable.find(settings.command.words[0])  # A typo must not spend the slot.
    label = settings.gate.label
    key = keys.of_label(label) if label else keys.of_fields(settings.command.words)
    cooldown = claim(settings, key)
    if cooldown and settings.gate.waits:
        exits.log(f"waiting: cooldown {durations.show(cooldown)} remaining")
        cooldown = wait_for_slot(settings, key, cooldown)
    if cooldown:
        return settings.gate.turn_away(f"cooldown {durations.show(cooldown)} remaining")
    return Child(settings.command).finish().exit


TOOL = Tool("ratelimit", OPTIONS, ratelimit, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

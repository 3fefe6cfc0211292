"""ratelimit: bound how often a command starts."""

import os
import time

from runutils.common import program
from runutils.common.cli import durations, exits, messages
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool, whole_number
from runutils.common.process import loop, programs
from runutils.common.process.child import Child
from runutils.common.process.launch import Command
from runutils.common.state import directories, gates, keys, locks

OPTIONS = (
    Option("-i --interval", "DUR", env="RATELIMIT_INTERVAL"),
    Option("-n --count", "N"),
    *gates.OPTIONS,
    Option("-d --dir", "DIR", env="RATELIMIT_DIR"),
    FOREGROUND,
)
# The directory's lock is held for microseconds, but on an overloaded machine hundreds may queue
# for it. Only a holder that was suspended should outlast this.
LOCK_TIMEOUT = 120.0


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.gate = gates.Gate(arguments)
        self.interval = arguments.get("--interval", durations.parse, 1.0)
        # A stamp that matters for over an hour is kept from the cleaners of /tmp.
        self.lasting = self.interval > 3600
        self.count = arguments.get("--count", whole_number(1, 100_000), 1)
        self.directory = arguments.text("--dir")
        self.command = Command.given(arguments)
        self.key, self.old_key = keys.of_job(self.gate.label, self.command.words)

    def slots(self, directory: str, key: str) -> list[str]:
        return directories.numbered(f"{directory}/{key}", self.count) if key else []


def stamp_directories(chosen: str) -> list[str]:
    """The stamps' directory, made if missing, and then any others whose stamps count too."""
    runtime, user = directories.runtime_directory(), os.geteuid()
    if chosen or (runtime and not directories.is_login_directory(runtime)):
        return [directories.directory("ratelimit", chosen)]
    own = directory_in_home() or directories.tmp_directory("ratelimit")
    others = f"/run/user/{user}/ratelimit", f"/tmp/ratelimit-{user}"
    return [own, *(each for each in others if each != own and not directories.fault_of(each))]


def directory_in_home() -> str:
    """This host's directory in the user's home, or "" if there is no writable home."""
    try:
        shared = directories.lasting_directory("ratelimit", as_under_cron=True)
        if not os.path.isdir(shared.removesuffix(".local/state/ratelimit")):
            return ""  # Root could make a /nonexistent, but should not.
        path = f"{shared}/{os.uname().nodename.replace('/', '_')}"
        directories.despite_removal(lambda: directories.make_directory(path))
    except exits.Failure:
        return ""
    return path if os.access(path, os.W_OK | os.X_OK) else ""


def write_stamp(path: str, when: int, lasting: bool = False) -> None:
    descriptor = directories.open_shared(path)
    if lasting:
        directories.set_in_use(descriptor, True)
    try:
        try:
            os.utime(descriptor, ns=(when, when))
        except PermissionError:
            os.utime(descriptor)  # On another user's file, only the kernel's coarser "now".
    except OSError as error:
        raise exits.cannot("stamp", path, error) from None
    finally:
        os.close(descriptor)


def read_stamp(path: str) -> int:
    """The start of a run in epoch nanoseconds, which is the file's mtime, or 0 if there is none."""
    try:
        stamped = os.lstat(path).st_mtime_ns
    except FileNotFoundError:
        return 0
    if stamped > (now := time.time_ns()):
        write_stamp(path, now)  # From the future: count it as now, so that it costs one interval.
    return min(stamped, now)


def import_stamps(settings: Settings, places: list[str], slots: list[str]) -> None:
    """Copy in any later starts from the other directories, and move in those of the old key."""
    # The first kind stay, for a caller that has no home or names that directory.
    copied = [path for place in places[1:] for path in settings.slots(place, settings.key)]
    moved = [path for place in places for path in settings.slots(place, settings.old_key)]
    if starts := sorted(filter(None, map(read_stamp, copied + moved)), reverse=True):
        held = sorted((read_stamp(slot), slot) for slot in slots)
        known = {start for start, _ in held}
        new = [start for start in starts if start not in known]
        for start, (oldest, slot) in zip(new, held, strict=False):
            if start > oldest:
                write_stamp(slot, start, settings.lasting)
        for path in moved:
            directories.discard(path)


def claim(settings: Settings, waited_out: bool = False) -> float:
    """Stamp the oldest slot and return 0, or return how long it still has to cool down."""
    places = stamp_directories(settings.directory)
    lock, timeout = directories.open_directory(places[0]), settings.gate.time_left()
    if not locks.lock(lock, None if timeout is None else max(timeout, LOCK_TIMEOUT)):
        raise exits.Failure(f"another process keeps the state directory locked: '{places[0]}'")
    try:
        slots = settings.slots(places[0], settings.key)
        import_stamps(settings, places, slots)
        oldest, slot = min((read_stamp(slot), slot) for slot in slots)
        now = time.time_ns()
        age = max(now - oldest, 0) / 1e9
        if oldest and age < settings.interval:
            return settings.interval - age
        if oldest and waited_out:
            now -= int(gates.overslept(age, settings.interval) * 1e9)
        write_stamp(slot, now, settings.lasting)
        return 0
    finally:
        locks.release(lock)


def open_queue(settings: Settings) -> int:
    directory = stamp_directories(settings.directory)[0]
    return directories.open_shared(f"{directory}/{settings.key}.queue")


def wait_for_slot(settings: Settings, cooldown: float) -> float:
    """Wait for our turn and claim a slot. Returns 0, or the cooldown left when time ran out."""
    queue = locks.WaitQueue(directories.despite_removal(lambda: open_queue(settings)))
    while cooldown and (timeout := settings.gate.time_left()) != 0:
        due = time.monotonic() + cooldown
        if queue.first:
            loop.sleep(loop.sooner(timeout, cooldown))
        else:
            queue.wait(timeout)
        # A cooldown that we have seen holds even if its stamp has been removed since.
        cooldown = loop.remaining(due) or directories.despite_removal(lambda: claim(settings))
    queue.leave()
    return cooldown


def wait_out(settings: Settings, cooldown: float) -> float:
    """For -s and -f: claim a slot that is all but free. Returns 0, or the cooldown that is left."""
    deadline = time.monotonic() + settings.gate.patience(settings.interval)
    # Another caller may take the slot first, and with -n the next may be as near.
    while cooldown and time.monotonic() + cooldown <= deadline:
        messages.log(f"waiting: cooldown {durations.show(cooldown)} remaining")
        loop.sleep(cooldown)
        cooldown = directories.despite_removal(lambda: claim(settings, waited_out=True))
    return cooldown


def ratelimit(arguments: Arguments) -> int:
    settings = Settings(arguments)
    programs.find(settings.command.words[0])  # A typo must not spend the slot.
    cooldown = directories.despite_removal(lambda: claim(settings))
    if cooldown and settings.gate.waits:
        messages.log(f"waiting: cooldown {durations.show(cooldown)} remaining")
        cooldown = wait_for_slot(settings, cooldown)
    elif cooldown:
        cooldown = wait_out(settings, cooldown)
    if cooldown:
        return settings.gate.turn_away(f"cooldown {durations.show(cooldown)} remaining")
    return Child(settings.command).finish().exit


TOOL = Tool("ratelimit", OPTIONS, ratelimit, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

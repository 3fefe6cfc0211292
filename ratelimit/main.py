"""ratelimit: bound how often a command starts.

A limit of N starts remembers the last N, each as a stamp: the mtime of an empty file. A run may
start once the oldest stamp is an interval old, and it then sets that stamp to now. The time until
then is the cooldown. Stamps are read and set under a short flock on their directory.

The stamp is set before the command starts, and in one call. So a crash can waste a start, but never
allows an extra one, and leaves nothing to repair.
"""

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
# The time of a stamp that is missing. once gives its lock files this mtime, so they are no starts.
NEVER = 0


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.gate = gates.Gate(arguments)
        self.interval = arguments.get("--interval", durations.parse, 1.0)
        # A stamp that matters for over an hour is kept from the cleaners of /tmp.
        self.is_lasting = self.interval > 3600
        self.count = arguments.get("--count", whole_number(1, 100_000), 1)
        self.directory = arguments.text("--dir")
        self.command = Command.given(arguments)
        self.key, self.old_key = keys.of_job(self.gate.label, self.command.words)

    def stamp_files(self, directory: str, key: str) -> list[str]:
        return directories.numbered(f"{directory}/{key}", self.count)


def stamp_directories(chosen: str) -> list[str]:
    """The stamps' directory, made if missing, and then any others whose stamps count too."""
    runtime, user = directories.runtime_directory(), os.geteuid()
    if chosen or (runtime and not directories.is_login_directory(runtime)):
        return [directories.directory("ratelimit", chosen)]
    own = directory_in_home() or directories.tmp_directory("ratelimit")
    others = f"/run/user/{user}/ratelimit", f"/tmp/ratelimit-{user}"
    return [own, *(each for each in others if each != own and not directories.fault_of(each))]


def directory_in_home() -> str | None:
    """This host's directory in the user's home, or None if there is no writable home."""
    try:
        shared = directories.lasting_directory("ratelimit", as_under_cron=True)
        if not os.path.isdir(shared.removesuffix(".local/state/ratelimit")):
            return None  # Root could make a /nonexistent, but should not.
        path = f"{shared}/{os.uname().nodename.replace('/', '_')}"
        directories.despite_removal(lambda: directories.make_directory(path))
    except exits.Failure:
        return None
    return path if os.access(path, os.W_OK | os.X_OK) else None


def write_stamp(path: str, when: int, is_lasting: bool = False) -> None:
    """Record a start at `when`, in epoch nanoseconds."""
    descriptor = directories.open_shared(path)
    if is_lasting:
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
    """The start that the file records, in epoch nanoseconds, or NEVER."""
    try:
        stamped = os.lstat(path).st_mtime_ns
    except FileNotFoundError:
        return NEVER
    if stamped > (now := time.time_ns()):
        write_stamp(path, now)  # From the future: count it as now, so that it costs one interval.
    return min(stamped, now)


def import_stamps(settings: Settings, places: list[str]) -> None:
    """Count the starts that are stamped in the other directories, or under the job's old key.

    Stamps of the old key are then removed, so that only one job inherits them. The others stay,
    for a caller that has no home or names that directory.
    """
    own, *others = places
    copied = [path for place in others for path in settings.stamp_files(place, settings.key)]
    moved = []
    if old_key := settings.old_key:
        moved = [path for place in places for path in settings.stamp_files(place, old_key)]
    starts = [start for start in map(read_stamp, copied + moved) if start != NEVER]
    if starts:
        merge_starts(starts, settings.stamp_files(own, settings.key), settings.is_lasting)
        for path in moved:
            directories.discard(path)


def merge_starts(starts: list[int], files: list[str], is_lasting: bool) -> None:
    """Leave in the files the latest of their own starts and of these."""
    oldest_first = sorted((read_stamp(path), path) for path in files)
    known = {stamped for stamped, _ in oldest_first}
    newest_first = sorted((start for start in starts if start not in known), reverse=True)
    for start, (stamped, path) in zip(newest_first, oldest_first, strict=False):
        if start > stamped:
            write_stamp(path, start, is_lasting)


def try_start(settings: Settings, waited_out: bool = False) -> float:
    """Stamp a start and return 0 if the limit allows one now. Otherwise return the cooldown.

    `waited_out` says that -s or -f has just slept through the end of the interval.
    """
    return directories.despite_removal(lambda: _try_start(settings, waited_out))


def _try_start(settings: Settings, waited_out: bool) -> float:
    places = stamp_directories(settings.directory)
    own = places[0]
    lock, timeout = directories.open_directory(own), settings.gate.time_left()
    if not locks.lock(lock, None if timeout is None else max(timeout, LOCK_TIMEOUT)):
        raise exits.Failure(f"another process keeps the state directory locked: '{own}'")
    try:
        import_stamps(settings, places)
        files = settings.stamp_files(own, settings.key)
        oldest, oldest_file = min((read_stamp(path), path) for path in files)
        start = time.time_ns()
        if oldest != NEVER:
            age = max(start - oldest, 0) / 1e9
            if age < settings.interval:
                return settings.interval - age
            if waited_out:
                start -= int(gates.overslept(age, settings.interval) * 1e9)
        write_stamp(oldest_file, start, settings.is_lasting)
        return 0
    finally:
        locks.release(lock)


def open_queue(settings: Settings) -> int:
    directory = stamp_directories(settings.directory)[0]
    return directories.open_shared(f"{directory}/{settings.key}.queue")


def wait_for_turn(settings: Settings, cooldown: float) -> float:
    """For -w and -t: wait and stamp a start. Returns 0, or the cooldown left when time ran out."""
    queue = locks.WaitQueue(directories.despite_removal(lambda: open_queue(settings)))
    while cooldown and (timeout := settings.gate.time_left()) != 0:
        due = time.monotonic() + cooldown
        if queue.is_first:
            loop.sleep(loop.sooner(timeout, cooldown))
        else:
            queue.wait(timeout)
        # A cooldown that we have seen holds even if its stamp has been removed since.
        cooldown = loop.remaining(due) or try_start(settings)
    queue.leave()
    return cooldown


def wait_out(settings: Settings, cooldown: float) -> float:
    """For -s and -f: wait and stamp a start, but only if the cooldown is nearly over.

    Returns 0, or the cooldown that is left.
    """
    deadline = time.monotonic() + settings.gate.patience(settings.interval)
    # Another caller may start first, and with -n the next cooldown may be as short.
    while cooldown and time.monotonic() + cooldown <= deadline:
        messages.log(f"waiting: cooldown {durations.show(cooldown)} remaining")
        loop.sleep(cooldown)
        cooldown = try_start(settings, waited_out=True)
    return cooldown


def ratelimit(arguments: Arguments) -> int:
    settings = Settings(arguments)
    programs.find(settings.command.words[0])  # A typo must not count as a start.
    cooldown = try_start(settings)
    if cooldown and settings.gate.waits:
        messages.log(f"waiting: cooldown {durations.show(cooldown)} remaining")
        cooldown = wait_for_turn(settings, cooldown)
    elif cooldown:
        cooldown = wait_out(settings, cooldown)
    if cooldown:
        return settings.gate.turn_away(f"cooldown {durations.show(cooldown)} remaining")
    return Child(settings.command).finish().exit


TOOL = Tool("ratelimit", OPTIONS, ratelimit, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

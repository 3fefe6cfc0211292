"""memoize: cache a command's stdout."""

import os
import stat

from common import program
from common.cli import durations, exits
from common.cli.options import FOREGROUND, Arguments, Option
from common.cli.tool import Tool
from common.process import loop
from common.state import directories, keys
from common.streams import output
from memoize import cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from memoize.draft import Draft
    from memoize.stdin import Watch

OPTIONS = (
    Option("-t --ttl", "DUR", env="MEMOIZE_TTL"),
    Option("-l --label", "LABEL"),
    Option("-w --workdir"),
    Option("-i --stdin"),
    Option("--env", "NAME"),
    Option("--dep", "PATH"),
    Option("-s --slide"),
    Option("-e --empty"),
    Option("-b --buffer"),
    Option("--stale-if-error", "DUR"),
    Option("-c --cache-only"),
    Option("-r --refresh"),
    Option("--forget"),
    Option("-C --clear"),
    Option("--prune", "DUR"),
    Option("-f --file", "FILE"),
    Option("-d --dir", "DIR", env="MEMOIZE_DIR"),
    FOREGROUND,
)


def parse_variable(name: str) -> str:
    """Refuse a name that no variable can have, as it would never change the key."""
    if not name or any(char in name for char in "=,$ \r"):
        raise ValueError("expected one variable's name; repeat the option for more")
    return name


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.ttl = arguments.get("--ttl", durations.parse, 86400.0)
        self.label = arguments.text("--label")
        self.workdir = arguments.has("--workdir")
        self.stdin = arguments.has("--stdin")
        self.variables = sorted(set(arguments.all("--env", parse_variable)))
        self.dependencies = sorted(set(arguments.all("--dep", str)))
        self.slide = arguments.has("--slide")
        self.empty = arguments.has("--empty")
        self.stale_if_error = arguments.get("--stale-if-error", durations.parse, None)
        self.buffer = arguments.has("--buffer") or self.stale_if_error is not None
        self.mode = arguments.one_of("--cache-only", "--refresh", "--forget")
        self.sweep = arguments.one_of("--clear", "--prune")
        self.prune = arguments.get("--prune", durations.parse, None)
        self.file = arguments.text("--file")
        self.name = os.environ.get("MEMOIZE_FILENAME", "")
        self.directory = arguments.text("--dir")
        self.foreground = arguments.has("--foreground")
        if self.file and self.sweep:
            raise exits.Failure(f"{self.sweep} and --file are mutually exclusive (use --forget)")
        if "/" in self.name and not self.file:
            raise exits.Failure(f"invalid MEMOIZE_FILENAME: '{self.name}' (for a path, use --file)")
        never_runs = (self.file or self.name) and self.mode in ("--cache-only", "--forget")
        self.command = arguments.operands if self.sweep or never_runs else arguments.command()


def cache_directory(settings: Settings) -> str:
    directory = directories.despite_removal(
        lambda: directories.directory("memoize", settings.directory)
    )
    return f"{directory}/{keys.of_label(settings.label)}" if settings.label else directory


def key(settings: Settings, stdin_digest: str) -> str:
    fields = list(settings.command)
    # No argument can hold a NUL, so none can pass for one of these.
    if settings.workdir:
        fields.append(f"\0workdir\0{keys.working_directory()}")
    if settings.stdin:
        fields.append(f"\0stdin\0{stdin_digest}")
    for name in settings.variables:
        fields.append(f"\0env\0{name}" + (f"\0{os.environ[name]}" if name in os.environ else ""))
    fields += [f"\0dep\0{path}\0{version_of(path)}" for path in settings.dependencies]
    return keys.of_fields(fields)


def version_of(path: str) -> str:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    return f"{status.st_mtime_ns} {status.st_size}"


def entry_name(settings: Settings, stdin_digest: str) -> str:
    return "" if settings.file else settings.name or key(settings, stdin_digest)


def entry_path(settings: Settings, name: str) -> str:
    if settings.file:
        return os.path.realpath(settings.file)
    return f"{cache_directory(settings)}/{name}{cache.SUFFIX}"


def usable_entry(settings: Settings, path: str) -> cache.Entry | None:
    entry = cache.open_entry(path)
    return entry if entry and (entry.size or settings.empty) else None


def serve(entry: cache.Entry) -> int:
    exits.report("cached")
    loop.call(output.send_file, 1, entry.descriptor, 0, entry.size)
    return 0


def serve_hit(settings: Settings, entry: cache.Entry) -> int:
    exits.log(f"fresh cache is found with size: {entry.size}")
    if settings.slide:
        os.utime(entry.descriptor)
    return serve(entry)


def watch_stdin() -> "Watch | None":
    if stat.S_ISCHR(os.fstat(0).st_mode):
        return None  # A terminal or /dev/null shows no sign of being read.
    from memoize.stdin import Watch

    return Watch()


def run_and_fill(
    settings: Settings, draft: "Draft", stdin: int | None, old: cache.Entry | None
) -> int:
    from common.process.child import Child
    from common.process.executable import CannotStart
    from common.process.launch import Command
    from common.streams.capture import Capture
    from memoize.fill import Fill

    for name in [name for name in os.environb if name.startswith(b"MEMOIZE_")]:
        del os.environb[name]
    watch = None if settings.stdin else watch_stdin()
    fill = Fill(draft, streaming=not settings.buffer)
    try:
        command = Command(settings.command, settings.foreground, is_job=True)
        result = Child(command, Capture(fill), stdin=stdin).finish()
    except CannotStart as failure:
        if old and may_stand_in(settings, old):
            draft.release()
            return serve_stale(old, str(failure))
        raise
    read_stdin = watch is not None and watch.was_read()
    try:
        whole = result.output == "whole" and not result.told_to_end and not fill.failure
        if result.status == 0 and whole and (fill.size or settings.empty):
            if read_stdin:
                exits.say("not cached: the command read stdin (add --stdin, or </dev/null)")
            else:
                draft.commit()
                exits.log(f"cached {fill.size} bytes")
    finally:
        draft.release()
        if result.status == 0 or not settings.buffer:
            fill.deliver(loop.PARTING_GRACE if result.cut_short else None)
    if fill.failure:
        raise fill.failure
    if (
        result.status
        and old
        and may_stand_in(settings, old)
        and not (result.told_to_end or read_stdin)
    ):
        return serve_stale(old, f"the command failed with status {result.status}")
    return result.exit


def may_stand_in(settings: Settings, entry: cache.Entry) -> bool:
    grace = settings.stale_if_error
    return grace is not None and entry.is_younger_than(settings.ttl + grace)


def serve_stale(entry: cache.Entry, reason: str) -> int:
    exits.say(f"{reason}; serving a stale entry, {durations.show(entry.age)} old")
    return serve(entry)


def memoize(arguments: Arguments) -> int:
    settings = Settings(arguments)
    if settings.sweep:
        from memoize.sweep import sweep

        exits.log(f"removed {sweep(cache_directory(settings), settings.prune)} entries")
        if not settings.command:
            return 0
    stdin_digest, stdin = "", None
    if settings.stdin:
        from memoize.stdin import digest

        stdin_digest, stdin = digest()
    name = entry_name(settings, stdin_digest)
    path = entry_path(settings, name)
    old = usable_entry(settings, path)
    if settings.mode == "--forget":
        cache.forget(path)
        return 0
    if old and old.is_younger_than(settings.ttl) and settings.mode != "--refresh":
        return serve_hit(settings, old)
    if settings.mode == "--cache-only":
        raise exits.Failure("cache is not found")

    from memoize.draft import Draft

    draft = Draft(
        lambda: entry_path(settings, name), user_named=bool(settings.name and not settings.file)
    )
    try:
        # One that was committed while we waited is the answer, however short our TTL.
        new = usable_entry(settings, draft.entry_path)
        if new and not (old and old.inode == new.inode) and settings.mode != "--refresh":
            draft.release()
            return serve_hit(settings, new)
        exits.log("no fresh cache; running the command")
        return run_and_fill(settings, draft, stdin, new)
    finally:
        draft.release()


TOOL = Tool("memoize", OPTIONS, memoize, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

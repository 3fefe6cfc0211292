"""memoize: cache a command's stdout."""

import os

from runutils.common import program
from runutils.common.cli import exits, messages
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool
from runutils.memoize.lookup import Lookup, Settings

OPTIONS = (
    Option("-t --ttl", "DUR", env="MEMOIZE_TTL"),
    Option("-l --label", "LABEL"),
    Option("-w --workdir"),
    Option("--any-dir"),
    Option("-i --stdin"),
    Option("--env", "NAME"),
    Option("--dep", "PATH"),
    Option("--hash", "PATH"),
    Option("--generates", "PATH"),
    Option("--stderr"),
    Option("--cache-failure", "DUR"),
    Option("--refresh-after", "DUR"),
    Option("-s --slide"),
    Option("-e --empty"),
    Option("-b --buffer"),
    Option("--stale-if-error", "DUR"),
    Option("-c --cache-only"),
    Option("-r --refresh"),
    Option("--forget"),
    Option("-C --clear"),
    Option("--prune", "DUR"),
    Option("--max-size", "SIZE"),
    Option("--list", operands="nothing"),
    Option("--json", needs="--list"),
    Option("-f --file", "FILE"),
    Option("-d --dir", "DIR", env="MEMOIZE_DIR"),
    FOREGROUND,
)


def memoize(arguments: Arguments) -> int:
    settings = Settings(arguments)
    if settings.mode == "--list" or settings.sweeps:
        from runutils.memoize import inventory

        if settings.mode == "--list":
            return inventory.show(settings, arguments.has("--json"))
        inventory.sweep(settings)
        if not settings.command:
            return 0
    lookup = Lookup(settings)
    if settings.mode == "--forget":
        lookup.forget()
        return 0
    return answer(lookup)


def answer(lookup: Lookup) -> int:
    """Serve a fresh entry, or else a stored failure, or else run the command."""
    settings = lookup.settings
    old = lookup.entry()
    is_fresh = old and old.is_younger_than(settings.ttl) and settings.mode != "--refresh"
    if old and is_fresh and lookup.restore(old):
        is_due = settings.refresh_after is not None and old.age >= settings.refresh_after
        if is_due and settings.mode != "--cache-only":
            from runutils.memoize.miss import renew_in_background

            renew_in_background(lookup, old)
        return lookup.serve_hit(old)
    if failure := lookup.failure():
        return lookup.serve_failure(failure, old)
    if settings.mode == "--cache-only":
        messages.log(lookup.why_missed(old))
        hint = hint_for_miss(lookup)
        raise exits.Failure(f"cache is not found ({hint})" if hint else "cache is not found")
    from runutils.memoize.miss import run_on_miss

    return run_on_miss(lookup, old)


def hint_for_miss(lookup: Lookup) -> str | None:
    """What to add to the message of a miss, if there is an entry that the user may expect."""
    from runutils.memoize import inventory

    settings = lookup.settings
    if lookup.unusable:
        return lookup.unusable
    if not settings.is_keyed or settings.any_directory or os.path.exists(lookup.path):
        return None
    if inventory.may_hold(os.path.dirname(lookup.path), settings.command):
        return "the key includes the working directory, unless --any-dir is given"
    return None


TOOL = Tool("memoize", OPTIONS, memoize, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

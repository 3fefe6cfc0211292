"""Running the command, and keeping what it printed."""

import os
import stat

from common import program
from common.cli import exits
from common.process import descriptors, loop, signals
from common.process.child import Child, Result
from common.process.executable import CannotStart
from common.process.launch import Command
from common.streams.capture import Capture
from memoize import cache
from memoize.cache import Entry
from memoize.draft import Busy, Draft
from memoize.fill import Fill
from memoize.lookup import Lookup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from memoize.stderr import Copy
    from memoize.stdin import Watch

# A command that died of one of these was stopped, and has not failed.
_STOPPED = {exits.SIGNALLED + number for number in (*signals.ENDING, signals.signal.SIGKILL)}


def run_on_miss(lookup: Lookup, old: Entry | None, waits: bool = True) -> int:
    settings = lookup.settings
    if lookup.fault:
        return _run(lookup, lookup.fault, old)
    try:
        draft = Draft(lookup.locate, bool(settings.name and not settings.file), waits)
    except Busy:
        raise
    except exits.Failure as failure:
        return _run(lookup, failure, old)  # The output matters more than the entry.
    try:
        # One that was committed while we waited is the answer, however short our TTL.
        lookup.path = draft.entry_path
        new = lookup.entry()
        if new and not (old and old.inode == new.inode) and settings.mode != "--refresh":
            draft.release()
            return lookup.serve_hit(new)
        if failed := lookup.failure():
            draft.release()
            return lookup.serve_failure(failed, new)
        return _run(lookup, draft, new)
    finally:
        draft.release()


def renew_in_background(lookup: Lookup, old: Entry) -> None:
    """Fork a run that holds nothing of the caller's, and gives up if another is under way."""

    def renew() -> int:
        os.setsid()
        exits.report_to(None)
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nothing, stream)
        descriptors.fill_closed_streams()
        for descriptor in descriptors.all_open():
            if descriptor > 2 and descriptor not in (lookup.stdin, old.descriptor):
                os.close(descriptor)
        return run_on_miss(lookup, old, waits=False)

    exits.log("renewing the entry in the background")
    try:
        if os.fork() == 0:
            program.end_with(renew)
    except OSError as error:
        exits.log(f"cannot fork: {error.strerror}")


def _run(lookup: Lookup, draft: Draft | exits.Failure, old: Entry | None) -> int:
    settings = lookup.settings
    exits.log(f"no fresh cache; running the command ({lookup.why_missed(old)})")
    if missing := lookup.missing_dependencies:
        exits.say("no such dependency: '" + "', '".join(missing) + "'")
    for name in [name for name in os.environb if name.startswith(b"MEMOIZE_")]:
        del os.environb[name]
    watch = None if settings.stdin else _watch_stdin()
    fill, stderr = Fill(draft, streaming=not settings.buffer), _copy_of_stderr(settings.stderr)
    stand_in = old if old and lookup.may_stand_in(old) else None
    try:
        command = Command(settings.command, settings.foreground, is_job=True)
        result = Child(command, Capture(fill, stderr), stdin=lookup.stdin).finish()
    except CannotStart as failure:
        if not stand_in:
            raise
        _release(draft)
        return lookup.serve_stale(stand_in, str(failure))
    read_stdin = watch is not None and watch.was_read()
    fault = fill.failure or (stderr.failure if stderr else None)
    try:
        size = fill.size + (stderr.size if stderr else 0)
        if isinstance(draft, Draft) and not fault and _is_worth_keeping(lookup, result, size):
            if read_stdin:
                exits.say("not cached: the command read stdin (add --stdin, or </dev/null)")
            else:
                _commit(lookup, draft, result.status, stderr)
                exits.log(f"cached {size} bytes")
    finally:
        _release(draft)
        if result.status == 0 or not settings.buffer:
            fill.deliver(loop.PARTING_GRACE if result.cut_short else None)
    if fault:
        raise fault
    if result.status and stand_in and not (result.told_to_end or read_stdin):
        return lookup.serve_stale(stand_in, f"the command failed with status {result.status}")
    return result.exit


def _release(draft: Draft | exits.Failure) -> None:
    if isinstance(draft, Draft):
        draft.release()


def _watch_stdin() -> "Watch | None":
    if stat.S_ISCHR(os.fstat(0).st_mode):
        return None  # A terminal or /dev/null shows no sign of being read.
    from memoize.stdin import Watch

    return Watch()


def _copy_of_stderr(is_wanted: bool) -> "Copy | None":
    if not is_wanted or descriptors.was_closed(2):
        return None
    from memoize.stderr import Copy

    return Copy()


def _is_worth_keeping(lookup: Lookup, result: Result, size: int) -> bool:
    if result.output != "whole" or result.told_to_end:
        return False
    if result.status == 0:
        return bool(size) or lookup.settings.empty
    takes_failures = lookup.settings.cache_failure is not None
    return takes_failures and result.started and result.status not in _STOPPED


def _commit(lookup: Lookup, draft: Draft, status: int, stderr: "Copy | None") -> None:
    from memoize import about

    settings, failure_path = lookup.settings, cache.beside(draft.entry_path, cache.FAILURE)
    path = failure_path if status else draft.entry_path
    if draft.commit(path) and (status or stderr or not settings.file):
        try:
            about.write(path, draft.descriptor, status, [settings.label, *settings.command], stderr)
        except (exits.Failure, OSError):
            if status or stderr:  # Otherwise only --list would miss it.
                raise
    if not status and os.path.lexists(failure_path):
        cache.forget(failure_path)

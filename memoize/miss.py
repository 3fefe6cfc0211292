"""Running the command, and keeping its output while passing it on.

A caller that misses first takes the lock of the entry's draft, and then looks again, since the run
that it waited for may have left an answer. Only then does it run the command. It commits or drops
the draft, and frees the lock, before it waits for its own reader. So a slow reader holds up no
other caller. If the entry cannot be written, the command still runs and its output still arrives.
"""

import os
import time

from runutils.common import program
from runutils.common.cli import exits, messages
from runutils.common.process import loop, stack
from runutils.common.process.child import Child, Result
from runutils.common.process.launch import Command
from runutils.common.process.programs import CannotStart
from runutils.common.streams import output
from runutils.common.streams.capture import Capture, Sink
from runutils.common.system import descriptors, signals
from runutils.memoize import inputs
from runutils.memoize.cache import Entry, Unusable
from runutils.memoize.draft import Draft
from runutils.memoize.lookup import Lookup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runutils.common.streams.spool import Spool

# A command that died of one of these was stopped, and has not failed.
_STOPPED = {exits.SIGNALLED + number for number in (*signals.ENDING, signals.signal.SIGKILL)}
# An mtime may lag behind our own clock by a tick of the kernel's.
_TICK = 0.02


def run_on_miss(lookup: Lookup, old: Entry | None, in_background: bool = False) -> int:
    """Become the entry's one writer and run the command, unless another run has done that first."""
    draft = Draft(lookup)
    began = time.monotonic()
    if reason := _why_no_entry_will_do(lookup):
        messages.say(f"not cached: {reason}")
        return Miss(lookup, draft, None).run()
    if not draft.lock(waits=not in_background):
        return Miss(lookup, draft, old).run()
    try:
        new = lookup.entry()
        if new and _is_answer(lookup, new, old, time.monotonic() - began) and lookup.restore(new):
            draft.release()
            return lookup.serve_hit(new)
        if failed := lookup.failure():
            draft.release()
            return lookup.serve_failure(failed, new)
        draft.begin(is_refresh=in_background or lookup.settings.mode == "--refresh")
        if not in_background:
            return Miss(lookup, draft, new).run()
        if not (new and new.is_in_place()):
            return 0  # The entry was forgotten just now.
        return Miss(lookup, draft, new, new.unread).run()  # A renewal has no stdin to learn from.
    finally:
        draft.release()


def _why_no_entry_will_do(lookup: Lookup) -> str | None:
    if not lookup.settings.is_keyed:
        return None
    if word := lookup.named_input or inputs.named_pipe(lookup.settings.command):
        return f"an argument is input (use a file and --hash, or --stdin): '{word}'"
    return lookup.dependencies.fault if lookup.dependencies else None


def _is_answer(lookup: Lookup, new: Entry, old: Entry | None, waited: float) -> bool:
    """An entry that was committed while we waited answers us, however short our TTL is."""
    if lookup.settings.mode == "--refresh" or (old and old.inode == new.inode):
        return False
    return new.is_younger_than(lookup.settings.ttl) or abs(new.age) < waited + _TICK


def renew_in_background(lookup: Lookup, old: Entry) -> None:
    """Fork a run that holds nothing of the caller's, and gives up if another is under way."""

    def renew() -> int:
        os.setsid()
        stack.leave()
        descriptors.close_all_but([each for each in (old.descriptor, lookup.stdin) if each])
        descriptors.fill_closed_streams()
        return run_on_miss(lookup, old, in_background=True)

    messages.log("renewing the entry in the background")
    try:
        if os.fork() == 0:
            program.end_with(renew)
    except OSError as error:
        messages.log(f"cannot fork: {error.strerror}")


class Miss:
    """One run of the command: run it, store its output if that is sound, and deliver it."""

    def __init__(
        self, lookup: Lookup, draft: Draft, old: Entry | None, unread: int = inputs.NOTHING
    ) -> None:
        """`unread` is what an earlier run's stdin is known to have offered without being read."""
        self._lookup = lookup
        self._settings = settings = lookup.settings
        self._draft = draft
        self._old = old
        offered = inputs.NOTHING if settings.stdin else inputs.offered()
        self._unread = max(unread, offered)
        # A file that stands at its end offers nothing, but the command could rewind it.
        may_read = not settings.stdin and (offered != inputs.NOTHING or inputs.offset())
        self._watch = inputs.StdinWatch() if draft.is_writable and may_read else None
        # Taken before the run, so that an edit during it is a change too.
        self._versions = inputs.program_versions(settings.command) if settings.is_keyed else {}
        self._stdout = StdoutCopy(draft, streams=not settings.buffer)
        self._stderr = StderrCopy() if settings.stderr and not descriptors.was_closed(2) else None
        self._capture = Capture(self._stdout, self._stderr)

    def run(self) -> int:
        try:
            result = self._run_command()
        except CannotStart as failure:
            messages.log("not cached: the command could not start")
            self._draft.release()
            if not (stale := self._restore_stale()):
                raise
            return self._lookup.serve_stale(stale, str(failure))
        read_stdin = self._watch is not None and self._watch.was_read()
        fault = self._draft.failure or (self._stderr and self._stderr.failure)
        try:
            if fault:
                messages.log("not cached: the entry cannot be written")
            elif self._draft.is_writable:
                self._store(result, read_stdin)
        finally:
            self._draft.release()
            self._deliver(result)
        if fault:
            raise fault
        may_fall_back = result.status and not (result.told_to_end or read_stdin)
        if may_fall_back and (stale := self._restore_stale()):
            reason = f"the command failed with status {result.status}"
            return self._lookup.serve_stale(stale, reason)
        return result.exit

    def _run_command(self) -> Result:
        lookup, settings = self._lookup, self._settings
        loop.start()  # A stalled stderr must not keep the entry locked.
        messages.log(f"no fresh cache; running the command ({lookup.why_missed(self._old)})")
        if lookup.dependencies and not lookup.dependencies.fault:
            tell = messages.say if os.isatty(2) else messages.log  # It may be an optional file.
            for pattern in lookup.dependencies.missing:
                tell(f"a pattern matches nothing: '{pattern}'")
        for name in [name for name in os.environb if name.startswith(b"MEMOIZE_")]:
            del os.environb[name]
        command = Command(settings.command, settings.foreground, is_job=True)
        return Child(command, self._capture, stdin=lookup.stdin).finish()

    def _store(self, result: Result, read_stdin: bool) -> None:
        """Commit the draft, or give the reason. One that the user may not expect is always said."""
        stderr = self._stderr.spool if self._stderr else None
        size = self._draft.size + (stderr.size if stderr else 0)
        if reason := self._why_not_worth_keeping(result, size):
            messages.log(f"not cached: {reason}")
        elif reason := self._why_unsound(result, read_stdin):
            messages.say(f"not cached: {reason}")
        else:
            try:
                if self._draft.commit(result.status, self._unread, self._versions, stderr):
                    messages.log(f"cached {size} bytes")
                else:
                    messages.log("not cached: the entry was forgotten during the run")
            except Unusable as unusable:
                messages.say(f"not cached: {unusable}")

    def _why_not_worth_keeping(self, result: Result, size: int) -> str | None:
        if result.told_to_end:
            return "memoize was told to end"
        if result.output != "whole":
            return "the output is not whole, as its reader left or a process still holds it"
        if result.status == 0:
            return None if size or self._settings.empty else "the output is empty (see -e)"
        if self._settings.cache_failure is None:
            return f"the command failed with status {result.status}"
        if not result.started:
            return "the command could not start"
        return "the command was stopped by a signal" if result.status in _STOPPED else None

    def _why_unsound(self, result: Result, read_stdin: bool) -> str | None:
        """Why a later hit on this output could be wrong, if it could."""
        lookup = self._lookup
        if read_stdin:
            return "the command read stdin (add --stdin, or </dev/null)"
        if lookup.dependencies and (changed := lookup.dependencies.changed()):
            return f"a dependency changed during the run: '{changed}'"
        if lookup.generated and not result.status:
            return lookup.generated.why_incomplete()
        return None

    def _deliver(self, result: Result) -> None:
        try:
            if result.status and self._settings.buffer:
                self._stdout.destination = None
            else:
                self._stdout.deliver(loop.PARTING_GRACE if result.cut_short else None)
        finally:
            self._capture.relay()

    def _restore_stale(self) -> Entry | None:
        """The expired entry, with its generated paths put back, if --stale-if-error allows it."""
        old = self._old
        if old and self._lookup.may_serve_stale(old) and self._lookup.restore(old):
            return old
        return None


def _new_spool() -> "Spool":
    from runutils.common.streams.spool import Spool

    return Spool()


class StderrCopy(Sink):
    """Passes stderr on, and keeps a copy."""

    kind = stack.KEPT

    def __init__(self) -> None:
        super().__init__(destination=2)
        self.spool = _new_spool()
        # Why the copy is not whole, if so.
        self.failure: exits.Failure | None = None

    def write(self, data: bytes) -> None:
        super().write(data)
        if not self.failure:
            try:
                self.spool.write(data)
            except exits.Failure as failure:
                self.failure = failure


class StdoutCopy(Sink):
    """Fills the draft at the command's pace, while a thread sends it on at the reader's.

    Where a block of output goes:

    - the draft takes it: the sender reads it from there, at once or, with --buffer, at the end;
    - the draft takes no more: straight to stdout, once the sender has caught up;
    - the same with --buffer: into a spool, which follows the draft at the end.
    """

    kind = stack.KEPT
    holds = True

    def __init__(self, draft: Draft, streams: bool) -> None:
        super().__init__(destination=1)
        self._draft = draft
        self._streams = streams
        # What the draft did not take, if it is not to be streamed.
        self._rest: Spool | None = None
        # Whether the draft will grow no further, so that the sender may end.
        self._is_full = False
        self._grew = loop.Semaphore()
        self._caught_up = loop.Semaphore()
        self._sender: loop.Task | None = None
        self._sent = 0

    def write(self, data: bytes) -> None:
        if self._sender:
            self._sender.check()
        if self._draft.append(data):
            if self._streams:
                self._wake_sender(is_full=False)
        elif self._streams:
            if self._sender and not self._is_full:
                self._wake_sender(is_full=True)
                self._caught_up.wait()
            super().write(data)
        else:
            self._rest = self._rest or _new_spool()
            self._rest.write(data)

    def deliver(self, timeout: float | None) -> None:
        """Wait until stdout has had everything."""
        if self._draft.size:
            self._wake_sender(is_full=True)
            if self._sender:
                loop.deliver(self._sender, timeout)
        if self._rest:
            loop.deliver(loop.Task(self._rest.send, 1, needs_thread=False), timeout)

    def _wake_sender(self, is_full: bool) -> None:
        self._is_full = self._is_full or is_full
        self._grew.post()
        try:
            self._sender = self._sender or loop.Task(self._send, needs_thread=not self._is_full)
        except loop.NoThread:
            self._send_new()  # The command then goes at the reader's pace.

    def _send(self) -> None:
        try:
            while not (self._is_full and self._sent == self._draft.size):
                self._grew.wait()
                self._send_new()
        finally:
            self._caught_up.post()

    def _send_new(self) -> None:
        start, self._sent = self._sent, self._draft.size
        output.pass_on_file(1, self._draft.descriptor, start, self._sent)

"""Running the command, and keeping its output while passing it on."""

import os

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
from runutils.memoize.cache import Entry
from runutils.memoize.draft import Draft
from runutils.memoize.lookup import Lookup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runutils.common.streams.spool import Spool

# A command that died of one of these was stopped, and has not failed.
_STOPPED = {exits.SIGNALLED + number for number in (*signals.ENDING, signals.signal.SIGKILL)}


def run_on_miss(lookup: Lookup, old: Entry | None, in_background: bool = False) -> int:
    settings, draft = lookup.settings, Draft(lookup)
    if settings.is_keyed and (word := lookup.named_input or inputs.named_pipe(settings.command)):
        cure = "use a file and --hash, or --stdin"
        messages.say(f"not cached: an argument is input ({cure}): '{word}'")
        return _run(lookup, draft, None)
    if not draft.lock(waits=not in_background):
        return _run(lookup, draft, old)
    try:
        # One that was committed while we waited is the answer, however short our TTL.
        new = lookup.entry()
        if new and not (old and old.inode == new.inode) and settings.mode != "--refresh":
            draft.release()
            return lookup.serve_hit(new)
        if failed := lookup.failure():
            draft.release()
            return lookup.serve_failure(failed, new)
        draft.begin(is_refresh=in_background or settings.mode == "--refresh")
        if not in_background:
            return _run(lookup, draft, new)
        # Unless the entry was forgotten just now. A renewal has no stdin to learn from.
        return _run(lookup, draft, new, new.unread) if new and new.is_in_place() else 0
    finally:
        draft.release()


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


def _run(lookup: Lookup, draft: Draft, old: Entry | None, unread: int = inputs.NOTHING) -> int:
    settings = lookup.settings
    loop.start()  # A stalled stderr must not keep the entry locked.
    messages.log(f"no fresh cache; running the command ({lookup.why_missed(old)})")
    if missing := lookup.dependencies and lookup.dependencies.missing:
        messages.say("no such dependency: '" + "', '".join(missing) + "'")
    for name in [name for name in os.environb if name.startswith(b"MEMOIZE_")]:
        del os.environb[name]
    offered = inputs.NOTHING if settings.stdin else inputs.offered()
    must_watch = draft.is_writable and not settings.stdin and (offered or inputs.offset())
    watch = inputs.StdinWatch() if must_watch else None
    stdout = StdoutCopy(draft, streams=not settings.buffer)
    stderr = StderrCopy() if settings.stderr and not descriptors.was_closed(2) else None
    capture = Capture(stdout, stderr)
    stale = old if old and lookup.may_serve_stale(old) else None
    try:
        command = Command(settings.command, settings.foreground, is_job=True)
        result = Child(command, capture, stdin=lookup.stdin).finish()
    except CannotStart as failure:
        if not stale:
            raise
        draft.release()
        return lookup.serve_stale(stale, str(failure))
    read_stdin = watch is not None and watch.was_read()
    fault = draft.failure or (stderr and stderr.failure)
    try:
        size = draft.size + (stderr.spool.size if stderr else 0)
        if draft.is_writable and not fault and _is_worth_keeping(lookup, result, size):
            if read_stdin:
                messages.say("not cached: the command read stdin (add --stdin, or </dev/null)")
            elif lookup.dependencies and (changed := lookup.dependencies.changed()):
                messages.say(f"not cached: a dependency changed during the run: '{changed}'")
            elif draft.commit(
                result.status, max(unread, offered), stderr.spool if stderr else None
            ):
                messages.log(f"cached {size} bytes")
    finally:
        draft.release()
        try:
            if result.status and settings.buffer:
                stdout.destination = None
            else:
                stdout.deliver(loop.PARTING_GRACE if result.cut_short else None)
        finally:
            capture.relay()
    if fault:
        raise fault
    if result.status and stale and not (result.told_to_end or read_stdin):
        return lookup.serve_stale(stale, f"the command failed with status {result.status}")
    return result.exit


def _is_worth_keeping(lookup: Lookup, result: Result, size: int) -> bool:
    if result.output != "whole" or result.told_to_end:
        return False
    if result.status == 0:
        return bool(size) or lookup.settings.empty
    takes_failures = lookup.settings.cache_failure is not None
    return takes_failures and result.started and result.status not in _STOPPED


def _new_spool() -> "Spool":
    from runutils.common.streams.spool import Spool

    return Spool()


class StderrCopy(Sink):
    """Passes stderr on, and keeps a copy."""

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
    """Fills the draft at the command's pace, while a thread sends it on at the reader's."""

    kind = stack.KEPT
    holds = True

    def __init__(self, draft: Draft, streams: bool) -> None:
        super().__init__(destination=1)
        self._draft = draft
        self._streams = streams
        # What the draft did not take, if it is not to be streamed.
        self._rest: Spool | None = None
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

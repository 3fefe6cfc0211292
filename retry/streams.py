"""An attempt's streams: the same input for each, and stdout held until the last is known.

One `Inputs` serves the whole run, and is rewound before each attempt. Each attempt has `Outputs` of
its own. What those hold is released exactly once: to stdout if the attempt was the last, and to
stderr if another follows. Once any of it has reached stdout, there can be no further attempt.
"""

import fcntl
import os
import select
import stat

from runutils.common.cli import exits, messages
from runutils.common.process import loop
from runutils.common.streams import output
from runutils.common.streams.capture import Capture
from runutils.common.streams.spool import NOTICE_AFTER, Held
from runutils.common.system import descriptors, pipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import re

    from runutils.retry.match import Matcher
    from runutils.retry.replay import Replay

    Pattern = re.Pattern[str] | None

MOST_HELD = 1024**3


class Inputs:
    """A terminal or device is inherited, a file is rewound, and a pipe or socket is recorded."""

    def __init__(self, words: list[str], is_needed: bool) -> None:
        self.replays: list[Replay] = []
        self._start: int | None = None
        # The pipes that we leave alone, each with its state before the first attempt.
        self._untouched: dict[int, tuple[int, bool]] = {}
        if not is_needed:
            return
        sources = []
        for pipe in _inherited_pipes():
            # Reading ahead would drain a pipe that is meant for a loop around us.
            if descriptors.CAN_PEEK or _is_named(pipe, words):
                sources.append(pipe)
            else:
                self._untouched[pipe] = _state_of(pipe)
        mode = os.fstat(0).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            sources.append(0)
        elif not stat.S_ISCHR(mode):
            self._start = os.lseek(0, 0, os.SEEK_CUR)
        if sources:
            from runutils.retry import replay

            self.replays = [replay.Replay(source) for source in sources]

    def rewind(self) -> None:
        """Before each attempt: put a file back where it stood, and make new pipes."""
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
        for each in self.replays:
            each.open()

    def feed(self, is_last: bool) -> None:
        """Start filling the attempt's pipes. What the last attempt reads need not be recorded."""
        for each in self.replays:
            each.feed(is_last)

    def check(self) -> None:
        """Raise if another attempt would not get the same input."""
        for each in self.replays:
            if each.failure:
                raise each.failure
        for pipe, (waited, had_ended) in self._untouched.items():
            waiting, has_ended = _state_of(pipe)
            if waiting < waited or (has_ended and not had_ended):
                cure = f"name it in the command, as /dev/fd/{pipe}"
                raise exits.Failure(f"cannot replay the input on descriptor {pipe} ({cure})")

    def report_loss(self) -> None:
        """Say so if we have read ahead of the command, as the next reader will miss that input."""
        if lost := sum(each.lost for each in self.replays):
            cure = "add </dev/null if it needs none"
            messages.say(f"took {lost} bytes of input that the command did not read ({cure})")

    def install(self) -> None:
        """In the command's process: put our pipes in the place of the originals."""
        for each in self.replays:
            os.dup2(each.reader, each.source)


def _inherited_pipes() -> list[int]:
    """The pipes besides stdin that the command could read."""
    readers, written = [], set()
    for number in descriptors.all_open():
        if number > 2 and os.get_inheritable(number) and pipes.is_pipe(number):
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                readers.append(number)
            else:
                written.add(os.fstat(number).st_ino)
    # A pipe that comes with both its ends, like make's jobserver, holds tokens and not input.
    return [number for number in readers if os.fstat(number).st_ino not in written]


def _is_named(pipe: int, words: list[str]) -> bool:
    return any(f"/dev/fd/{pipe}" in word or f"<&{pipe}" in word for word in words)


def _state_of(pipe: int) -> tuple[int, bool]:
    """How many bytes wait in it, and whether it has reached its end."""
    waiting = pipes.bytes_waiting(pipe)
    return waiting, not waiting and bool(pipes.poll(pipe, select.POLLIN))


class HeldOutput(Held):
    """Also shows the output to a matcher, and tells whoever watches why none has come."""

    # One notice serves all attempts.
    _notice_was_shown = False

    def __init__(self, matcher: "Matcher | None", quiet: bool) -> None:
        super().__init__(1, MOST_HELD)
        self._matcher = matcher
        self._needs_notice = not (quiet or self._notice_was_shown)
        self.is_binary = False

    def write(self, data: bytes) -> None:
        if self._needs_notice:
            self._needs_notice, self.flush_at = False, loop.deadline_after(NOTICE_AFTER)
        self.is_binary = self.is_binary or b"\0" in data
        super().write(data)
        if self._matcher:
            self._matcher.scan(data)

    def flush(self) -> None:
        from runutils.common.streams import notices

        self.flush_at = None
        if not self.overflow and notices.may_tell_of_holding():
            HeldOutput._notice_was_shown = True
            messages.say("holding stdout until the attempt ends; --stream passes it on as it comes")

    def end(self) -> None:
        if self._matcher:
            self._matcher.end()


class Outputs:
    """Where one attempt writes. Streams that are neither held nor searched are inherited."""

    def __init__(self, holds: bool, quiet: bool, pattern: "Pattern", delay: "Pattern") -> None:
        """`pattern` is that of --match, and `delay` that of --delay-from."""
        self._matchers: list[Matcher] = []
        stdout = stderr = None
        if pattern or delay:
            from runutils.retry import match

            stdout = match.Matcher(1, pattern, delay)
            if holds or not output.same_destination(1, 2):
                stderr = match.Matcher(2, pattern, delay)
                self._matchers = [stdout, stderr]
            else:
                stderr = stdout  # One pipe for both streams keeps their order.
                self._matchers = [stdout]
        self.held = HeldOutput(stdout, quiet) if holds else None
        stdout_sink = self.held or stdout
        self.capture = Capture(stdout_sink, stderr) if stdout_sink else None

    def has_matched(self) -> bool:
        """Whether either stream matched --match."""
        return any(each.matched for each in self._matchers)

    def requested_delay(self) -> float | None:
        """The longer of the sleeps that the two streams asked for by --delay-from, if any."""
        requests = [each.requested_delay() for each in self._matchers]
        return max((each for each in requests if each is not None), default=None)

    def release(self, stream: int) -> None:
        """Send there what is held, and whatever the command's leftovers write later."""
        held, self.held = self.held, None
        if held and self.capture:
            held.destination = stream
            try:
                if held.size:
                    loop.deliver(loop.Task(held.send, stream, needs_thread=False))
            finally:
                self.capture.relay()

"""Labelling a stream: a template renders the labels, and a sink writes each line whole."""

import _thread
import os
import select
import time

from runutils.common.streams import output
from runutils.common.streams.capture import Sink
from runutils.common.system import pipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from runutils.common.streams.spool import Spool
    from runutils.prefix.redraw import Row

# On a terminal, how long the start of a line waits for its end before it is shown.
PROMPT_DELAY = 0.05
# When a relay takes over, a line that has not grown for this long is taken to be complete.
STALE_LINE = 0.5
MAX_LABELLED_BLOCK = 4 * 1024 * 1024
ESCAPE = b"\x1b"
# Stands for the line's number in a rendered label. No argument can hold a NUL.
NUMBER = b"\0"
_TOKENS = {b"T": (b"{", b"%Y-%m-%dT%H:%M:%S"), b"t": (b"{", b"%s")}
_TOKENS |= {letter: (letter, b"") for letter in (b"p", b"n", b"e", b"i")}


class Template:
    """Labels the lines of one stream, which it counts and times."""

    # The escape sequence that restores the command's colours after a coloured label.
    colors = b""

    def __init__(self, text: bytes, before: bytes = b"", after: bytes = b"", utc: bool = False):
        self.pid = self._count = 0
        self._parts, self._before, self._after, self._utc = _parse(text), before, after, utc
        tokens = [token for token, _ in self._parts]
        self._numbers = tokens.count(b"n")
        self.counts_lines = b"n" in tokens or b"i" in tokens
        self._started = self._previous = time.monotonic()

    def apply(self, block: bytes) -> bytes:
        """Label whole lines that arrived together, and so share one time."""
        now, clock = time.time(), time.monotonic()
        first, later = (self.render(now, clock, gap) for gap in (clock - self._previous, 0))
        self._previous = clock
        if self._numbers:
            # One % operation numbers the whole block, far faster than a loop would.
            numbers = tuple(range(self._count + 1, self._count + block.count(b"\n") + 1))
            self._count += len(numbers)
            numbers = tuple(sorted(numbers * self._numbers)) if self._numbers > 1 else numbers
            block = block.replace(b"%", b"%%")
            first, later = (s.replace(b"%", b"%%").replace(NUMBER, b"%d") for s in (first, later))
        labelled = block.replace(b"\n", b"\n" + later)
        labelled = first + memoryview(labelled)[: len(labelled) - len(later)]
        return labelled % numbers if self._numbers else labelled

    def apply_long(self, pieces: "Iterable[bytes]") -> "Iterator[bytes]":
        """Label one line that is too long for memory. The pieces lack its newline."""
        yield self.next_label()
        yield from pieces
        yield b"\n"

    def next_label(self) -> bytes:
        return Template.apply(self, b"\n")[:-1]

    def track_colors(self, text: bytes) -> None:
        """Update `colors` for that output. A plain label leaves them alone, and need not."""

    def render(self, now: float, clock: float, gap: float) -> bytes:
        """All that goes before a line, at that wall and monotonic time, `gap` after the last."""
        values = {b"n": NUMBER, b"p": b"%d" % self.pid}
        values |= {b"e": b"%.3f" % (clock - self._started), b"i": b"%.3f" % gap}
        label = b"".join(
            self._strftime(text, now) if token == b"{" else values.get(token, text)
            for token, text in self._parts
        )
        return self._before + self._decorate(label, now) + self._after

    def _decorate(self, label: bytes, now: float) -> bytes:
        return label

    def _strftime(self, layout: bytes, now: float) -> bytes:
        # The C library has no %f, and its %s takes every time for a local one.
        layout = b"%%".join(
            piece.replace(b"%f", b"%06d" % (now % 1 * 1e6)).replace(b"%s", b"%d" % now)
            for piece in layout.split(b"%%")
        )
        moment = time.gmtime(now) if self._utc else time.localtime(now)
        return os.fsencode(time.strftime(os.fsdecode(layout), moment))


def _parse(text: bytes) -> list[tuple[bytes, bytes]]:
    """Each part is a token's letter, `{` and a time's format, or no letter and literal text."""
    parts = []
    while text:
        literal, percent, text = text.partition(b"%")
        parts.append((b"", literal))
        if (letter := text[:1]) in _TOKENS:
            parts.append(_TOKENS[letter])
            text = text[1:]
        elif letter == b"{" and b"}" in text:
            layout, _, text = text[1:].partition(b"}")
            parts.append((b"{", layout))
        else:
            parts.append((b"", percent))
            text = text.removeprefix(b"%")
    return parts


class Lines(Sink):
    """Writes whole labelled lines. If `interactive`, it also shows prompts and redrawn lines."""

    destination: int

    def __init__(
        self, destination: int, template: Template, mutex: _thread.LockType, interactive: bool
    ) -> None:
        self.destination = destination
        self.template = template
        self._mutex = mutex
        self._interactive = interactive
        self._lock = output.Lock(destination)
        self._to_pipe = pipes.is_pipe(destination)
        # Most runs need neither of these, and are spared their imports.
        self._partial: Spool | None = None
        self._row: Row | None = None
        self._grown_at = 0.0

    def begin(self, pid: int, source: int) -> None:
        self.template.pid = pid
        # Every byte may be a line of its own, and get a label.
        label = self.template.render(time.time(), time.monotonic(), 0).replace(NUMBER, bytes(10))
        self.largest_write = min(output.BLOCK, MAX_LABELLED_BLOCK // (len(label) + 1) + 1)

    def write(self, data: bytes) -> None:
        if whole := data.rfind(b"\n") + 1:
            with self._mutex, self._lock:
                self._write_lines(data[:whole])
            self.flush_at = None
        if whole < len(data):
            from runutils.common.streams.spool import Spool

            self._partial = self._partial or Spool()
            self._partial.write(data[whole:])
            self._grown_at = time.monotonic()
            if self._interactive and self.flush_at is None:
                self.flush_at = self._grown_at + PROMPT_DELAY

    def flush(self) -> None:
        self.flush_at = None
        with self._mutex, self._lock:
            self._show(self._take_partial(b""))

    def end(self) -> None:
        if self._partial or (self._row and self._row.has_begun()):
            self.write(b"\n")

    def pause(self) -> None:
        if time.monotonic() - self._grown_at > STALE_LINE or self._is_long():
            self.end()

    def for_relay(self) -> Sink:
        self._lock = output.Lock(self.destination)
        return self

    def _is_long(self) -> bool:
        return self._partial is not None and self._partial.size > output.BLOCK

    def _take_partial(self, ending: bytes) -> "Iterator[bytes]":
        """Remove the unfinished line, and yield it a block at a time, and then `ending`."""
        partial, self._partial = self._partial, None
        if partial:
            yield from map(partial.read, range(0, partial.size, output.BLOCK))
            partial.clear()
        yield ending

    def _write_lines(self, block: bytes) -> None:
        if self._is_long() or (self._row and self._row.has_begun()):
            ending, _, block = block.partition(b"\n")
            if self._interactive:
                self._show(self._take_partial(ending + b"\n"))
            else:
                for piece in self.template.apply_long(self._take_partial(ending)):
                    output.pass_on(self.destination, piece)
        block = b"".join(self._take_partial(block))
        if self._interactive and (b"\r" in block or ESCAPE in block):
            from runutils.prefix import redraw

            if redraw.CONTROL.search(block):
                self._show([block])
                return
        if block:
            self._write_whole(self.template.apply(block))

    def _write_whole(self, lines: bytes) -> None:
        """Write no more than a pipe has room for, or a writer that takes no lock could get in."""
        start = 0
        while start < len(lines):
            end = len(lines)
            if self._to_pipe and end - start > select.PIPE_BUF:
                end = lines.rfind(b"\n", start, start + pipes.room(self.destination)) + 1
                end = end or lines.index(b"\n", start) + 1
            output.pass_on(self.destination, memoryview(lines)[start:end])
            start = end

    def _show(self, pieces: "Iterable[bytes]") -> None:
        """Add to the terminal's current line."""
        from runutils.prefix.redraw import Row

        self._row = self._row or Row(self.template)
        for piece in filter(None, pieces):
            output.pass_on(self.destination, self._row.render(piece))

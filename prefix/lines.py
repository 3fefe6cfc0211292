"""Labelling a stream: a `Template` renders the labels, and `Lines` writes each line whole.

Output arrives in blocks that may end in the middle of a line. `Lines` labels all the whole lines of
a block at once, and keeps the unfinished rest until its newline comes. Every write is made under
the destination's lock, which other prefixes and spew take too, so none of them tears a line.

A terminal is the exception, as a prompt must show before its line ends. There the unfinished line
goes out after a short delay, through a `redraw.Row` that keeps its label in place.
"""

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
# The two kinds of part in a template that are not named by a token's letter.
_LITERAL, _TIME = "literal", "time"
# For each letter that may follow a %, the kind of its part and that part's text.
_TOKENS = {
    b"T": (_TIME, b"%Y-%m-%dT%H:%M:%S"),
    b"t": (_TIME, b"%s"),
    b"p": ("pid", b""),
    b"n": ("number", b""),
    b"e": ("elapsed", b""),
    b"i": ("gap", b""),
}


class Template:
    """Labels the lines of one stream, which it counts and times."""

    # The escape sequence that restores the command's colours after a coloured label.
    colors = b""

    def __init__(self, text: bytes, before: bytes = b"", after: bytes = b"", utc: bool = False):
        """`text` is the template as typed. `before` and `after` go around each label."""
        self.pid = 0
        self._parts = _parse(text)
        self._before, self._after = before, after
        self._utc = utc
        kinds = [kind for kind, _ in self._parts]
        self._numbers_per_label = kinds.count("number")
        # Whether a label depends on the earlier lines of its stream.
        self.counts_lines = "number" in kinds or "gap" in kinds
        self._lines_numbered = 0
        self._started_at = self._last_line_at = time.monotonic()

    def apply(self, block: bytes) -> bytes:
        """Label whole lines that arrived together, and so share one time."""
        now, clock = time.time(), time.monotonic()
        first_label = self.render(now, clock, gap=clock - self._last_line_at)
        later_label = self.render(now, clock, gap=0)
        self._last_line_at = clock
        if not self._numbers_per_label:
            return _with_labels(block, first_label, later_label)
        # The block becomes a format, as one % operation numbers it far faster than a loop would.
        numbers = self._next_numbers(block.count(b"\n"))
        layout = _with_labels(
            block.replace(b"%", b"%%"), _as_format(first_label), _as_format(later_label)
        )
        return layout % numbers

    def _next_numbers(self, lines: int) -> tuple[int, ...]:
        """The numbers of the next lines, each as many times as a label shows it."""
        first = self._lines_numbered + 1
        self._lines_numbered += lines
        numbers = tuple(range(first, first + lines))
        if self._numbers_per_label > 1:
            return tuple(sorted(numbers * self._numbers_per_label))
        return numbers

    def apply_long(self, pieces: "Iterable[bytes]") -> "Iterator[bytes]":
        """Label one line that is too long for memory. The pieces lack its newline."""
        yield self.next_label()
        yield from pieces
        yield b"\n"

    def next_label(self) -> bytes:
        """The label alone, for a line whose text the caller writes. It counts as a line."""
        return Template.apply(self, b"\n").removesuffix(b"\n")

    def track_colors(self, text: bytes) -> None:
        """Update `colors` for that output. A plain label leaves them alone, and need not."""

    def render(self, now: float, clock: float, gap: float) -> bytes:
        """All that goes before a line, at that wall and monotonic time, `gap` after the last."""
        values = {
            "number": NUMBER,
            "pid": b"%d" % self.pid,
            "elapsed": b"%.3f" % (clock - self._started_at),
            "gap": b"%.3f" % gap,
        }
        label = b""
        for kind, text in self._parts:
            if kind == _LITERAL:
                label += text
            elif kind == _TIME:
                label += self._strftime(text, now)
            else:
                label += values[kind]
        return self._before + self._decorate(label, now) + self._after

    def _decorate(self, label: bytes, now: float) -> bytes:
        """A subclass pads, colours or quotes the label here."""
        return label

    def _strftime(self, layout: bytes, now: float) -> bytes:
        # The C library has no %f, and its %s takes every time for a local one.
        layout = b"%%".join(
            piece.replace(b"%f", b"%06d" % (now % 1 * 1e6)).replace(b"%s", b"%d" % now)
            for piece in layout.split(b"%%")
        )
        moment = time.gmtime(now) if self._utc else time.localtime(now)
        return os.fsencode(time.strftime(os.fsdecode(layout), moment))


def _parse(text: bytes) -> list[tuple[str, bytes]]:
    """Split a template into parts, each a kind and a text: a literal's own, or a time's format."""
    parts = []
    while text:
        literal, percent, text = text.partition(b"%")
        parts.append((_LITERAL, literal))
        letter = text[:1]
        if letter in _TOKENS:
            parts.append(_TOKENS[letter])
            text = text[1:]
        elif letter == b"{" and b"}" in text:
            layout, _, text = text[1:].partition(b"}")
            parts.append((_TIME, layout))
        else:  # %% is one percent sign, and an unknown token stays as typed.
            parts.append((_LITERAL, percent))
            text = text.removeprefix(b"%")
    return parts


def _with_labels(lines: bytes, first_label: bytes, later_label: bytes) -> bytes:
    labelled = lines.replace(b"\n", b"\n" + later_label)
    end = len(labelled) - len(later_label)  # No line follows the last newline.
    return first_label + memoryview(labelled)[:end]


def _as_format(label: bytes) -> bytes:
    """The label as a format for the % operator, with a field for each line number."""
    return label.replace(b"%", b"%%").replace(NUMBER, b"%d")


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
        # The unfinished line that we hold, and the one that a terminal already shows. Most runs
        # have neither, and are spared their imports.
        self._partial: Spool | None = None
        self._row: Row | None = None
        self._partial_grew_at = 0.0

    def begin(self, pid: int, source: int) -> None:
        self.template.pid = pid
        # Every byte may be a line of its own and get a label, so a long label means short reads.
        label = self.template.render(time.time(), time.monotonic(), 0)
        longest_label = len(label.replace(NUMBER, b"9999999999"))
        self.largest_write = min(output.BLOCK, MAX_LABELLED_BLOCK // (longest_label + 1) + 1)

    def write(self, data: bytes) -> None:
        end_of_lines = data.rfind(b"\n") + 1
        if end_of_lines:
            with self._mutex, self._lock:
                self._write_lines(data[:end_of_lines])
            self.flush_at = None
        if end_of_lines < len(data):
            self._add_to_partial(data[end_of_lines:])

    def _add_to_partial(self, data: bytes) -> None:
        from runutils.common.streams.spool import Spool

        self._partial = self._partial or Spool()
        self._partial.write(data)
        self._partial_grew_at = time.monotonic()
        if self._interactive and self.flush_at is None:
            self.flush_at = self._partial_grew_at + PROMPT_DELAY

    def flush(self) -> None:
        """Show the unfinished line on the terminal, as it may be a prompt."""
        self.flush_at = None
        with self._mutex, self._lock:
            self._show(self._take_partial(b""))

    def end(self) -> None:
        if self._partial or self._is_partial_shown():
            self.write(b"\n")

    def pause(self) -> None:
        """A relay takes over. Leave it the unfinished line only if that is short and growing."""
        is_stale = time.monotonic() - self._partial_grew_at > STALE_LINE
        if is_stale or self._is_partial_long():
            self.end()

    def for_relay(self) -> Sink:
        self._lock = output.Lock(self.destination)
        return self

    def _is_partial_long(self) -> bool:
        return self._partial is not None and self._partial.size > output.BLOCK

    def _is_partial_shown(self) -> bool:
        return self._row is not None and self._row.has_begun()

    def _take_partial(self, ending: bytes) -> "Iterator[bytes]":
        """Remove the unfinished line, and yield it a block at a time, and then `ending`."""
        partial, self._partial = self._partial, None
        if partial:
            yield from map(partial.read, range(0, partial.size, output.BLOCK))
            partial.clear()
        yield ending

    def _write_lines(self, block: bytes) -> None:
        """Write whole lines, of which the first completes the unfinished line, if there is one."""
        if self._is_partial_long() or self._is_partial_shown():
            ending, _, block = block.partition(b"\n")
            self._finish_partial(ending)
        block = b"".join(self._take_partial(block))
        if self._interactive and _redraws(block):
            self._show([block])
        elif block:
            self._write_whole(self.template.apply(block))

    def _finish_partial(self, ending: bytes) -> None:
        """Write the unfinished line a piece at a time, and then its ending and a newline."""
        if self._interactive:
            self._show(self._take_partial(ending + b"\n"))
        else:
            for piece in self.template.apply_long(self._take_partial(ending)):
                output.pass_on(self.destination, piece)

    def _write_whole(self, lines: bytes) -> None:
        """Write no more than a pipe has room for, or a writer that takes no lock could get in."""
        start = 0
        while start < len(lines):
            end = len(lines)
            if self._to_pipe and end - start > select.PIPE_BUF:
                end = _end_of_lines_that_fit(lines, start, pipes.room(self.destination))
            output.pass_on(self.destination, memoryview(lines)[start:end])
            start = end

    def _show(self, pieces: "Iterable[bytes]") -> None:
        """Add to the terminal's current line."""
        from runutils.prefix.redraw import Row

        self._row = self._row or Row(self.template)
        for piece in filter(None, pieces):
            output.pass_on(self.destination, self._row.render(piece))


def _end_of_lines_that_fit(lines: bytes, start: int, room: int) -> int:
    """Where the last line that fits in that room ends, or the first line if none fits."""
    newline = lines.rfind(b"\n", start, start + room)
    if newline < 0:
        newline = lines.index(b"\n", start)
    return newline + 1


def _redraws(block: bytes) -> bool:
    """Whether it has a control that moves a terminal's cursor, or erases."""
    if b"\r" not in block and ESCAPE not in block:
        return False
    from runutils.prefix import redraw

    return redraw.CONTROL.search(block) is not None

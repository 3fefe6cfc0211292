"""Keeping the label on a terminal's line while the command redraws that line.

The command believes that its line starts at the left margin, where our label is. So whenever it
returns the cursor there, as a progress bar does with CR, we draw the label again before its next
text. A line keeps the label that it got first, however often it is redrawn.
"""

import codecs
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    class Labels(Protocol):
        """What a row needs of a `lines.Template`."""

        colors: bytes

        def next_label(self) -> bytes: ...

        def track_colors(self, text: bytes) -> None: ...


# The controls that would leave the cursor in the label's place, or wipe the label.
_MOVE = rb"(?P<move>\r|\x1bc|\x1b\[(?:\d{0,4}G|\d*[EF]|\d{3,}D|\d*(?:;[01]?)?[Hf]))"
_ERASE = rb"(?P<erase>\x1b\[\d?[JK])"
# Those that the label may follow: going up or down, and switches such as hiding the cursor.
_NEUTRAL = rb"\x1b\[(?:\d*[AB]|\?[\d;]*[hl])"
CONTROL = re.compile(b"|".join([_MOVE, _ERASE, _NEUTRAL]))
_PIECE = re.compile(rb"(?P<newline>\r?\n)|%s|(?P<text>.[^\r\n\x1b]*)" % CONTROL.pattern)
_ERASE_LEFT = (b"\x1b[1K", b"\x1b[2K", b"\x1b[1J", b"\x1b[2J")
_PARTIAL_CONTROL = re.compile(rb"\x1b(\[[0-?]{0,70})?\Z")


class Row:
    """The line that the cursor is on. Its label is put off until there is something to show."""

    def __init__(self, template: "Labels") -> None:
        self._template = template
        self._label: bytes | None = None
        # Whether the cursor is at the left margin, and whether the label is on the screen.
        self._at_margin = True
        self._shows_label = False
        # The start of a character or a control waits for its end, or a label could land inside it.
        self._pending = b""

    def has_begun(self) -> bool:
        return self._label is not None or bool(self._pending)

    def render(self, text: bytes) -> bytes:
        """What to send the terminal for more of the command's output."""
        text = self._pending + text
        if control := _PARTIAL_CONTROL.search(text):
            end = control.start()
        else:
            _, end = codecs.utf_8_decode(text, "ignore")  # It stops before half a character.
        self._pending = text[end:]
        return _PIECE.sub(self._render_piece, text[:end])

    def _render_piece(self, match: re.Match[bytes]) -> bytes:
        piece = match[0]
        if self._label is None:
            self._label = self._template.next_label()
        if match["newline"]:
            return self._end_line(piece)
        if match["move"]:
            return self._move(piece)
        if match["erase"]:
            return self._erase(piece)
        if match["text"]:
            return self._text(piece)
        return piece

    def _end_line(self, newline: bytes) -> bytes:
        label = b"" if self._shows_label else self._draw_label()
        self._label = None
        self._at_margin, self._shows_label = True, False
        return label + self._reset() + newline

    def _move(self, control: bytes) -> bytes:
        """A move to a column past the first becomes a move from the label's end."""
        self._at_margin = True
        if control.endswith(b"G") and (column := int(control[2:-1] or 1)) > 1:
            return b"\r" + self._draw_label() + b"\x1b[%dC" % (column - 1)
        return control

    def _erase(self, control: bytes) -> bytes:
        """An erasure that takes the label with it leaves us at the margin, to draw it again."""
        if control in _ERASE_LEFT and not self._at_margin:
            control += b"\r"
            self._at_margin = True
        if self._at_margin:
            self._shows_label = False
        return control

    def _text(self, text: bytes) -> bytes:
        label = self._draw_label() if self._at_margin else b""
        self._template.track_colors(text)
        return label + text

    def _draw_label(self) -> bytes:
        self._at_margin, self._shows_label = False, True
        return self._reset() + (self._label or b"") + self._template.colors

    def _reset(self) -> bytes:
        return b"\x1b[0m" if self._template.colors else b""

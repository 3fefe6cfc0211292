"""Keeping the label on a terminal's line while the command redraws that line."""

import codecs
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runutils.prefix.lines import Template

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

    def __init__(self, template: "Template") -> None:
        self._template = template
        self._label: bytes | None = None
        self._at_margin, self._shows_label = True, False
        # The start of a character or a control waits for its end, or a label could land inside it.
        self._pending = b""

    def has_begun(self) -> bool:
        return self._label is not None or bool(self._pending)

    def render(self, text: bytes) -> bytes:
        """What to send the terminal for more of the command's output."""
        text = self._pending + text
        control = _PARTIAL_CONTROL.search(text)
        end = control.start() if control else codecs.utf_8_decode(text, "ignore")[1]
        self._pending = text[end:]
        return _PIECE.sub(self._render_piece, text[:end])

    def _render_piece(self, match: re.Match[bytes]) -> bytes:
        piece = match[0]
        if self._label is None:
            self._label = self._template.next_label()
        if match["newline"]:
            piece = (b"" if self._shows_label else self._draw_label()) + self._reset() + piece
            self._label, self._at_margin, self._shows_label = None, True, False
        elif match["move"]:
            self._at_margin = True
            if piece.endswith(b"G") and (column := int(piece[2:-1] or 1)) > 1:
                return b"\r" + self._draw_label() + b"\x1b[%dC" % (column - 1)
        elif match["erase"]:
            if piece in _ERASE_LEFT and not self._at_margin:
                piece, self._at_margin = piece + b"\r", True
            self._shows_label &= not self._at_margin
        elif match["text"]:
            piece = (self._draw_label() if self._at_margin else b"") + piece
            self._template.track_colors(match[0])
        return piece

    def _draw_label(self) -> bytes:
        self._at_margin, self._shows_label = False, True
        return self._reset() + (self._label or b"") + self._template.colors

    def _reset(self) -> bytes:
        return b"\x1b[0m" if self._template.colors else b""

"""Labels that are padded or coloured, and carrying the command's own colours past them.

A colour code (SGR) is `ESC [ PARAMETERS m`, and stays in force across lines. A coloured label ends
with a reset, which would cut the command's colours short. So we follow the command's codes, and
keep in `colors` one code for all that is in force. Each line turns that on after its label, and
off before its newline.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from runutils.common.cli import table
from runutils.prefix.lines import ESCAPE, NUMBER, Template

# No red, which reads as an error. With a prime number of them, web1 to web9 all differ.
_PALETTE = b"36 33 32 35 34 96 93 92 95 94 38;5;208".split()
_RESET = b"\x1b[0m"
_CODE = re.compile(rb"\x1b\[([0-9;:]{0,64})m")
_LONGEST_CODE = 67
# One attribute of a code: a colour of 256 or of 24 bits has several numbers.
_ATTRIBUTE = re.compile(rb"(?:^|;)0*([345]8;5;\d*|[345]8;2(?:;\d*){3}|[\d:]*)")
# By the number that turns them off: the attributes of which only the last counts.
_ALTERNATIVES = {
    24: [4, 21],
    39: [*range(30, 39), *range(90, 98)],
    49: [*range(40, 49), *range(100, 108)],
    59: [58],
}
# For the number of each attribute, the number that turns it off.
_OFF = {1: 22, 2: 22, 3: 23, 5: 25, 6: 25, 7: 27, 8: 28, 9: 29, 53: 55}
_OFF |= {number: off for off, numbers in _ALTERNATIVES.items() for number in numbers}
_ALL_OFF = 0


class Styled(Template):
    """A template whose labels are padded to `pad` columns, coloured, or both."""

    def __init__(self, text: bytes, before: bytes, after: bytes, utc: bool, pad: int, color: bool):
        super().__init__(text, before, after, utc)
        self._pad = pad
        # The colour follows from the template as typed, so that it stays while the time changes.
        self._color = _PALETTE[int.from_bytes(text) % len(_PALETTE)] if color else None
        self._is_colored = color or ESCAPE in text + after

    def apply(self, block: bytes) -> bytes:
        if self._numbers_per_label and self._pad:
            # Where the line number gains a digit, the padding shrinks, so the block is split there.
            same_width = self._lines_until_next_digit()
            if block.count(b"\n") > same_width:
                rest = block.split(b"\n", same_width)[-1]
                return self.apply(block.removesuffix(rest)) + self.apply(rest)
        if self.colors or (self._is_colored and ESCAPE in block):
            lines = block.split(b"\n")[:-1]
            block = b"".join(map(self._with_own_colors, lines))
        return super().apply(block)

    def _lines_until_next_digit(self) -> int:
        """How many of the coming lines have a number as wide as the next one's."""
        next_number = self._lines_numbered + 1
        first_wider: int = 10 ** len(str(next_number))
        return first_wider - next_number

    def _with_own_colors(self, line: bytes) -> bytes:
        """The line, turning on the colours that are in force, and turning them off at its end."""
        opening = self.colors
        self.track_colors(line)
        return opening + line + (_RESET + b"\n" if self.colors else b"\n")

    def apply_long(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        yield self.next_label() + self.colors
        text = b""
        for piece in pieces:
            text = text[-_LONGEST_CODE:] + piece  # A code may span two pieces.
            self.track_colors(text)
            yield piece
        yield (_RESET + b"\n") if self.colors else b"\n"

    def track_colors(self, text: bytes) -> None:
        if self._is_colored:
            for parameters in _CODE.findall(text):
                self.colors = _combine(self.colors, parameters)

    def _decorate(self, label: bytes, now: float) -> bytes:
        shown = _CODE.sub(b"", label).replace(NUMBER, b"%d" % (self._lines_numbered + 1))
        padding = b" " * (self._pad - table.width(shown.decode(errors="replace")))
        if self._color:
            label = b"\x1b[%sm%s%s" % (self._color, label, _RESET)
        return label + padding


@lru_cache(1024)
def _combine(code: bytes, parameters: bytes) -> bytes:
    """The one code that has the effect of that code, and then of one with those parameters."""
    earlier = code.removeprefix(b"\x1b[").removesuffix(b"m")
    active: list[bytes] = []
    for attribute in _ATTRIBUTE.findall(b"0;" + earlier + b";" + parameters):
        active = [old for old in active if not _cancels(attribute, old)]
        if _number_of(attribute) in _OFF:
            active.append(attribute)
    return b"\x1b[%sm" % b";".join(active) if active else b""


def _cancels(new: bytes, old: bytes) -> bool:
    """Whether the new attribute resets all, repeats the old one, turns it off, or replaces it."""
    number, old_off = _number_of(new), _OFF[_number_of(old)]
    if number in (_ALL_OFF, old_off) or new == old:
        return True
    return old_off in _ALTERNATIVES and number in _ALTERNATIVES[old_off]


def _number_of(attribute: bytes) -> int:
    """Its first number, which says what it does: 38 for `38;5;208`."""
    first, _, _ = attribute.replace(b":", b";").partition(b";")
    return int(first or _ALL_OFF)

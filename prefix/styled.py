"""Labels that are padded or coloured, and carrying the command's own colours past them."""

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
_OFF = {1: 22, 2: 22, 3: 23, 5: 25, 6: 25, 7: 27, 8: 28, 9: 29, 53: 55}
_OFF |= {number: off for off, numbers in _ALTERNATIVES.items() for number in numbers}


class Styled(Template):
    """The colour follows from the template as typed, so that it stays while the time changes."""

    def __init__(self, text: bytes, before: bytes, after: bytes, utc: bool, pad: int, color: bool):
        super().__init__(text, before, after, utc)
        self._pad = pad
        self._color = _PALETTE[int.from_bytes(text) % len(_PALETTE)] if color else b""
        self._is_colored = color or ESCAPE in text + after

    def apply(self, block: bytes) -> bytes:
        if self._numbers and self._pad:
            # Where the line number gains a digit, the padding shrinks.
            alike = 10 ** len(str(self._count + 1)) - 1 - self._count
            if block.count(b"\n") > alike:
                rest = block.split(b"\n", alike)[-1]
                return self.apply(block[: -len(rest)]) + self.apply(rest)
        if self.colors or (self._is_colored and ESCAPE in block):
            block = b"".join(map(self._with_own_colors, block.split(b"\n")[:-1]))
        return super().apply(block)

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
        yield _RESET + b"\n" if self.colors else b"\n"

    def track_colors(self, text: bytes) -> None:
        if self._is_colored:
            for parameters in _CODE.findall(text):
                self.colors = _combine(self.colors, parameters)

    def _decorate(self, label: bytes, now: float) -> bytes:
        shown = _CODE.sub(b"", label).replace(NUMBER, b"%d" % (self._count + 1))
        padding = b" " * (self._pad - table.width(shown.decode(errors="replace")))
        return (b"\x1b[%sm%s%s" % (self._color, label, _RESET) if self._color else label) + padding


@lru_cache(1024)
def _combine(code: bytes, parameters: bytes) -> bytes:
    """The one code that has the effect of that code, and then of one with those parameters."""
    active: dict[bytes, int] = {}  # Each attribute, and the number that turns it off.
    for attribute in _ATTRIBUTE.findall(b"0;" + code[2:-1] + b";" + parameters):
        number = int(re.split(b"[:;]", attribute)[0] or 0)
        ended = _OFF[number] if _OFF.get(number) in _ALTERNATIVES else number
        active = {
            old: off for old, off in active.items() if number and old != attribute and off != ended
        }
        if number in _OFF:
            active[attribute] = _OFF[number]
    return b"\x1b[%sm" % b";".join(active) if active else b""

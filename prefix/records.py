"""Writing each line as a JSON object."""

import codecs
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from runutils.prefix.lines import NUMBER, Template

_quote = json.JSONEncoder(ensure_ascii=False).encode


def _escape(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The inside of a JSON string, from pieces that may split a character."""
    return (_quote(text)[1:-1].encode() for text in codecs.iterdecode(pieces, "utf-8", "replace"))


class Records(Template):
    """What goes before each line is the start of its object, up to the value of "text"."""

    def __init__(self, text: bytes, stream: int, utc: bool) -> None:
        name = b"stdout" if stream == 1 else b"stderr"
        super().__init__(text, after=b',"stream":"%s","text":' % name, utc=utc)

    def apply(self, block: bytes) -> bytes:
        texts = block.decode(errors="replace").split("\n")[:-1]
        return super().apply("".join(f"{_quote(text)}}}\n" for text in texts).encode())

    def apply_long(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        yield self.next_label() + b'"'
        yield from _escape(pieces)
        yield b'"}\n'

    def _decorate(self, label: bytes, now: float) -> bytes:
        moment = datetime.fromtimestamp(now, UTC).astimezone(UTC if self._utc else None)
        time = moment.isoformat(timespec="microseconds").encode()
        # The marks of line numbers are filled in later, and so must not be escaped.
        escaped = NUMBER.join(b"".join(_escape([part])) for part in label.split(NUMBER))
        return b'{"time":"%s","label":"%s"' % (time, escaped)

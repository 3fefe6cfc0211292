"""A strict HTTP/1.1 request parser. It rejects ambiguous framing, to stop request smuggling."""

import re
from functools import lru_cache

LONGEST_HEAD = 64 * 1024
# Clients send the same headers again and again, so heads up to this size are cached.
_LONGEST_CACHED = 1024
_LONGEST_CHUNK_LINE = 4096

_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
_TEXT = rb"[^\x00-\x08\x0a-\x1f\x7f]*"
_REQUEST_LINE = re.compile(rb"(%s) ([^\x00-\x20\x7f]+) HTTP/(\d\.\d)" % _TOKEN)
_FIELD = re.compile(rb"(%s):(%s)" % (_TOKEN, _TEXT))
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:[ \t]*;%s)?" % _TEXT)
_ABSOLUTE_FORM = re.compile(rb"https?://([^/?]*)/?(.*)", re.IGNORECASE)
# What would make two readers disagree about which host is meant.
_NOT_IN_A_HOST = re.compile(rb"[\s/?#@\\]")
_LEADING_BLANKS = re.compile(rb"(?:\r\n)+")
_TLS_HANDSHAKE = b"\x16\x03"
_ONLY_ONCE = (b"host", b"content-length", b"transfer-encoding", b"authorization", b"origin")


class HttpError(Exception):
    """An error reply: its status, and one line that names the cause."""

    def __init__(self, status: int, cause: str = "") -> None:
        super().__init__(cause)
        self.status = status


class Head:
    """A request line and its headers, whose names are in lower case."""

    def __init__(self, text: bytes) -> None:
        request_line, _, fields = text.partition(b"\r\n")
        if not (match := _REQUEST_LINE.fullmatch(request_line)):
            raise HttpError(400, "malformed request line (a space in a name is %20)")
        self.method, self.target, version = match.groups()
        # A later minor version is to be read as the latest that we know.
        if not version.startswith(b"1."):
            raise HttpError(505, "only HTTP/1.0 and HTTP/1.1 are spoken here")
        # Whether the request changes nothing.
        self.is_safe = self.method in (b"GET", b"HEAD")
        self.is_http_1_0 = version == b"1.0"
        self.headers = _fields(fields)
        if not self.is_http_1_0 and b"host" not in self.headers:
            raise HttpError(400, "the Host header is missing")
        # The path includes the query.
        self.host, self.path = self._host_and_path()
        # None when the body is chunked.
        self.length = self._body_length()
        tokens = self.headers.get(b"connection", b"").lower().replace(b",", b" ").split()
        may_keep_alive = b"keep-alive" in tokens or not self.is_http_1_0
        self.keep_alive = may_keep_alive and b"close" not in tokens
        expectation = b"" if self.is_http_1_0 else self.headers.get(b"expect", b"").lower()
        if expectation not in (b"", b"100-continue"):
            raise HttpError(417, "the only expectation known is 100-continue")
        self.expects_continue = bool(expectation)

    def _host_and_path(self) -> tuple[bytes, bytes]:
        host = self.headers.get(b"host", b"")
        if _NOT_IN_A_HOST.search(host):
            raise HttpError(400, "malformed Host header")
        if not (match := _ABSOLUTE_FORM.fullmatch(self.target)):
            return host.lower(), self.target
        # The host of an absolute target overrides the header (RFC 9112, 3.2.2).
        host, path = match.groups()
        if not host or host.startswith(b":") or _NOT_IN_A_HOST.search(host):
            raise HttpError(400, "an absolute target needs a host, and may name no user")
        return host.lower(), b"/" + path

    def _body_length(self) -> int | None:
        length, coding = map(self.headers.get, (b"content-length", b"transfer-encoding"))
        if coding is not None:
            if length is not None or self.is_http_1_0:
                raise HttpError(
                    400, "ambiguous framing: Transfer-Encoding with a length or HTTP/1.0"
                )
            if coding.lower().rpartition(b",")[2].strip() != b"chunked":
                raise HttpError(400, "ambiguous framing: the last Transfer-Encoding is not chunked")
            if coding.lower() != b"chunked":
                raise HttpError(501, "the only Transfer-Encoding known is chunked")
            return None
        if length is not None and not (length.isdigit() and len(length) <= 20):
            raise HttpError(400, "malformed Content-Length")
        return int(length or 0)


def _fields(text: bytes) -> dict[bytes, bytes]:
    fields: dict[bytes, bytes] = {}
    for line in text.split(b"\r\n") if text else ():
        if not (match := _FIELD.fullmatch(line)):
            raise HttpError(400, "malformed header line")
        name, value = match[1].lower(), match[2].strip(b" \t")
        if name in fields and name in _ONLY_ONCE:
            raise HttpError(400, f"repeated header: {name.decode()}")
        fields[name] = fields[name] + b", " + value if name in fields else value
    return fields


_cached_head = lru_cache(maxsize=1024)(Head)


class Reader:
    """An incremental parser for the requests on one connection.

    Pass received bytes to `feed`. For each request, call `head` until it returns one, and then
    `body` for as long as `in_body` is true.
    """

    def __init__(self) -> None:
        self.unread = b""
        self.in_body = False
        # How much of `unread` is known not to hold the end of a head.
        self._searched = 0
        self._chunked = False
        # Bytes left of the body, or of the current chunk.
        self._left = 0
        # Whether the CRLF that ends a chunk is still to come.
        self._after_chunk = False
        # The bytes of trailers so far. None until the last chunk has been read.
        self._trailer_size: int | None = None

    def feed(self, data: bytes) -> None:
        self.unread += data

    def head(self) -> Head | None:
        """Return the next request's line and headers, or None if they have not fully arrived."""
        unread = self.unread
        if unread[:2] == b"\r\n":
            unread = self.unread = _LEADING_BLANKS.sub(b"", unread, count=1)
            self._searched = 0
        end = unread.find(b"\r\n\r\n", self._searched, LONGEST_HEAD + 4)
        if end < 0:
            self._check_partial_head()
            return None
        text, self.unread, self._searched = unread[:end], unread[end + 4 :], 0
        head = _cached_head(text) if end <= _LONGEST_CACHED else Head(text)
        if head.length != 0:
            self.in_body = True
            self._chunked = head.length is None
            self._left = head.length or 0
        return head

    def _check_partial_head(self) -> None:
        """Refuse a head that can no longer end well, rather than wait for the rest of it."""
        if self.unread.startswith(_TLS_HANDSHAKE):
            raise HttpError(400, "this port speaks plain HTTP, not TLS")
        if len(self.unread) >= LONGEST_HEAD + 4:
            if b"\n" not in self.unread[:LONGEST_HEAD]:
                raise HttpError(414, "the URL is over 64 KiB; send lines as the body")
            raise HttpError(431, "the headers are over 64 KiB")
        if any(self.unread.find(ending, self._searched) >= 0 for ending in (b"\n\n", b"\n\r\n")):
            raise HttpError(400, "lines must end in CRLF")
        self._searched = max(len(self.unread) - 3, 0)

    def body(self) -> bytes:
        """Consume and return the part of the body that has arrived, without chunk framing."""
        unread, at, pieces = self.unread, 0, []
        while self.in_body and at < len(unread):
            if self._left:
                pieces.append(piece := unread[at : at + self._left])
                at += len(piece)
                self._left -= len(piece)
                self.in_body = self._chunked or self._left > 0
                continue
            end = unread.find(b"\n", at, at + _LONGEST_CHUNK_LINE)
            if end < 0 and len(unread) - at < _LONGEST_CHUNK_LINE:
                break
            if end <= at or unread[end - 1 : end] != b"\r":
                raise HttpError(400, "malformed chunked body")
            self._read_chunk_line(unread[at : end - 1])
            at = end + 1
        self.unread = unread[at:]
        return b"".join(pieces)

    def _read_chunk_line(self, line: bytes) -> None:
        """Take in a line of framing: a trailer, the end of a chunk, or the size of the next."""
        if self._trailer_size is not None:
            self._read_trailer(line, self._trailer_size + len(line) + len(b"\r\n"))
        elif self._after_chunk and not line:
            self._after_chunk = False
        elif not self._after_chunk and (match := _CHUNK_SIZE.fullmatch(line)):
            self._left = int(match[1], 16)
            self._after_chunk = self._left > 0
            self._trailer_size = None if self._left else 0
        else:
            raise HttpError(400, "malformed chunked body")

    def _read_trailer(self, line: bytes, size_so_far: int) -> None:
        if size_so_far > LONGEST_HEAD:
            raise HttpError(431, "the trailers are over 64 KiB")
        self._trailer_size = size_so_far
        if not line:
            self.in_body, self._trailer_size = False, None
        elif set(_fields(line)) & set(_ONLY_ONCE):
            raise HttpError(400, "that header is not allowed as a trailer")

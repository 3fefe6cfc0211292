"""lq's readers of HTTP and of lines, however the network splits their input."""

import re
from codecs import BOM_UTF8
from itertools import pairwise

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runutils.lq.server.body import Body, Limits
from runutils.lq.server.http import LONGEST_HEAD, HttpError, Reader


def strings_of(*pieces, **sizes):
    return st.lists(st.sampled_from(pieces), **sizes).map(b"".join)


cuts = st.none() | st.lists(st.integers(0, 1000), max_size=8)
payloads = strings_of(b"a", b"\r", b"\n", b"\xff", b"0\r\n\r\n", b"GET / HTTP/1.1\r\n", max_size=5)
fields = st.tuples(
    st.sampled_from([b"Accept", b"accept", b"X-y_z", b"Content-Type"]),
    strings_of(b"a", b" ", b"\t", b":", b",", b"\xe9", max_size=4),
).map(b":".join)
DAMAGE = [b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b"\x0b", b":", b";", b",", b"0", b"+"]
DAMAGE += [b"f", b"_", b"Content-Length: 1\r\n", b"Transfer-Encoding: chunked\r\n", b"Host: b\r\n"]


@st.composite
def requests(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    framing, version, body = one_of("chunked", "length", "none"), b"1.1", b""
    headers = [b"Host: a", *draw(st.lists(fields, max_size=2))]
    if framing == "chunked":
        headers.append(one_of(b"Transfer-Encoding: chunked", b"transfer-encoding:CHUNKED "))
        for chunk in filter(None, draw(st.lists(payloads, max_size=3))):
            size = one_of(b"%x", b"%04X", b"%x;a=b", b"%x \t; a") % len(chunk)
            body += size + b"\r\n" + chunk + b"\r\n"
        body += one_of(b"0\r\n\r\n", b"00;last\r\n\r\n", b"0\r\nDigest: 1\r\n\r\n")
    else:
        version = one_of(b"1.1", b"1.0")
    if framing == "length":
        body = draw(payloads)
        headers.append(one_of(b"Content-Length: %d", b"content-length:\t%03d ") % len(body))
    start = one_of(b"POST /q", b"GET /", b"PUT /a%20b?n=1", b"DELETE http://a/q")
    return b"\r\n".join([start + b" HTTP/" + version, *draw(st.permutations(headers)), b"", body])


@st.composite
def damaged_streams(draw):
    stream = bytearray(draw(requests()) + draw(requests()))
    for _ in range(draw(st.integers(1, 2))):
        edges = [at + step for at, byte in enumerate(stream) if byte in b":\r\n" for step in (0, 1)]
        at = draw(st.sampled_from(edges))
        stream[at : at + draw(st.integers(0, 2))] = draw(st.sampled_from(DAMAGE))
    return bytes(stream)


def split(data, places):
    """None is a byte at a time."""
    places = range(len(data)) if places is None else [at % (len(data) + 1) for at in places]
    return [data[start:end] for start, end in pairwise([0, *sorted(places), len(data)])]


def read_with_lq(pieces):
    """The whole requests, and the status of the error that ended them, if any."""
    reader, found, head, body = Reader(), [], None, b""
    try:
        for piece in pieces:
            reader.feed(piece)
            while head := head or reader.head():
                body += reader.body()
                if reader.in_body:
                    break
                found.append((head.method, head.target, head.is_http_1_0, head.headers, body))
                head, body = None, b""
    except HttpError as error:
        return found, error.status
    return found, None


def read_with_h11(stream, count):
    found = []
    # The RFC allows blanks before a chunk extension; h11 does not.
    stream = re.sub(rb"(?m)^([0-9A-Fa-f]+)[ \t]+;", rb"\1;", stream)
    for _ in range(count):
        peer = h11.Connection(h11.SERVER)
        # The RFC lets a server skip empty lines before a request; h11 does not.
        while stream.startswith(b"\r\n"):
            stream = stream[2:]
        peer.receive_data(stream)
        head, headers, body = peer.next_event(), {}, b""
        while isinstance(event := peer.next_event(), h11.Data):
            body += event.data
        assert isinstance(event, h11.EndOfMessage)
        for name, value in head.headers:
            headers[name] = headers[name] + b", " + value if name in headers else value
        found.append((head.method, head.target, head.http_version == b"1.0", headers, body))
        stream = peer.trailing_data[0]
    return found


def assert_h11_agrees(stream, found):
    for *_, headers, _body in found:
        if b"transfer-encoding" in headers:
            headers[b"transfer-encoding"] = headers[b"transfer-encoding"].lower()
    assert found == read_with_h11(stream, len(found))


@given(st.lists(requests(), min_size=1, max_size=3), cuts)
def test_what_is_well_formed_is_accepted(sent, places):
    stream = b"".join(sent)
    found, error = read_with_lq(split(stream, places))
    assert (len(found), error) == (len(sent), None)
    assert_h11_agrees(stream, found)


@settings(max_examples=500)
@given(damaged_streams(), cuts)
def test_whatever_is_accepted_h11_reads_the_same(stream, places):
    found, _ = read_with_lq(split(stream, places))
    assert found == read_with_lq([stream])[0]
    assert_h11_agrees(stream, found)


@given(requests())
def test_no_part_of_a_request_is_a_request(request_bytes):
    for end in range(len(request_bytes)):
        assert read_with_lq([request_bytes[:end]]) == ([], None)


@pytest.mark.parametrize("places", [[], [LONGEST_HEAD], [LONGEST_HEAD + 3], [1, 2, 3]])
@pytest.mark.parametrize(("excess", "expected"), [(0, (1, None)), (1, (0, 431))])
def test_the_limit_on_a_head_is_exact(places, excess, expected):
    head = b"GET / HTTP/1.0\r\nX: ".ljust(LONGEST_HEAD + excess, b"x")
    found, error = read_with_lq(split(b"\r\n" + head + b"\r\n\r\n", places))
    assert (len(found), error) == expected


texts = strings_of(b"a", b"bc", b" ", b"\n", b"\r", b"\r\n", b"\x85", b"\x0c", b"\xef", BOM_UTF8)


def read_lines(pieces, limits):
    body = Body(limits)
    try:
        for piece in pieces:
            body.feed(piece)
        return body.finish()
    except HttpError as error:
        return error.status


@settings(max_examples=500)
@given(texts, cuts, st.builds(Limits, st.integers(1, 60), st.integers(1, 12)))
def test_a_body_is_its_lines_or_too_large(text, places, limits):
    lines = [line.removesuffix(b"\r") for line in text.removeprefix(BOM_UTF8).split(b"\n")]
    expected = [line for line in lines if line] if text else None
    if len(text) > limits.body or max(map(len, lines)) > limits.line:
        expected = 413
    assert read_lines(split(text, places), limits) == expected


@given(texts, texts, cuts)
def test_a_nul_is_refused_wherever_it_is(before, after, places):
    assert read_lines(split(before + b"\0" + after, places), Limits(9999, 9999)) == 400


def test_an_endless_line_is_refused_before_it_ends():
    with pytest.raises(HttpError, match="--max-line"):
        Body(Limits(body=9999, line=10)).feed(b"x" * 20)

"""What a real lq makes of requests, good and bad."""

import socket
import time
from codecs import BOM_UTF8
from email.utils import parsedate_to_datetime

import pytest

from tests.support.helpers import digest, seq
from tests.support.lq_server import Server, raw_request, read_to_end, replies, send_raw

CHUNKED = raw_request("PUT /q", "Transfer-Encoding: chunked")
CLOSE = "Connection: close"


@pytest.fixture
def server(spawn):
    """Its queue q holds one line. It must stop cleanly, having complained of nothing."""
    server = Server(spawn)
    server.ok("POST", "/q", b"kept")
    yield server
    assert server.stop() == 0
    assert server.log.count("\n") == 1, server.log


def assert_unchanged(server):
    assert server.ok("GET", "/") + server.ok("GET", "/q") == b"q 1\nkept\n"


def assert_refusal(reply, status, cause):
    assert (reply.status, reply.body.count(b"\n")) == (status, 1), reply
    assert cause in reply.body.decode()


def test_one_connection_outlasts_errors(server):
    client = server.client()
    client.ok("GET", "/")
    first = client.sock
    assert client.ask("GET", "/no/such/route") == (404, b"")
    assert client.ask("POST", "/q/shift?n=x").status == 400
    assert client.ok("POST", "/q/shift") == b"kept\n"
    assert client.sock is first


def test_pipelined_requests_are_answered_in_order_after_a_half_close(server):
    lines = seq(100_000).encode()
    server.ok("PUT", "/long", lines)
    sent = raw_request("GET /long") + raw_request("POST /long/shift") * 3000
    first, *rest = send_raw(server, sent)
    assert digest(first.body) == digest(lines)
    assert b"".join(reply.body for reply in rest) == seq(3000).encode()


def test_requests_wait_their_turn_behind_a_waiter(server):
    with server.connect() as connection:
        sent = raw_request("POST /r/shift?wait=1h") + raw_request("GET /q") * 2000
        connection.sendall(sent + raw_request("GET /r", CLOSE))
        server.ok("POST", "/r", b"a\nb")
        bodies = [reply.body for reply in replies(read_to_end(connection))]
    assert bodies == [b"a\n", *[b"kept\n"] * 2000, b"b\n"]


def test_nothing_is_served_after_connection_close(server):
    sent = raw_request("GET /q", CLOSE) + raw_request("DELETE /q")
    assert send_raw(server, sent) == [(200, b"kept\n")]
    assert_unchanged(server)


def test_a_half_closed_waiter_is_answered_at_once(server):
    assert send_raw(server, raw_request("POST /r/shift?wait=1h")) == [(200, b"")]


def test_http_1_0_closes_unless_asked_not_to(server):
    with server.connect() as connection:
        connection.sendall(
            b"GET /q HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\nGET / HTTP/1.0\r\n\r\n"
        )
        data = read_to_end(connection)
    assert replies(data) == [(200, b"kept\n"), (200, b"q 1\n")]
    assert data.index(b"Connection: keep-alive") < data.index(b"Connection: close")


@pytest.mark.parametrize("count", [1, 100_000])
def test_head_has_the_length_and_no_body(server, count):
    server.ok("PUT", "/r", seq(count))
    with server.connect() as connection:
        connection.sendall(raw_request("HEAD /r") + raw_request("GET /q", CLOSE))
        head, _, rest = read_to_end(connection).partition(b"\r\n\r\n")
    assert b"Content-Length: %d" % len(seq(count)) in head.split(b"\r\n")
    assert b"Content-Type: text/plain; charset=utf-8" in head
    assert rest.startswith(b"HTTP/1.1 200")
    assert replies(rest) == [(200, b"kept\n")]


@pytest.mark.parametrize("options", [("-T", "-"), ("--data-binary", "@-"), ("-0", "--json", "@-")])
def test_curl_uploads_a_long_list(server, options):
    lines = seq(200_000)
    assert server.curl("/r", *options, input=lines) == (200, b"200000\n")
    assert digest(server.curl("/r", "--http2").body) == digest(lines)


def test_expect_is_answered_before_the_body(server):
    with server.connect() as connection:
        connection.sendall(
            raw_request("POST /r", "Expect: 100-Continue", "Content-Length: 1", CLOSE)
        )
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"a")
        assert replies(read_to_end(connection)) == [(200, b"1\n")]


def test_malformed_http_is_refused_with_all_that_follows(server):
    def put(*headers):
        return raw_request("PUT /q", *headers)

    for sent, status, cause in [
        (b"hello\r\n\r\n", 400, "request line"),
        (raw_request("PUT /a b"), 400, "%20"),
        (b"PUT /q HTTP/1.1\nHost: localhost\n\n", 400, ""),
        (b"PUT /q HTTP/1.1\r\n\r\n", 400, "Host"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/1.1"),
        (b"PUT /q HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400, "ambiguous"),
        (put("Content-Length: 0", "Transfer-Encoding: chunked"), 400, "ambiguous"),
        (put("Content-Length: 0", "Content-Length: 1"), 400, "repeated"),
        (put("Host: localhost"), 400, "repeated"),
        *(
            (put(f"Content-Length: {n}"), 400, "Length")
            for n in ("", "-1", "+1", "1,1", "9" * 5000)
        ),
        *((put(line), 400, "header") for line in ("A : b", " folded", "A", "A: \0", "A: b\rc")),
        (put("Transfer-Encoding: gzip, chunked"), 501, "chunked"),
        (put("Transfer-Encoding: chunked, gzip"), 400, "ambiguous"),
        (b"PUT /q HTTP/1.1\r\nHost: localhost:1@page.test\r\n\r\n", 400, "Host"),
        *((raw_request(f"PUT http://{h}/q"), 400, "host") for h in ("", ":80", "a@localhost")),
        (raw_request("PUT /" + "q" * 70_000), 414, "URL"),
        (put("Expect: miracles"), 417, "100-continue"),
        (put("Content-Encoding: gzip", "Content-Length: 1") + b"a", 415, "uncompressed"),
        (put("A: " + "b" * 70_000), 431, "64 KiB"),
        (CHUNKED + b"0\r\n" + b"A: b\r\n" * 12_000, 431, "trailers"),
        (CHUNKED + b"0\r\nContent-Length: 1\r\n\r\n", 400, "trailer"),
        *(
            (CHUNKED + chunk + b"0\r\n\r\n", 400, "chunked")
            for chunk in (b"0x1\r\na\r\n", b"1\r\nab\r\n", b"1\na\n", b"\r\n", b"1" * 5000)
        ),
    ]:
        [reply] = send_raw(server, sent + raw_request("DELETE /q"))
        assert_refusal(reply, status, cause)
    assert_unchanged(server)


def test_other_protocols_are_told_apart(server):
    assert_refusal(*send_raw(server, b"GET / HTTP/1.0\n\n"), 400, "CRLF")
    assert_refusal(*send_raw(server, b"\x16\x03\x01\x02\x00"), 400, "not TLS")


def test_the_body_of_a_refused_request_is_never_a_request(server):
    sent = raw_request("POST /no/such/route", body=raw_request("DELETE /q"))
    assert send_raw(server, sent) == [(404, b"")]
    assert_unchanged(server)


@pytest.mark.parametrize(
    "whole", [raw_request("PUT /q", body=b"a\nb\n"), CHUNKED + b"2\r\na\n\r\n0\r\n\r\n"]
)
def test_an_upload_cut_off_anywhere_changes_nothing(server, whole):
    for end in range(1, len(whole)):
        assert_refusal(*send_raw(server, whole[:end]), 400, "cut off")
    assert_unchanged(server)
    assert send_raw(server, whole)[0].status == 200


def test_a_declared_size_is_refused_before_the_body(server):
    for expect in ([], ["Expect: 100-continue"]):
        with server.connect() as connection:
            connection.sendall(raw_request("PUT /q", f"Content-Length: {2**28 + 1}", *expect))
            assert_refusal(*replies(read_to_end(connection)), 413, "--max-body")
    assert_unchanged(server)


def test_a_line_may_be_one_mebibyte(server):
    line = b"x" * 2**20
    assert_refusal(server.ask("PUT", "/q", b"a\n" + line + b"x\n"), 413, "--max-line")
    assert_unchanged(server)
    assert server.ok("PUT", "/q", BOM_UTF8 + line + b"\r\nb") == b"2\n"
    assert digest(server.ok("GET", "/q")) == digest(line + b"\nb\n")


def test_a_client_that_is_still_sending_gets_its_refusal(spawn):
    server = Server(spawn, "--max-body", "64K")
    lines = b"line\n" * 2_000_000
    assert_refusal(server.ask("PUT", "/q", lines), 413, "--max-body")
    assert_refusal(server.curl("/q", "-T", "-", input=lines), 413, "--max-body")
    assert server.ok("GET", "/") == b""


def test_bad_parameters_and_names_are_refused(server):
    for target, cause in [
        *((f"/q/shift?n={n}", "invalid n") for n in ("", "0", "-1", "1.5", "%FF", "%0A", "%C2%B2")),
        *((f"/q/shift?wait={d}", "invalid wait") for d in ("", "-1", "nan", "inf", "1,5s", "%00")),
        ("/q/shift?wiat=1", "did you mean wait?"),
        ("/q/shift?N=2", "did you mean n?"),
        ("/q/shift?n=x&n=1", "n is given twice"),
        ("/q/shift?lease=1s", "lease does not apply"),
        ("/q?wait=1s", "wait does not apply"),
        ("/q/to/r?lease=0", "invalid lease"),
        ("/q/to/r?lease=1&tries=0&dead=d", "invalid tries"),
        ("/q/to/r?lease=1&tries=2", "go together"),
        ("/q/to/r?lease=1&tries=2&dead=", "go together"),
        ("/q/to/r?tries=2&dead=d", "go together"),
        ("/q/to/r?lease=1&tries=2&dead=%0A", "control character"),
        *((f"/q/to/r?holder={h}", "invalid holder") for h in ("", "%0D", "a%09b")),
        ("/q/touch?lease=1&holder=", "invalid holder"),
        ("/q/to/r?holder=a&holder=b", "holder is given twice"),
        ("/q/shift?holder=a", "holder does not apply"),
        ("/q/touch", "needs ?lease"),
        ("/q/settle?to=done&to=failed", "to is given twice"),
        ("/q/settle?to=done&error=a&error=b", "error is given twice"),
        ("/q/add?first&first=0", "first is given twice"),
        ("/q/settle?to=done&n=2", "go with a lease"),
        ("/q/work?lease=1&_=1", "_ does not apply"),
        *((f"/q/to/a{code}", "control character") for code in ("%0A", "%00", "%1B", "%C2%85")),
    ]:
        assert_refusal(server.ask("POST", target), 400, cause)
    assert_unchanged(server)


def test_huge_and_foreign_parameters_do_no_harm(server):
    huge = "9" * 400
    assert server.ok("POST", f"/q/to/r?n={huge}&lease={huge}w&_=1&_=2&folder=a") == b"kept\n"
    assert server.ok("POST", f"/r/shift?wait={huge}w") == b"kept\n"


def test_unknown_routes_are_404_and_empty(server):
    for start in ("POST /", "PUT /", "GET /q/shift", "PATCH /q", "DELETE //", "DELETE /q/"):
        assert send_raw(server, raw_request(start)) == [(404, b"")]
    for start in (
        "POST /q/to/",
        "POST //to/q",
        "DELETE q",
        "POST /q/*",
        "GET /q/health",
        "OPTIONS *",
        "DELETE ?",
    ):
        assert send_raw(server, raw_request(start)) == [(404, b"")]
    assert_unchanged(server)


def test_names_are_bytes_and_percent_decoded(server):
    for target in ("/a%2Fb+c", "/é", "/%C3%A9", "/%FF", "http://localhost/%71"):
        assert send_raw(server, raw_request(f"POST {target}", body=b"x"))[0].status == 200
    assert server.ok("GET", "/") == b"a/b+c 1\nq 2\n\xc3\xa9 1\n\xff 1\n"


def test_deleting_no_line_deletes_nothing(server):
    for path in ("/q", "/"):
        for options in (("--data-binary", ""), ("--data-binary", "\r\n"), ("-T", "-")):
            assert server.curl(path, "-X", "DELETE", *options) == (200, b"0\n")
    assert_refusal(server.curl("/", "-X", "DELETE", "-d", "kept"), 400, "name missing")
    assert_unchanged(server)


def test_lists_as_people_save_them_equal_clean_ones(server):
    for encoding in ("utf-8", "cp1252", "mac-roman", "gb18030"):
        clean = "café\n a b \nx&y=%20\n".encode(encoding)
        windows = clean.replace(b"\n", b"\r\n")
        spaced = b"\r\n" + clean.replace(b"\n", b"\n\r\n\n")
        for saved in (clean[:-1], windows, windows[:-2], BOM_UTF8 + windows, spaced):
            assert server.curl("/r", "-T", "-", input=saved) == (200, b"3\n")
            assert server.ok("GET", "/r") == server.ok("GET", "/r", saved) == clean


def test_utf_16_is_refused_by_name(server):
    assert_refusal(server.curl("/q", "-T", "-", input="a\r\n".encode("utf-16")), 400, "UTF-16")
    assert_unchanged(server)


def test_clients_that_vanish_mid_reply_do_no_harm(server):
    server.ok("PUT", "/long", seq(300_000))
    for _ in range(20):
        with server.connect() as connection:
            connection.sendall(raw_request("GET /long") * 5)
            connection.recv(1, socket.MSG_PEEK)
    assert server.ok("DELETE", "/long") == b"300000\n"


def test_a_change_that_we_would_misread_is_refused(server):
    for target in ("/q?line=1", "/q?lines=a", "/q?n=1", "/q?Line=", "/?line=1", "/q?holder="):
        assert_refusal(server.ask("DELETE", target), 400, target.split("?")[1].split("=")[0])
    for name, value, status, cause in [
        ("Content-Range", "bytes 5-5/6", 400, "Content-Range"),
    ]:
        assert_refusal(server.ask("PUT", "/q", b"a", {name: value}), status, cause)
    assert_unchanged(server)
    assert server.ok("DELETE", "/q?folder=1&_=2") == b"1\n"


def test_every_reply_has_the_date(server):
    client = server.client()
    for path in ("/q", "/no/such/route"):
        before = int(time.time())
        client.request("GET", path)
        with client.getresponse() as response:
            date = response.headers["Date"]
        assert date.endswith(" GMT")
        assert before <= parsedate_to_datetime(date).timestamp() <= time.time()


def test_the_host_of_an_absolute_target_overrides_the_header(server):
    assert_refusal(*send_raw(server, raw_request("DELETE http://page.test/q")), 403, "Host")
    sent = b"GET HTTP://LocalHost:1/q HTTP/1.1\r\nHost: page.test\r\n\r\n"
    assert send_raw(server, sent) == [(200, b"kept\n")]


def test_a_later_minor_version_is_read_as_1_1(server):
    sent = b"GET /q HTTP/1.2\r\nHost: localhost\r\n\r\n"
    assert send_raw(server, sent * 2) == [(200, b"kept\n")] * 2


def test_only_a_granted_lease_has_a_holder_and_each_is_new(server):
    client = server.client()

    def holder(path):
        client.request("POST", path)
        with client.getresponse() as response:
            response.read()
            return response.headers["LQ-Holder"]

    server.ok("POST", "/q", seq(100_000))
    tokens = [holder(f"/q/to/r?lease=1h&n={n}") for n in (1, 1, 90_000)]
    assert len(set(tokens)) == 3
    assert all(token.isalnum() for token in tokens)
    for path in ("/q/to/r", "/q/shift", "/none/to/r?lease=1h", "/q/to/r?lease=0"):
        assert holder(path) is None

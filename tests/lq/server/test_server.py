"""lq among slow, numerous and unwelcome clients, and at its end."""

import re
import select
import signal
import socket
import ssl
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.helpers import TIMEOUT, assert_complaint, digest, need, run, seq, wait_until
from tests.support.lq_server import Server, raw_request, read_to_end, replies, send_raw

CLOSE = "Connection: close"


def descriptors(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) * 1024


def long_list(megabytes):
    return b"".join(b"%0999d\n" % number for number in range(megabytes * 1000))


def begin_listing(connection):
    """Read only the status, which leaves a long reply under way."""
    connection.sendall(raw_request("GET /q"))
    assert connection.recv(12) == b"HTTP/1.1 200"


def begin_waiting(connection):
    """The server reads both requests together, so the first reply shows that the wait is on."""
    connection.sendall(raw_request("GET /none") + raw_request("POST /q/shift?wait=1h", CLOSE))
    assert replies(connection.recv(999)) == [(200, b"")]


def test_stalled_clients_are_dropped_but_not_a_waiter_or_an_idle_one(spawn):
    server = Server(spawn, "--client-timeout", "1s")
    idle = server.client()
    idle.ok("GET", "/")
    with ExitStack() as stack:
        waiter, silent, in_head, in_body = (stack.enter_context(server.connect()) for _ in range(4))
        begin_waiting(waiter)
        in_head.sendall(b"POST /r HT")
        in_body.sendall(raw_request("POST /r", body=b"a\nb\n")[:-1])
        assert read_to_end(silent) == b""
        for stalled in (in_head, in_body):
            assert [reply.status for reply in replies(read_to_end(stalled))] == [408]
        assert idle.ok("GET", "/") == b""
        idle.ok("POST", "/q", b"late")
        assert replies(read_to_end(waiter)) == [(200, b"late\n")]


@pytest.mark.parametrize(("start", "drip"), [(b"GET /", b"q"), (b"", b"\r\n")])
def test_a_head_cannot_trickle_for_ever(spawn, start, drip):
    server = Server(spawn, "--client-timeout", "500ms")
    with server.connect() as connection:
        connection.sendall(start)

        def is_dropped():
            try:
                connection.sendall(drip)
            except ConnectionError:  # A drip that was unread at the close brings a reset.
                return True
            return select.select([connection], [], [], 0)[0]

        wait_until(is_dropped, timeout=5)


def test_steady_senders_outlast_the_timeout(spawn):
    server = Server(spawn, "--client-timeout", "2s")
    request, steps = raw_request("GET /none"), 25
    with server.connect() as uploader, server.connect() as pipeliner:
        uploader.sendall(raw_request("POST /q", f"Content-Length: {steps}", CLOSE))
        pipeliner.sendall(request[:5])
        for _ in range(steps):
            time.sleep(0.1)
            uploader.sendall(b"x")
            # Each piece ends one request and begins the next.
            pipeliner.sendall(request[5:] + request[:5])
        pipeliner.sendall(request[5:])
        pipeliner.shutdown(socket.SHUT_WR)
        assert replies(read_to_end(uploader)) == [(200, b"1\n")]
        assert replies(read_to_end(pipeliner)) == [(200, b"")] * (steps + 1)


def test_a_steady_reader_outlasts_the_timeout(spawn):
    server = Server(spawn, "--client-timeout", "2s")
    lines, received = long_list(12), b""
    server.ok("PUT", "/q", lines)
    with server.connect() as connection:
        connection.sendall(raw_request("GET /q", CLOSE))
        for _ in range(50):
            time.sleep(0.1)
            received += connection.recv(20_000)
        [reply] = replies(received + read_to_end(connection))
    assert digest(reply.body) == digest(lines)


def test_a_reader_that_stops_is_dropped(spawn):
    server = Server(spawn, "--client-timeout", "1s")
    at_rest = descriptors(server)
    server.ok("PUT", "/q", long_list(20))
    with server.connect() as connection:
        begin_listing(connection)
        wait_until(lambda: descriptors(server) == at_rest)


def test_slow_readers_of_a_huge_reply_cost_little_and_hold_up_nobody(spawn):
    server = Server(spawn, "--client-timeout", "1h")
    lines = long_list(40)
    server.ok("PUT", "/q", lines)
    before = resident_bytes(server)
    with ExitStack() as stack:
        readers = [stack.enter_context(server.connect()) for _ in range(10)]
        for reader in readers:
            reader.sendall(raw_request("GET /q", CLOSE))
            reader.recv(1, socket.MSG_PEEK)
        for _ in range(100):
            assert server.ok("GET", "/") == b"q 40000\n"
        assert resident_bytes(server) - before < len(lines)
        server.ok("DELETE", "/q")
        [reply] = replies(read_to_end(readers[0]))
    assert digest(reply.body) == digest(lines)


def test_a_client_that_asks_and_never_reads_costs_little(spawn):
    server = Server(spawn, "--client-timeout", "1h")
    server.ok("PUT", "/q", seq(1000))
    before = resident_bytes(server)
    with server.connect() as connection:
        connection.settimeout(0.5)
        with pytest.raises(TimeoutError):
            connection.sendall(raw_request("GET /q") * 1_000_000)
        assert server.ok("GET", "/") == b"q 1000\n"
        assert resident_bytes(server) - before < 10_000_000


def test_more_clients_than_descriptors(spawn):
    server = Server(spawn, through=(need("prlimit"), "--nofile=64"))
    early = server.client()
    early.ok("POST", "/q", b"a")
    with ExitStack() as stack:
        crowd = [stack.enter_context(server.connect()) for _ in range(80)]
        [reply] = replies(read_to_end(crowd[-1]))
        assert reply.status == 503
        assert b"ulimit -n" in reply.body
        assert early.ok("GET", "/q") == b"a\n"
    wait_until(lambda: server.ask("GET", "/q") == (200, b"a\n"))
    assert server.stop() == 0
    assert server.log.count("\n") <= 2, server.log


def test_a_shutdown_just_after_running_out_of_descriptors_is_quiet(spawn):
    server = Server(spawn, through=(need("prlimit"), "--nofile=64"))
    server.ok("PUT", "/q", long_list(20))
    with ExitStack() as stack:
        # A reply that is never read keeps the server until after it has tried to accept again.
        begin_listing(stack.enter_context(server.connect()))
        server.process.send_signal(signal.SIGSTOP)
        for _ in range(80):
            stack.enter_context(server.connect())
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: "Too many open files" in server.log)
        assert server.stop() == 0
    assert server.log.count("\n") == 2, server.log


def test_a_token_is_required_on_every_request(spawn):
    server = Server(spawn, "-v", env={"LQ_TOKEN": "sé:cret"})
    for options in (
        ("-H", "Authorization: Bearer sé:cret"),
        ("-H", "authorization: bearer  sé:cret"),
        ("-u", ":sé:cret"),
        ("-u", "anyone:sé:cret", "--anyauth"),
    ):
        assert server.curl("/q", "-X", "PUT", "-d", "a", *options) == (200, b"1\n")
    right = raw_request("GET /q", "Authorization: Bearer sé:cret")
    for wrong in ("", "Bearer", "Bearer sé", "Bearer sé:crets", "sé:cret", "Basic é", "Basic a"):
        sent = right + raw_request("DELETE /q", f"Authorization: {wrong}") + right
        first, refused, last = send_raw(server, sent)
        assert (first, refused.status, last) == ((200, b"a\n"), 401, (200, b"a\n"))
    assert server.ask("GET", "/no/such/route").status == 401
    assert "cret" not in server.log


@pytest.mark.parametrize("token", ["", "secret"])
def test_a_web_page_is_refused(spawn, token):
    server = Server(spawn, env={"LQ_TOKEN": token})

    def status(**headers):
        return server.ask("GET", "/", None, {"Authorization": "Bearer secret", **headers}).status

    assert status(Origin=server.url) == 200
    for origin in ("http://page.test", "null", "", "http://127.0.0.1", f"{server.url}.page.test"):
        assert status(Origin=origin) == 403
    for host in ("localhost", "LOCALHOST.:80", "127.0.0.2:1", "[::1]:80", "0.0.0.0"):
        assert status(Host=host) == 200
    for host in ("page.test", "localhost.page.test", "127.0.0.1.page.test:80", "[", "é"):
        assert status(Host=host) == (200 if token else 403)


def test_it_listens_on_one_loopback_address_and_says_how_to_open_it(spawn):
    server = Server(spawn)
    assert server.log.startswith(f"lq: listening on {server.url} ")
    assert "--bind 0.0.0.0" in server.log
    with socket.socket() as neighbour:
        # This would fail if lq held the port on every address.
        neighbour.bind(("127.0.0.2", server.port))


@pytest.mark.parametrize("token", ["", "secret"])
def test_listening_everywhere_without_a_token_is_warned_of(spawn, token):
    access = () if token else ("--no-auth",)
    server = Server(spawn, "--bind", "0.0.0.0", *access, env={"LQ_TOKEN": token})
    assert ("warning" in server.log) == (not token)
    assert server.curl("/", "-H", "Host: queues.test", "-u", ":secret") == (200, b"")


@pytest.fixture
def tls_options():
    made = run(
        *(need("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=lq"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-out", "cert", "-keyout", "key"),
    )
    assert made.returncode == 0, made.stderr
    return "--tls-cert", "cert", "--tls-key", "key"


def connect_securely(server):
    context = ssl.create_default_context(cafile="cert")
    return context.wrap_socket(server.connect(), server_hostname="127.0.0.1")


def test_tls_carries_long_lists_and_refusals(spawn, tls_options):
    server = Server(spawn, *tls_options)
    lines, trust = long_list(8), ("--cacert", "cert")
    assert server.curl("/q", *trust, "-T", "-", input=lines) == (200, b"8000\n")
    assert server.curl("/q", *trust, "-T", "-", input=b"\0" + lines).status == 400
    for version in ("--http1.0", "--http1.1"):
        assert digest(server.curl("/q", *trust, version).body) == digest(lines)
    assert server.curl("/q").status == 0
    with suppress(ConnectionResetError), server.connect() as plain:
        plain.sendall(raw_request("DELETE /q"))
        assert b"HTTP" not in read_to_end(plain)
    assert server.curl("/", *trust) == (200, b"q 8000\n")
    assert server.stop() == 0
    assert server.log.count("\n") == 1, server.log


def test_a_tls_waiter_that_left_takes_nothing(spawn, tls_options):
    server = Server(spawn, *tls_options)
    with connect_securely(server) as staying, connect_securely(server) as adding:
        with connect_securely(server) as leaving:
            begin_waiting(leaving)
            begin_waiting(staying)
        adding.sendall(raw_request("POST /q", CLOSE, body=b"a"))
        assert replies(read_to_end(adding)) == [(200, b"1\n")]
        assert replies(read_to_end(staying)) == [(200, b"a\n")]


def test_silent_tls_clients_are_dropped_and_do_not_spoil_the_shutdown(spawn, tls_options):
    server = Server(spawn, *tls_options, "--client-timeout", "1s")
    with server.connect() as before_handshake, connect_securely(server) as after_handshake:
        assert read_to_end(before_handshake) == read_to_end(after_handshake) == b""
        assert server.stop() == 0
    assert server.log.count("\n") == 1, server.log


def test_verbose_logs_each_change_and_nothing_else(spawn):
    server = Server(spawn, "-v")
    server.ok("POST", "/q", b"a\nb")
    server.ok("POST", "/q", b"a")
    server.ok("GET", "/q")
    server.ok("POST", "/none/shift")
    server.ok("POST", "/q/to/r")
    server.ok("PUT", "/q")
    server.stop()
    assert server.log.splitlines()[1:] == ["lq: POST /q: 2", "lq: POST /q/to/r: 1", "lq: PUT /q: 0"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_answers_waiters_and_frees_the_port(spawn, number):
    server = Server(spawn)
    with server.connect() as waiter, server.connect() as uploader:
        uploader.sendall(raw_request("POST /q", "Content-Length: 9", "Expect: 100-continue"))
        assert b"100 Continue" in uploader.recv(99)
        begin_waiting(waiter)
        assert server.stop(number) == 0
        assert replies(read_to_end(waiter)) == [(200, b"")]
        assert replies(read_to_end(uploader)) == [(503, b"the server is stopping\n")]
    assert server.log.count("\n") == 1, server.log
    server.start()
    assert server.ok("GET", "/") == b""


def test_term_lets_a_reply_under_way_finish(spawn):
    server = Server(spawn)
    lines = long_list(20)
    server.ok("PUT", "/q", lines)
    with server.connect() as connection:
        connection.sendall(raw_request("POST /q/shift?n=20000"))
        assert select.select([connection], [], [], TIMEOUT)[0]
        server.process.terminate()
        [reply] = replies(read_to_end(connection))
    assert digest(reply.body) == digest(lines)
    assert server.wait() == 0


def test_a_port_in_use_is_one_line(spawn):
    server = Server(spawn)
    assert_complaint(run("lq", str(server.port)), "lq", f"{server.port}: Address already in use")


def test_requests_that_arrive_with_the_end_of_tls_are_answered(spawn, tls_options):
    server = Server(spawn, *tls_options)
    server.curl("/q", "--cacert", "cert", "-T", "-", input=b"a\nb\n")
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = ssl.create_default_context(cafile="cert").wrap_bio(incoming, outgoing, False, "127.0.0.1")
    with server.connect() as connection:
        while not tls.version():
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                connection.sendall(outgoing.read())
                incoming.write(connection.recv(65536))
        tls.write(raw_request("POST /q/shift") * 2)
        with suppress(ssl.SSLWantReadError):
            tls.unwrap()
        connection.sendall(outgoing.read())
        incoming.write(read_to_end(connection))
    assert replies(tls.read(65536) + tls.read(65536)) == [(200, b"a\n"), (200, b"b\n")]

"""With no token, lq serves only its own user and root."""

import os
import re
import signal
import socket
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.helpers import TIMEOUT, assert_complaint, need, run, wait_until
from tests.support.lq_redis import make_certificate
from tests.support.lq_server import Server, raw_request, read_to_end, replies

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
# The address to bind, and the one to connect to.
ADDRESSES = [
    ("127.0.0.1",) * 2,
    ("127.0.0.2",) * 2,
    ("::1",) * 2,
    ("127.0.0.1", "::ffff:127.0.0.1"),
]


@contextmanager
def connection_of(uid, host, port):
    """A socket belongs to the user who makes it."""
    own = os.geteuid()
    os.seteuid(uid)
    try:
        connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    finally:
        os.seteuid(own)
    with connection:
        connection.settimeout(TIMEOUT)
        connection.connect((host, port))
        yield connection


def statuses(uid, host, port):
    with connection_of(uid, host, port) as connection:
        connection.sendall(
            b"".join(map(raw_request, ["GET /-/health", "GET /-/metrics", "PUT /q"]))
        )
        connection.shutdown(socket.SHUT_WR)
        return [reply.status for reply in replies(read_to_end(connection))]


@pytest.mark.parametrize(("bound", "host"), ADDRESSES)
@pytest.mark.parametrize("uid", [os.geteuid(), pytest.param(NOBODY, marks=as_root)])
def test_only_health_is_open_to_another_user(spawn, bound, host, uid):
    if ":" in host and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("no IPv6")
    server = Server(spawn, "--bind", bound)
    assert statuses(os.geteuid(), host, server.port) == [200] * 3
    assert statuses(uid, host, server.port)[:2] == [200, 200 if uid == os.geteuid() else 403]


@as_root
def test_a_users_server_serves_that_user_and_root(spawn):
    # The capability lets it read our copy of lq.
    user = (
        need("setpriv"),
        "--reuid=4242",
        "--inh-caps=+dac_override",
        "--ambient-caps=+dac_override",
    )
    server = Server(spawn, through=user)
    for uid, status in [(4242, 200), (0, 200), (NOBODY, 403)]:
        assert statuses(uid, "127.0.0.1", server.port) == [200, status, status]


@as_root
def test_no_auth_serves_anyone(spawn):
    assert statuses(NOBODY, "127.0.0.1", Server(spawn, "--no-auth").port) == [200] * 3


@as_root
def test_tls_is_no_way_in(spawn):
    make_certificate()
    server = Server(spawn, "--tls-cert", "cert", "--tls-key", "key")
    curl = need("curl"), "-qsk", "--noproxy", "*", server.url
    assert "only its own user" in run(need("setpriv"), f"--reuid={NOBODY}", *curl).stdout
    assert server.curl("/", "-k") == (200, b"")


@as_root
@pytest.mark.parametrize("resets", [False, True])
def test_a_client_that_has_closed_is_not_taken_for_root(spawn, resets):
    server = Server(spawn)
    server.process.send_signal(signal.SIGSTOP)
    with connection_of(NOBODY, "127.0.0.1", server.port) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
        connection.sendall(raw_request("POST /q", body=b"x"))
        port = connection.getsockname()[1]
    # Soon the kernel keeps only a remnant of the socket, with no user.
    owned = re.compile(rf":{port:04X} \w+:{server.port:04X} .* {NOBODY} ")
    wait_until(lambda: not owned.search(Path("/proc/net/tcp").read_text()))
    server.process.send_signal(signal.SIGCONT)
    assert server.ok("POST", "/q/shift?wait=200ms") == b""


@pytest.mark.parametrize("address", ["0.0.0.0", "0"])
def test_beyond_loopback_it_needs_a_token_or_no_auth(address):
    assert_complaint(run("lq", "--bind", address, "--data", "q.db", "0"), "lq", "--no-auth")
    assert os.listdir() == []


def test_a_token_and_no_auth_exclude_each_other():
    assert_complaint(run("lq", "--no-auth", "0", env={"LQ_TOKEN": "t"}), "lq", "mutually exclusive")


def test_a_system_that_cannot_tell_users_apart_is_refused():
    # Before it serves, lq sends nothing but its question to the kernel.
    strace = need("strace"), "-Df", "-o", "trace", "-e", "inject=sendto:error=EOPNOTSUPP"
    assert_complaint(run(*strace, "lq", "0"), "lq", "cannot tell who a client is")

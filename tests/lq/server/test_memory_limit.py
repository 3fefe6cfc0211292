"""lq at its limit on memory."""

import socket
from pathlib import Path

import pytest

from runutils.lq.server.budget import cgroup_limits
from tests.support.helpers import need, seq, wait_until
from tests.support.lq_server import Server, raw_request, read_to_end, replies

pytest_plugins = ["tests.support.lq_stores"]

CLOSE = "Connection: close"


def kilobytes(count):
    return b"".join(b"%0999d\n" % number for number in range(count))


@pytest.mark.parametrize("store", ["memory", "redis"])
def test_too_much_is_refused_however_it_is_sent(spawn, request, store):
    options = ("--store", request.getfixturevalue("redis").url) if store == "redis" else ()
    server = Server(spawn, "--max-memory", "1M", *options)
    server.ok("POST", "/q", b"kept")
    for lines in (kilobytes(10_000), seq(100_000).encode()):
        for body in (lines, iter([lines])):
            client = server.client()
            client.request("PUT", "/q", body)
            response = client.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert b"--max-memory" in response.read()
        assert server.curl("/q", "--data-binary", "@-", input=lines).status == 503
    assert server.ok("GET", "/q") == b"kept\n"
    assert server.ok("POST", "/q", kilobytes(100)) == b"100\n"


def test_a_refused_client_may_go_on_sending(spawn):
    server = Server(spawn, "--max-memory", "1M")
    lines = kilobytes(2000)
    with server.connect() as connection:
        connection.sendall(raw_request("POST /q", f"Content-Length: {len(lines)}"))
        connection.recv(1, socket.MSG_PEEK)
        # This wait outlasts the time for which lq lingers after other errors.
        server.ok("POST", "/none/shift?wait=2.5")
        for start in range(0, len(lines), 1000):
            connection.sendall(lines[start : start + 1000])
        assert [reply.status for reply in replies(read_to_end(connection))] == [503]


def test_over_the_limit_all_but_adding_goes_on(spawn):
    server = Server(spawn, "--data", "q.db")
    server.ok("POST", "/q", seq(20_000))
    server.stop()
    server = Server(spawn, "--data", "q.db", "--max-memory", "1M")
    assert server.ask("POST", "/q", b"more").status == 503
    assert server.ok("POST", "/q/shift") == b"1\n"
    assert server.ok("POST", "/q/to/r?lease=1h") == b"2\n"
    assert server.ok("POST", "/r/touch?lease=1h", b"2") == b"2\n"
    assert server.ok("POST", "/r/to/done", b"2") == b"2\n"
    assert server.ok("DELETE", "/q", seq(20_000)) == b"19998\n"
    assert server.ok("POST", "/q", b"more") == b"1\n"


def test_the_older_upload_wins_and_one_that_leaves_frees_its_memory(spawn):
    server = Server(spawn, "--max-memory", "1M")
    chunked = raw_request("POST /q", "Transfer-Encoding: chunked", CLOSE)

    def chunk(data):
        return b"%x\r\n%s\r\n" % (len(data), data)

    def has_room():
        with server.connect() as probe:
            probe.sendall(raw_request("POST /q", "Content-Length: 600000", "Expect: 100-continue"))
            return probe.recv(12) == b"HTTP/1.1 100"

    with server.connect() as leaving:
        leaving.sendall(chunked + chunk(kilobytes(500)))
        wait_until(lambda: not has_room())
    wait_until(has_room)
    with server.connect() as older, server.connect() as younger:
        older.sendall(chunked + chunk(b"first\n"))
        server.ok("GET", "/")
        younger.sendall(chunked + chunk(kilobytes(500)))
        wait_until(lambda: not has_room())
        older.sendall(chunk(kilobytes(700)) + chunk(b""))
        assert replies(read_to_end(older)) == [(200, b"701\n")]
        assert [reply.status for reply in replies(read_to_end(younger))] == [503]


@pytest.mark.parametrize("limit", ["--as", "--data"])
def test_the_default_follows_an_rlimit(spawn, limit):
    server = Server(spawn, through=(need("prlimit"), f"{limit}=200000000"))
    status, cause = server.ask("POST", "/q", seq(1_500_000))
    assert status == 503
    assert cause.startswith(b"no room")
    assert server.ok("POST", "/q", seq(100_000)) == b"100000\n"


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "7", "a/memory.high": "5"}, [7, 5]),
        ("0::/", {"memory.max": "7"}, [7]),
        ("2:cpu:/a\n1:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": "7"}, [7]),
        ("0::/a", {"b/memory.max": "7"}, []),
    ],
)
def test_the_limits_of_cgroups_are_found(membership, files, limits):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert list(cgroup_limits(Path())) == limits

"""Long replies go out in parts, and count against --max-memory."""

import json
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.helpers import digest, wait_until
from tests.support.lq_queues import numbers, text, waiter
from tests.support.lq_server import Server, raw_request, read_to_end

pytest_plugins = ["tests.support.lq_stores"]

MEGABYTES = [[b"%-999d" % n for n in range(at, at + 1000)] for at in range(0, 20_000, 1000)]


@pytest.fixture(params=["memory", "redis"])
def limited(request, spawn):
    """It may take 32 MiB, and its queue q has 20 MB."""
    options = ("--store", request.getfixturevalue("redis").url) if request.param == "redis" else ()
    server = Server(spawn, "--max-memory", "32M", "--client-timeout", "1h", *options)
    for lines in MEGABYTES:
        server.ok("POST", "/q", text(lines))
    return server


def stall(stack, server, start):
    """Make a request, read next to nothing of the reply, and return its status."""
    connection = stack.enter_context(server.connect())
    connection.sendall(raw_request(start))
    return int(connection.recv(12, socket.MSG_WAITALL).split()[1])


def resident_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1000


@pytest.mark.parametrize("most", [1, 814, 815, 1900, 4999, 5000, 5001])
def test_the_parts_make_up_the_listing(lq, most):
    lines = numbers(5000)
    lq.ok("POST", "/q", text(lines[2500:]))
    lq.ok("POST", "/q/add?first", text(lines[:2500]))
    client = lq.client()
    assert client.ok("HEAD", f"/q/json?n={most}") == b""
    assert client.ok("GET", f"/q?n={most}") == text(lines[:most])
    listed = json.loads(client.ok("GET", f"/q/json?n={most}"))
    assert [entry["line"].encode() for entry in listed] == lines[:most]


def test_http_1_0_gets_no_chunks(lq):
    lq.ok("POST", "/q", text(numbers(5000)))
    with lq.connect() as connection:
        connection.sendall(b"GET /q/json HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        assert len(json.loads(read_to_end(connection).partition(b"\r\n\r\n")[2])) == 5000


def test_a_listing_has_no_line_twice_while_the_queue_rotates(limited):
    client = limited.client()
    client.send_request("GET", "/q")
    response = client.getresponse()
    limited.ok("POST", "/q/to/q?n=10")
    assert digest(response.read()) == digest(b"".join(map(text, MEGABYTES)))


@pytest.mark.parametrize("start", ["GET /q", "GET /q/json", "POST /q/to/q?n=all"])
def test_slow_readers_are_bounded_and_hold_up_nobody(limited, start):
    before = resident_megabytes(limited)
    with ExitStack() as stack:
        assert stall(stack, limited, start) == 200
        assert 503 in (stall(stack, limited, start) for _ in range(150))
        assert resident_megabytes(limited) - before < 80
        assert limited.ok("GET", "/") == b"q 20000\n"
        assert limited.ok("POST", "/q/shift?n=2") == text(MEGABYTES[0][:2])
    wait_until(lambda: limited.ask("HEAD", "/q").status == 200)


@pytest.mark.parametrize("steps", [["POST /q/shift?n=all"], ["GET /q", "DELETE /q"]])
def test_lines_that_live_on_in_a_reply_still_count(spawn, steps):
    server, lines = Server(spawn, "--max-memory", "32M"), b"".join(map(text, MEGABYTES))
    server.ok("POST", "/q", lines)
    with ExitStack() as stack:
        assert {stall(stack, server, step) for step in steps} == {200}
        assert server.ask("POST", "/q", lines).status == 503
        assert server.ok("POST", "/small", text(MEGABYTES[0])) == b"1000\n"
    wait_until(lambda: server.ask("POST", "/q", lines).status == 200)


def test_a_take_from_redis_that_cannot_fit_takes_nothing(spawn, redis):
    server = Server(spawn, "--max-memory", "1M", "--store", redis.url)
    roomy = Server(spawn, "--store", redis.url)
    greedy, modest = (waiter(server, f"/q/shift?wait=1h&n={n}") for n in ("all", 1000))
    roomy.ok("POST", "/q", b"".join(map(text, MEGABYTES)))
    assert greedy.reply().status == 503
    assert digest(modest.reply().body) == digest(text(MEGABYTES[0]))
    status, cause = server.ask("POST", "/q/shift?n=all")
    assert (status, b"--max-memory" in cause) == (503, True)
    assert server.ok("GET", "/") == b"q 19000\n"

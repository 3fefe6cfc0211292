"""A store with no room refuses new lines, and lets those that it has be finished."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.helpers import need, run
from tests.support.lq_queues import contents, numbers, text
from tests.support.lq_server import Server

pytest_plugins = ["tests.support.lq_stores"]


@pytest.fixture
def disk(spawn):
    """A tmpfs of 3 MiB, in a mount namespace that lasts as long as the test."""
    os.mkdir("disk")
    script = "mount -t tmpfs -o size=3m none disk && echo mounted && exec sleep 600"
    holder = spawn(need("unshare"), "-rm", "sh", "-c", script)
    if holder.stdout.readline() != b"mounted\n":
        pytest.skip("cannot mount a tmpfs")
    return holder.pid


@pytest.fixture
def server(spawn, disk):
    enter = need("nsenter"), "-t", str(disk), "-U", "-m", "--preserve-credentials"
    return Server(spawn, "--data", Path.cwd() / "disk/q.db", through=enter)


@pytest.fixture
def filler(disk):
    return Path(f"/proc/{disk}/root{Path.cwd()}/disk/filler")


def fill(filler):
    with suppress(OSError), filler.open("ab", 0) as file:
        while True:
            file.write(bytes(4096))


def settle_all(server, most, after_each):
    client = server.client()
    while True:
        client.send_request("POST", f"/q/work?lease=1h&n={most}")
        reply = client.getresponse()
        lines = reply.read()
        assert reply.status == 200, lines
        if not lines:
            return
        report = "attempts=1&status=0&host=worker.example&seconds=0.123"
        client.ok("POST", f"/q/settle?to=done&holder={reply.headers['LQ-Holder']}&{report}", lines)
        after_each()


@pytest.mark.parametrize("width", [1, 2000])
@pytest.mark.parametrize("is_crowded", [False, True])
def test_lines_that_filled_the_disk_can_be_finished(server, filler, width, is_crowded):
    def batch():
        return text(b"%0*d" % (width, count + at) for at in range(size))

    def crowd():
        if is_crowded:
            fill(filler)

    count, size = 0, 40_000 // (width + 200)
    while (reply := server.ask("POST", "/q", batch())).status == 200:
        count += size
    assert count > 300
    assert reply == (503, b"the data file's disk is too full to add lines; nothing was changed\n")
    for number in (signal.SIGKILL, signal.SIGTERM):
        server.stop(number)
        crowd()
        server.start()
    assert server.ask("POST", "/q", batch()).status == 503
    settle_all(server, 2 * size, crowd)
    assert server.ok("GET", "/-/health") == b"ok\n"
    assert server.ok("DELETE", "/q.done") == b"%d\n" % count
    assert server.ok("POST", "/q", b"x") == b"1\n"
    server.restart(signal.SIGKILL)
    assert contents(server) == {"q": [b"x"]}


def test_one_of_two_mingled_queues_can_be_deleted_from_a_disk_that_another_filled(server, filler):
    for number in range(300):
        server.ok("POST", f"/q{number % 2}", b"%0900d" % number)
    server.restart()
    fill(filler)
    assert server.ask("PUT", "/new", b"x").status == 503
    assert server.ok("DELETE", "/q0") == b"150\n"
    filler.unlink()
    assert server.ok("PUT", "/new", b"x") == b"1\n"


def test_a_redis_at_its_limit_is_drained_and_gives_its_reason(spawn, redis):
    server = Server(spawn, "--store", redis.url)
    server.ok("POST", "/q", text(numbers(3)))
    redis.client.config_set("maxmemory", 1)
    url = f"{server.url}/q"
    adding = spawn("lq", "add", "-v", url, "x")
    said = adding.stderr.readline()
    assert b"answered 503 Redis is out of memory" in said
    assert b"cannot reach" not in said
    adding.kill()
    result = run("lq", "work", "--drain", "-j4", url, "sleep", "0.1")
    assert (result.returncode, result.stderr) == (0, "")
    assert server.ok("DELETE", "/q.done") == b"3\n"

"""What each release has stored in Redis opens whole."""

import shutil
from pathlib import Path

import pytest

from runutils.lq.stores.base import Take
from tests.support.helpers import assert_complaint, run, wait_until
from tests.support.lq_queues import contents
from tests.support.lq_redis import RedisServer, assert_unavailable, open_store
from tests.support.lq_server import Server

pytest_plugins = ["tests.support.lq_stores"]

DATA = Path(__file__).parents[3] / "data"


def sample(spawn, version):
    shutil.copy(DATA / f"lq-redis-format-{version}.rdb", "dump.rdb")
    redis = RedisServer(spawn)
    assert redis.client.get("lq:format") == b"%d" % version
    return redis


@pytest.mark.parametrize("maxmemory", [0, 1])
def test_the_sample_of_format_1_migrates(spawn, maxmemory):
    redis = sample(spawn, 1)
    redis.client.config_set("maxmemory", maxmemory)
    with open_store(redis.url) as store:
        assert redis.client.get("lq:format") == b"3"
        assert store.sizes() == [b"q 3", b"q.failed 1", b"q.running 1"]
        assert store.lines(b"q", None) == [b"\xff", b"plain", b"late"]
        assert store.lines(b"q.failed", None, with_reports=True) == [b'{"expiries":1}\tspent']
        for holder in (b"", b"token"):
            assert store.touch(b"q.running", [b"held"], 60, holder) == []
            assert store.take(Take(b"q.running", holder=holder)) == []
            assert store.remove(b"q.running", None, holder) == 0
        assert store.touch(b"q.running", [b"held"], 0.001) == [b"held"]
        wait_until(lambda: store.lines(b"q", [b"held"]))


def test_the_sample_of_format_2_is_read(spawn):
    with open_store(sample(spawn, 2).url) as store:
        assert store.sizes() == [b"q 3", b"q.delayed 1", b"q.failed 1", b"q.running 1"]
        assert store.lines(b"q", None) == [b"front", b"\xff", b"due"]
        assert store.lines(b"q.failed", None, with_reports=True) == [b'{"status":3}\tbad']
        assert store.touch(b"q.delayed", [b"later"], 60) == []
        assert store.touch(b"q.running", [b"held"], 60, b"other") == []
        assert store.touch(b"q.running", [b"held"], 60, b"token") == [b"held"]


def test_a_newer_format_is_left_alone(spawn, redis):
    one = Server(spawn, "--store", redis.url)
    one.ok("POST", "/q", b"x")
    assert redis.client.set("lq:format", 4, get=True) == b"3"
    assert_unavailable(one.ask("DELETE", "/"), "format 4")
    assert_complaint(run("lq", "--store", redis.url, "0"), "lq", "format 4, and this lq reads 3")
    assert redis.client.zrange("lq:queue:q", 0, -1) == [b"x"]


# Never change these: users have such keys. Marks are MessagePack.
FORMAT_1 = [
    ("MSET", "lq:format", 1, "lq:position", 9),
    ("SADD", "lq:queues", "a", "b"),
    ("ZADD", "lq:queue:a", 2, b"\xff", 7, "back"),
    ("HSET", "lq:marks:a", "back", b"\x91\x01"),
    ("ZADD", "lq:queue:b", 5, "held", 8, "late", 9, "spent"),
    ("HSET", "lq:marks:b", "held", b"\x94\x00\xa1a\x00\xa0", "late", b"\x94\x00\xa1a\x00\xa0"),
    ("HSET", "lq:marks:b", "spent", b"\x94\x01\xa1a\x02\xa4dead"),
    ("ZADD", "lq:leases", 10**14, "b\nheld", 10**12, "b\nlate", 10**12, "b\nspent"),
]


def test_keys_of_format_1_are_read(spawn, redis):
    for command in FORMAT_1:
        redis.client.execute_command(*command)
    server = Server(spawn, "--store", redis.url)
    expected = {"a": [b"\xff", b"back", b"late"], "b": [b"held"], "dead": [b"spent"]}
    assert contents(server) == expected
    assert server.ok("POST", "/b/touch?lease=1h", b"held") == b"held\n"
    server.ok("POST", "/a/to/b?lease=1ms&tries=2&dead=dead", b"back")
    wait_until(lambda: server.ok("GET", "/dead") == b"spent\nback\n")

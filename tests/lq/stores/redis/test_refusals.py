"""Whatever Redis refuses, and wherever in the script, a request is done whole or not at all."""

import re
from contextlib import suppress

import pytest

from manual.pages import ROOT
from runutils.lq.stores.base import Lease, Placement, Take, Unavailable
from tests.support.helpers import assert_complaint, run, wait_until
from tests.support.lq_queues import waiter
from tests.support.lq_redis import assert_serves, assert_unavailable, open_store
from tests.support.lq_server import Server

pytest_plugins = ["tests.support.lq_stores"]

LEASE = Lease(3600, holder=b"token")
CHANGES = {
    "add": lambda store: store.add(b"q", [b"new"]),
    "delay": lambda store: store.add(b"q", [b"new"], Placement(delay=3600)),
    "replace": lambda store: store.replace(b"q.running", [b"new"]),
    "remove": lambda store: store.remove(b"q.running", [b"a"]),
    "clear": lambda store: store.clear(),
    "touch": lambda store: store.touch(b"q.running", [b"a"], 7200),
    "lease": lambda store: store.take(Take(b"q", b"q.running", lease=LEASE)),
    "settle": lambda store: store.take(Take(b"q.running", b"q.done", report=b"{}")),
    "retry": lambda store: store.take(Take(b"q.running", b"q", delay=3600)),
}


def user(redis, *rules):
    """Give the user lq these rules, and return its URL."""
    redis.client.execute_command("ACL", "SETUSER", "lq", "on", ">pw", *rules)
    return redis.url.replace("://", "://lq:pw@")


def snapshot(redis):
    return {key: redis.client.dump(key) for key in redis.client.keys("*")}


def fill(redis, store):
    redis.client.flushall()
    store.add(b"q", [b"a", b"b"])
    store.add(b"q.failed", [b"a"])
    store.take(Take(b"q", b"q.running", lease=LEASE, report=b'{"attempts":1}'))


def is_refused_whole(redis, store, change):
    before = snapshot(redis)
    with suppress(Unavailable):
        change(store)
        return False
    assert snapshot(redis) == before
    return True


@pytest.mark.parametrize("change", CHANGES)
def test_a_denied_command_changes_nothing(redis, change):
    commands = "zadd zrem hset hdel sadd srem incrby unlink zcard zscore zrange hget exists type"
    refusals = 0
    with open_store(user(redis, "~lq:*", "&lq:*", "+@all")) as store:
        for command in commands.split():
            fill(redis, store)
            user(redis, f"-{command}")
            refusals += is_refused_whole(redis, store, CHANGES[change])
            user(redis, "+@all")
    assert refusals >= 2


@pytest.mark.parametrize("change", CHANGES)
def test_a_key_of_the_wrong_type_changes_nothing(redis, change):
    keys = ["queues", "leases", "position"] + [
        f"{kind}:q{suffix}"
        for kind in ("queue", "marks", "reports", "waiters", "watchers", "blocked")
        for suffix in ("", ".running", ".delayed", ".done", ".failed")
    ]
    refused = set()
    with open_store(redis.url) as store:
        for key in keys:
            fill(redis, store)
            redis.client.set(f"lq:{key}", "junk")
            if is_refused_whole(redis, store, CHANGES[change]):
                refused.add(key.partition(":")[0])
    assert refused
    assert not refused & {"waiters", "watchers", "blocked"}


@pytest.mark.parametrize("change", CHANGES)
def test_out_of_memory_only_adding_is_refused(redis, change):
    with open_store(redis.url) as store:
        fill(redis, store)
        redis.client.config_set("maxmemory", 1)
        is_adding = change in ("add", "delay", "replace")
        assert is_refused_whole(redis, store, CHANGES[change]) == is_adding


@pytest.mark.parametrize("rule", ["resetchannels", "-publish", "-subscribe"])
@pytest.mark.parametrize(("prefix", "needed"), [("lq:", "&lq:*"), ("a*:", r"&a\*:*")])
def test_lq_does_not_start_or_migrate_without_its_channels(redis, rule, prefix, needed):
    redis.client.set(f"{prefix}format", 1)
    url = user(redis, "~*", "&*", "+@all", rule)
    assert_complaint(run("lq", "--store", url, "--store-prefix", prefix, "0"), "lq", needed)
    assert redis.client.get(f"{prefix}format") == b"1"


def test_lq_does_not_start_without_its_keys(redis):
    url = user(redis, "~other:*", "&lq:*", "+@all")
    assert_complaint(run("lq", "--store", url, "0"), "lq", "cannot use Redis")


def test_the_user_in_the_manual_is_enough(spawn, redis):
    rules = re.search(r">PASSWORD (.*)", (ROOT / "docs/lq.md").read_text())[1]
    url = user(redis, *rules.split())
    assert_serves(Server(spawn, "--store", url))
    limit_memory(redis, "allkeys-lfu")
    assert_complaint(run("lq", "--store", url, "0"), "lq", "allkeys-lfu")


def limit_memory(redis, policy, size="1gb"):
    redis.client.config_set("maxmemory", size)
    redis.client.config_set("maxmemory-policy", policy)


def test_a_user_that_cannot_see_the_policy_is_told_so(spawn, redis):
    server = Server(spawn, "--store", user(redis, "~lq:*", "&lq:*", "+@all", "-@dangerous"))
    assert "+info" in server.log
    assert_serves(server)


@pytest.mark.parametrize(
    ("policy", "size"), [("allkeys-lru", "0"), ("volatile-lru", "1gb"), ("noeviction", "1gb")]
)
def test_a_redis_that_evicts_no_queue_is_used(spawn, redis, policy, size):
    limit_memory(redis, policy, size)
    assert_serves(Server(spawn, "--store", redis.url))


def test_a_redis_that_begins_to_evict_gets_no_more_lines_but_is_emptied(spawn, redis):
    server = Server(spawn, "--store", redis.url)
    server.ok("POST", "/q", b"1\n2")
    limit_memory(redis, "allkeys-random")
    for method, path in [("POST", "/q"), ("PUT", "/q"), ("POST", "/q/add?delay=1h")]:
        assert_unavailable(server.ask(method, path, b"x"), "allkeys-random")
    assert server.ask("GET", "/-/health").status == 503
    assert server.ok("POST", "/q/shift") == b"1\n"
    assert server.ok("POST", "/q/work?lease=1h") == b"2\n"
    server.ok("POST", "/q/settle?to=done", b"2")
    assert server.ok("GET", "/") == b"q.done 1\n"
    limit_memory(redis, "noeviction")
    assert server.ok("GET", "/-/health") == b"ok\n"
    assert_serves(server)


def test_losing_the_channels_fails_no_change_and_only_delays_waiters(spawn, redis):
    server = Server(spawn, "--store", user(redis, "~lq:*", "&lq:*", "+@all"))
    client = waiter(server, "/q/to/b?lease=1h&wait=1h")
    user(redis, "resetchannels")
    wait_until(lambda: "&lq:*" in server.log)
    assert server.ok("POST", "/q", b"x") == b"1\n"
    assert client.reply() == (200, b"x\n")

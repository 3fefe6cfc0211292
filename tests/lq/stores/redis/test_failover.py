"""lq follows the primary, with real sentinels and without."""

import asyncio
import signal
import time
from contextlib import suppress

import pytest
from redis import exceptions

from runutils.lq.stores.redis.address import Address
from runutils.lq.stores.redis.store import RedisStore
from tests.support.helpers import TIMEOUT, assert_complaint, free_port, run, wait_until
from tests.support.lq_queues import contents, waiter
from tests.support.lq_redis import (
    Proxy,
    RedisServer,
    Sentinel,
    assert_serves,
    assert_unavailable,
    make_certificate,
)
from tests.support.lq_server import Server

SECRET = "hunter2"


def primary_and_replica(spawn):
    primary = RedisServer(spawn, "--repl-diskless-sync-delay", "0")
    replica = RedisServer(spawn, "--replicaof", "127.0.0.1", str(primary.port))
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    return primary, replica


def url_of(*sentinels):
    return f"redis+sentinel://{','.join(f'127.0.0.1:{each.port}' for each in sentinels)}/jobs"


@pytest.mark.parametrize("first_request", [("GET", "/q"), ("POST", "/q/shift")])
def test_a_demoted_primary_is_left_at_once(spawn, first_request):
    old, new = RedisServer(spawn), RedisServer(spawn)
    Server(spawn, "--store", new.url).ok("POST", "/q", b"new")
    with Proxy(old.port) as proxy:
        server = Server(spawn, "--store", f"redis://127.0.0.1:{proxy.port}")
        client = waiter(server, "/w/shift?wait=1h")
        # A sentinel never syncs a replica, which therefore keeps its old data.
        old.client.replicaof("127.0.0.1", Sentinel(spawn, new.port).port)
        proxy.lead_to(new.port)
        assert server.ok(*first_request) == b"new\n"
        wait_until(lambda: new.client.zcard("lq:waiters:w") == 1)
        server.ok("POST", "/w", b"x")
        assert client.reply() == (200, b"x\n")


def test_a_replica_is_a_503_until_it_is_promoted(spawn):
    _primary, replica = primary_and_replica(spawn)
    server = Server(spawn, "--store", replica.url)
    assert_unavailable(server.ask("POST", "/q", b"x"), "replica", "nothing was changed")
    replica.client.replicaof("NO", "ONE")
    assert_serves(server)


@pytest.mark.parametrize("cause", ["crash", "freeze", "command"])
def test_lines_leases_and_waiters_outlast_a_failover(spawn, cause):
    primary, replica = primary_and_replica(spawn)
    sentinels = [Sentinel(spawn, primary.port, quorum=2) for _ in range(3)]
    server = Server(spawn, "--store", f"{url_of(*sentinels)}?socket_timeout=3600")
    server.ok("POST", "/a", b"1\n2")
    server.ok("POST", "/a/to/b?lease=1h")
    client = waiter(server, "/w/shift?wait=1h")

    def is_ready(sentinel):
        state = sentinel.client.sentinel_master("jobs")
        replicas = sentinel.client.sentinel_slaves("jobs")
        links = [each.get("master-link-status") for each in replicas]
        return state["num-other-sentinels"] == 2 and links == ["ok"]

    wait_until(lambda: all(map(is_ready, sentinels)) and replica.client.exists("lq:waiters:w"))
    if cause == "command":
        sentinels[0].client.sentinel_failover("jobs")
    else:
        primary.process.send_signal(signal.SIGKILL if cause == "crash" else signal.SIGSTOP)

    def has_followed():
        # A sentinel cuts the connections of the replica that it promotes.
        with suppress(exceptions.ConnectionError):
            return replica.client.pubsub_numsub("lq:wake:all")[0][1] == 1

    wait_until(has_followed)
    assert server.ok("POST", "/w", b"x") == b"1\n"
    assert client.reply() == (200, b"x\n")
    assert server.ok("POST", "/b/touch?lease=1h", b"1") == b"1\n"
    assert contents(server) == {"a": [b"2"], "b": [b"1"]}
    primary.kill()


def test_a_sentinel_has_port_26379_unless_the_url_gives_another():
    sentinels = Address("redis+sentinel://127.0.0.1,127.0.0.1:7/jobs").sentinels
    assert [each.connection_pool.connection_kwargs["port"] for each in sentinels] == [26379, 7]


def test_dead_sentinels_are_skipped_and_stop_no_running_server(spawn):
    redis = RedisServer(spawn)
    dead, live = Sentinel(spawn, redis.port), Sentinel(spawn, redis.port)
    dead.kill()
    server = Server(spawn, "--store", url_of(dead, live))
    live.kill()
    assert_serves(server)
    server.restart()
    assert_unavailable(server.ask("GET", "/"), "no sentinel answers", "nothing was changed")


def test_sentinels_with_tls_and_a_password_of_their_own(spawn):
    tls = (*make_certificate(), "--tls-ca-cert-file", "cert", "--tls-replication", "yes")
    port = free_port()
    redis = RedisServer(spawn, "--tls-port", str(port), *tls, password="primary")
    own_port = free_port()
    settings = ["sentinel auth-pass jobs primary"]
    Sentinel(spawn, port, "--tls-port", str(own_port), *tls, settings=settings, password="a&b")
    url = f"rediss+sentinel://:primary@127.0.0.1:{own_port}/jobs/3"
    assert_serves(Server(spawn, "--store", f"{url}?ssl_ca_certs=cert&sentinel_password=a%26b"))
    assert list(redis.client.info("keyspace")) == ["db3"]


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("{sentinel}/jobs", "sentinel_password"),
        ("{sentinel}/jobs?sentinel_password={secret}", "sentinel_password"),
        ("{sentinel}/typo?sentinel_password=right", "no service 'typo'"),
        ("{redis}/jobs", "no sentinel"),
        (":{secret}@{sentinel}", "expected redis[s]+sentinel://"),
        (":{secret}@{sentinel},/jobs", "invalid --store"),
        (":{secret}@{sentinel}/jobs/x", "invalid --store"),
        (":{secret}/x@{sentinel}/jobs", "invalid --store"),
        ("{sentinel}/jobs?{secret}=1", "invalid --store"),
    ],
)
def test_a_bad_sentinel_url_is_one_line_without_the_password(spawn, rest, complaint):
    redis = RedisServer(spawn)
    sentinel = Sentinel(spawn, redis.port, password="right")
    addresses = {"redis": f"127.0.0.1:{redis.port}", "sentinel": f"127.0.0.1:{sentinel.port}"}
    result = run(
        "lq", "--store", "redis+sentinel://" + rest.format(secret=SECRET, **addresses), "0"
    )
    assert_complaint(result, "lq", complaint)
    assert SECRET not in result.stderr


def test_the_connections_can_be_given_up_at_any_moment(spawn):
    """As at a failover. If one job outlived the others, no request would be answered again."""
    redis = RedisServer(spawn)

    async def close_after(turns):
        store = RedisStore(redis.url, b"lq:")
        opening = asyncio.create_task(store.open())
        for _ in range(turns):
            await asyncio.sleep(0)
            time.sleep(0.001)  # So that Redis answers between two turns.
        is_open = opening.done()
        opening.cancel()
        await asyncio.wait([asyncio.create_task(store.close())], timeout=TIMEOUT)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return is_open

    assert any(asyncio.run(close_after(turns)) for turns in range(1, 1000))

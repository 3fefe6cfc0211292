"""What is particular to --store: many servers, and a Redis that fails."""

import asyncio
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runutils.lq.stores.base import Take, Unavailable
from runutils.lq.stores.redis.store import FALLBACK_POLL_INTERVAL, RedisStore
from tests.support.helpers import (
    TIMEOUT,
    assert_complaint,
    await_file,
    digest,
    finish,
    free_port,
    run,
    times_run,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.lq_queues import contents, numbers, text, waiter
from tests.support.lq_redis import (
    Proxy,
    RedisServer,
    assert_serves,
    assert_unavailable,
    make_certificate,
)
from tests.support.lq_server import Server

pytest_plugins = ["tests.support.lq_stores"]

SECRET = "hunter2"


@pytest.fixture
def one(spawn, redis):
    return Server(spawn, "--store", redis.url)


@pytest.fixture
def other(spawn, redis):
    return Server(spawn, "--store", redis.url)


def test_a_waiter_is_woken_through_another_server(one, other):
    # Left to look for themselves, this many would outlast the timeout.
    deadline = time.monotonic() + TIMEOUT
    for line in numbers(int(TIMEOUT / FALLBACK_POLL_INTERVAL) + 2):
        client = waiter(one, "/q/shift?wait=1h")
        other.ok("POST", "/q", line)
        assert client.reply() == (200, line + b"\n")
        assert time.monotonic() < deadline


def test_a_waiter_does_not_poll(redis, one):
    redis.client.config_resetstat()
    assert one.ok("POST", "/q/shift?wait=1s") == b""
    # It enlists, asks when a lease next ends, and leaves.
    assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] <= 4


def test_waiters_keep_their_order_across_servers_and_the_dead_are_skipped(spawn, redis, one, other):
    doomed = Server(spawn, "--store", redis.url)
    _lost, *waiters = (waiter(each, "/q/shift?wait=1h") for each in (doomed, one, other, one))
    doomed.kill()
    wait_until(lambda: redis.client.pubsub_numsub("lq:wake:all")[0][1] == 2)
    other.ok("POST", "/q", text(numbers(3)))
    assert [each.reply().body for each in waiters] == [b"0\n", b"1\n", b"2\n"]


def test_many_waiters_are_served_in_turn(one):
    waiters = [waiter(one, "/q/shift?wait=1h") for _ in range(200)]
    for line in numbers(100):
        one.ok("POST", "/q", line)
    one.ok("POST", "/q", text(numbers(200)[100:]))
    assert [each.reply().body.strip() for each in waiters] == numbers(200)


def test_a_waiter_that_is_passed_over_blocks_nobody_and_is_woken_in_the_end(redis, one, other):
    one.ok("POST", "/q", b"x")
    one.ok("POST", "/q/to/b?lease=1h")
    passed = waiter(one, "/q/to/b?lease=1h&wait=1h")
    behind = waiter(other, "/q/shift?wait=1h")
    other.ok("POST", "/q", b"x")
    assert behind.reply() == (200, b"x\n")
    other.ok("POST", "/q", b"x")
    wait_until(lambda: redis.client.zcard("lq:waiters:q") == 1)
    other.ok("DELETE", "/b", b"x")
    # The change itself has sent the wake-up.
    assert redis.client.zcard("lq:waiters:q") == 0
    assert passed.reply() == (200, b"x\n")


def test_a_waiter_that_is_woken_and_finds_nothing_keeps_its_place(redis, one):
    first, _second = (waiter(one, "/q/shift?wait=1h") for _ in range(2))
    [(ticket, _arrival)] = redis.client.zpopmin("lq:waiters:q")
    redis.client.publish(b"lq:wake:" + ticket.split()[0], ticket)
    wait_until(lambda: redis.client.zcard("lq:waiters:q") == 2)
    assert redis.client.zrank("lq:waiters:q", ticket) == 0
    one.ok("POST", "/q", b"x")
    assert first.reply() == (200, b"x\n")


def test_an_addition_wakes_all_that_wait_for_particular_lines(redis, one):
    _waiters = [waiter(one, "/q/to/b?wait=1h", line) for line in (b"x", b"y")]
    tickets = redis.client.zrange("lq:watchers:q", 0, -1)
    with redis.client.pubsub() as subscription:
        subscription.psubscribe("lq:wake:*")
        messages = (message["data"] for message in subscription.listen())
        assert next(messages) == 1
        one.ok("POST", "/q", b"y")
        redis.client.publish("lq:wake:test", b"end")
        assert len(tickets) == 2
        assert list(iter(messages.__next__, b"end")) == tickets


def test_a_wait_that_ends_while_redis_is_down_is_a_503(redis, one):
    client = waiter(one, "/q/shift?wait=1h")
    redis.kill()
    wait_until(lambda: "reconnecting" in one.log)
    client.sock.shutdown(socket.SHUT_WR)
    assert_unavailable(client.reply(), "Redis is unavailable")


def test_calls_that_are_waiting_share_a_round_trip_in_order(redis):
    async def add_at_once():
        store = RedisStore(redis.url, b"lq:")
        await store.open()
        redis.client.script_flush()
        redis.client.config_resetstat()
        await asyncio.gather(*(store.add(b"q", [line]) for line in numbers(200)))
        await store.close()

    asyncio.run(add_at_once())
    assert redis.client.info("stats")["total_reads_processed"] < 50
    assert redis.client.zrange("lq:queue:q", 0, -1) == numbers(200)


def test_a_missed_notification_only_delays_a_waiter(redis, one, other):
    client = waiter(one, "/q/shift?wait=1h")
    assert redis.client.delete("lq:waiters:q") == 1
    other.ok("POST", "/q", b"x")
    assert client.reply() == (200, b"x\n")


def test_a_lease_expires_after_its_server_has_died(one, other):
    one.ok("POST", "/a", b"1\n2")
    assert one.ok("POST", "/a/to/b?lease=1h") == b"1\n"
    assert one.ok("POST", "/a/to/b?lease=500ms") == b"2\n"
    one.kill()
    assert other.ok("POST", "/a/shift?wait=1h") == b"2\n"
    assert contents(other) == {"b": [b"1"]}


@pytest.mark.parametrize("path", ["/a/shift?", "/a/shift?wait=50ms", "/a/to/b?n=7&lease=1h"])
def test_workers_racing_through_two_servers_get_each_line_once(one, other, path):
    def drain(client):
        return list(iter(lambda: client.ok("POST", path), b""))

    one.ok("POST", "/a", text(numbers(600)))
    with ThreadPoolExecutor(8) as pool:
        shares = pool.map(drain, [server.client() for server in (one, other) * 4])
        taken = b"".join(reply for share in shares for reply in share).split()
    assert sorted(taken, key=int) == numbers(600)


def test_lq_work_drains_a_queue_through_two_servers_while_one_is_killed(spawn, one, other):
    one.ok("POST", "/q", text(numbers(120)))
    script = f'echo "$0" >>runs; [ "$0" -lt 90 ] || {await_file("killed")}'
    with Proxy(one.port, other.port) as balancer:
        url = f"http://127.0.0.1:{balancer.port}/q"
        argv = ("lq", "work", "--drain", "-j", "3", "--lease", "2s", url, "--", "sh", "-c", script)
        workers = [spawn(*argv) for _ in range(2)]
        wait_for_file("runs")
        wait_until(lambda: times_run() >= 20 and len(balancer.ports_used) == 2)
        one.kill()
        touch("killed")
        assert [finish(worker).returncode for worker in workers] == [0, 0]
    assert other.ok("GET", "/") == b"q.done 120\n"
    assert set(Path("runs").read_bytes().split()) == set(numbers(120))


def test_waiters_lines_and_leases_outlast_a_crash_of_redis(spawn):
    redis = RedisServer(spawn, "--appendonly", "yes", "--appendfsync", "always")
    servers = one, other = [Server(spawn, "--store", redis.url) for _ in range(2)]
    one.ok("POST", "/a", b"1\n2")
    one.ok("POST", "/a/to/b?lease=1h")
    waiters = [waiter(server, "/q/shift?wait=1h") for server in servers]
    redis.kill()
    wait_until(lambda: all("reconnecting" in server.log for server in servers))
    redis.start()
    assert other.ok("POST", "/q", b"x\ny") == b"2\n"
    assert sorted(each.reply() for each in waiters) == [(200, b"x\n"), (200, b"y\n")]
    assert contents(one) == {"a": [b"2"], "b": [b"1"]}
    assert one.ok("POST", "/b/touch?lease=1ms", b"1") == b"1\n"
    wait_until(lambda: other.ok("GET", "/a") == b"2\n1\n")


@pytest.mark.parametrize("is_down_at_start", [False, True])
def test_while_redis_is_down_the_reply_is_503(spawn, redis, one, is_down_at_start):
    redis.kill()
    wait_until(lambda: "reconnecting" in one.log)
    if is_down_at_start:
        one.restart()
        assert "answering 503 until it is back" in one.log
    for request in [("GET", "/"), ("POST", "/q", b"x"), ("POST", "/q/shift?wait=1h")]:
        assert_unavailable(one.ask(*request), "Redis is unavailable", "nothing was changed")
    redis.start()
    assert_serves(one)
    assert one.stop() == 0
    assert one.log.count("\n") == 2, one.log


def test_the_identity_is_shared_and_lasts_as_long_as_the_keys(spawn, redis, one, other):
    first = one.identity()
    one.ok("DELETE", "/")
    redis.client.save()
    redis.kill()
    redis.start()
    wait_until(lambda: one.ask("GET", "/").status == other.ask("GET", "/").status == 200)
    assert one.identity() == other.identity() == first
    assert Server(spawn, "--store", redis.url, "--store-prefix", "p:").identity() != first
    redis.client.flushall()
    redis.client.config_set("maxmemory", 1)
    assert first != one.identity() == other.identity() != ""


def test_a_frozen_redis_is_a_503(spawn, redis):
    server = Server(spawn, "--store", f"{redis.url}?socket_timeout=1")
    redis.process.send_signal(signal.SIGSTOP)
    assert_unavailable(server.ask("GET", "/"), "Timeout")
    redis.process.send_signal(signal.SIGCONT)
    wait_until(lambda: server.ask("GET", "/").status == 200)


def test_out_of_memory_nothing_is_added_but_work_goes_on(redis, one):
    one.ok("POST", "/q", b"1\n2\n3\n4")
    redis.client.config_set("maxmemory", 1)
    for method in ("POST", "PUT"):
        assert_unavailable(one.ask(method, "/q", b"x"), "out of memory", "nothing was changed")
    assert one.ok("POST", "/empty/shift?wait=1ms") == b""
    assert one.ok("POST", "/q/shift") == b"1\n"
    assert one.ok("POST", "/q/to/b?lease=1h") == b"2\n"
    assert one.ok("POST", "/b/touch?lease=2h", b"2") == b"2\n"
    assert one.ok("DELETE", "/q", b"3") == b"1\n"
    assert contents(one) == {"b": [b"2"], "q": [b"4"]}
    redis.client.config_set("maxmemory", 0)
    assert one.ok("POST", "/q", b"x") == b"1\n"


@pytest.mark.parametrize("path", ["/q/shift", "/q/shift?wait=1h"])
@pytest.mark.parametrize("settings", ["", "?retry_on_timeout=true"])
def test_a_call_whose_reply_is_lost_is_not_repeated(spawn, redis, path, settings):
    with Proxy(redis.port) as proxy:
        server = Server(spawn, "--store", f"redis://127.0.0.1:{proxy.port}{settings}")
        server.ok("POST", "/q", b"1\n2\n3")
        proxy.doomed = b"\r\ntake\r\n" if "wait" in path else b"\r\nshift\r\n"
        assert_unavailable(server.ask("POST", path), "may or may not have been done")
        assert contents(server) == {"q": [b"2", b"3"]}


def test_keys_stay_under_the_prefix_and_clearing_spares_all_others(spawn, redis, one):
    ours = Server(spawn, "--store", redis.url, "--store-prefix", "l*:")
    ours.ok("POST", "/q", b"1\n2")
    ours.ok("POST", "/q/to/b?lease=1h")
    assert {key[:3] for key in redis.client.keys("*") if key != b"lq:identity"} == {b"l*:"}
    one.ok("POST", "/q", b"theirs")
    redis.client.mset({"q": "kept", "l*:note": "kept"})
    assert ours.ok("DELETE", "/") == b"2\n"
    assert redis.client.mget("q", "l*:note") == [b"kept", b"kept"]
    assert contents(one) == {"q": [b"theirs"]}
    left = sorted(redis.client.keys(r"l\*:*"))
    assert left == [b"l*:" + key for key in b"eras format identity note position revision".split()]


def test_a_password_works_and_is_never_shown(spawn):
    redis = RedisServer(spawn, password=f"{SECRET}@/#")
    url = f"redis://:{SECRET}%40%2F%23@127.0.0.1:{redis.port}/3"
    server = Server(spawn, "-v", env={"LQ_STORE": url})
    assert_serves(server)
    assert list(redis.client.info("keyspace")) == ["db3"]
    redis.kill()
    reply = server.ask("GET", "/")
    assert_unavailable(reply)
    server.stop()
    assert SECRET not in server.log + reply.body.decode()


def test_a_redis_that_quotes_the_password_is_not_quoted(spawn):
    redis = RedisServer(spawn, "--rename-command", "HELLO", "", "--rename-command", "AUTH", "")
    server = Server(spawn, "--store", f"redis://:{SECRET}@127.0.0.1:{redis.port}")
    reply = server.ask("GET", "/")
    assert_unavailable(reply, "unknown command")
    assert SECRET not in server.log + reply.body.decode()


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("--store=redis://{address}", "refused our user or password"),
        ("--store=redis://:{secret}@{address}", "refused our user or password"),
        ("--store=redis://nobody:{secret}@{address}", "refused our user or password"),
        ("--store=redis://:right@{address}/99", "DB index"),
        ("--store=redis://:{secret}@{address}/jobs", "invalid --store"),
        ("--store=redis://:{secret}/x@{address}", "invalid --store"),
        ("--store=redis://:x@{address}/{secret}@{address}", "invalid --store"),
        ("--store=redis://{address}#{secret}@{address}", "invalid --store"),
        ("--store=redis://{address}?{secret}@{address}", "invalid --store"),
        ("--store=redis://:[{secret}@{address}", "invalid --store"),
        ("--store=redis://{address}?{secret}=1", "invalid --store"),
        ("--store=http://:{secret}@{address}", "invalid --store"),
        ("--store=unix://:{secret}@", "invalid --store"),
        ("--stor=redis://:{secret}@{address}", "--store"),
        ("redis://:{secret}@{address}", "--store"),
    ],
)
def test_a_bad_url_is_one_line_without_the_password(spawn, argument, complaint):
    redis = RedisServer(spawn, password="right")
    argument = argument.format(secret=SECRET, address=f"127.0.0.1:{redis.port}")
    result = run("lq", argument, *(["0"] if argument.startswith("--") else []))
    assert_complaint(result, "lq", complaint)
    assert SECRET not in result.stderr


def test_a_unix_socket(spawn):
    RedisServer(spawn, "--unixsocket", "r", password=SECRET)
    assert_serves(Server(spawn, "--store", f"unix://:{SECRET}@{os.path.abspath('r')}"))


def test_tls_needs_a_trusted_certificate(spawn):
    port = str(free_port())
    RedisServer(spawn, "--tls-port", port, *make_certificate())
    url = f"rediss://127.0.0.1:{port}"
    assert_serves(Server(spawn, "--store", f"{url}?ssl_ca_certs=cert"))
    assert_unavailable(Server(spawn, "--store", url).ask("GET", "/"), "certificate verify failed")


def test_a_million_lines(one):
    lines = text(numbers(1_000_000))
    assert one.ok("POST", "/q", lines) == b"1000000\n"
    assert digest(one.ok("GET", "/q")) == digest(lines)
    assert digest(one.ok("POST", "/q/shift?n=1000000")) == digest(lines)
    assert one.ok("GET", "/") == b""


def test_shifts_that_wait_together_share_a_script_and_keep_their_order(redis):
    async def scenario():
        store = RedisStore(redis.url, b"lq:")
        await store.open()
        await store.add(b"q", [b"a", b"b\r", b"c"])
        redis.client.set("lq:queue:broken", "junk")
        outcomes = [store.take(Take(name)) for name in [b"q"] * 2 + [b"broken"] * 2 + [b"q"] * 3]
        outcomes += [store.add(b"q", [b"d"]), store.take(Take(b"q"))]
        results = await asyncio.gather(*outcomes, return_exceptions=True)
        await store.close()
        return [type(each) if isinstance(each, Exception) else each for each in results]

    refused = [Unavailable] * 2
    assert asyncio.run(scenario()) == [[b"a"], [b"b\r"], *refused, [b"c"], [], [], 1, [b"d"]]
    assert redis.client.info("commandstats")["cmdstat_zcard"]["failed_calls"] == 1

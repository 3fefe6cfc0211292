"""GET /-/health, and GET /-/metrics as Prometheus's own parser reads it."""

import os
import resource
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from tests.support.helpers import wait_until
from tests.support.lq_queues import waiter
from tests.support.lq_server import Server

pytest_plugins = ["tests.support.lq_stores"]

HEALTHY, FAILING = (200, b"ok\n"), (503, b"the store is failing\n")


def metrics(server):
    """Each sample's value, by its name and its labels' values."""
    families = text_string_to_metric_families(server.ok("GET", "/-/metrics").decode())
    samples = [sample for family in families for sample in family.samples]
    found = {(each.name, *each.labels.values()): each.value for each in samples}
    assert len(found) == len(samples)
    return found


def test_metrics_follow_the_queues(lq):
    lq.ok("POST", "/q", b"a\nb\nc\nd")
    lq.ok("POST", "/q/to/q.running?lease=1h&n=2")
    assert lq.ask("GET", "/no/such/route").status == 404
    found = metrics(lq)
    assert found["lq_lines", "q"] == found["lq_lines", "q.running"] == found["lq_leases",] == 2
    assert (found["lq_requests_total", "200"], found["lq_requests_total", "404"]) == (2, 1)
    assert found["lq_lease_expiries_total",] == found["lq_waiters",] == 0
    assert found["lq_memory_limit_bytes",] > found["lq_memory_bytes",]
    assert (found["lq_memory_bytes",] > 0) == ("--store" not in lq.options)

    lq.ok("POST", "/q/add?delay=1h", b"much later")
    lq.ok("POST", "/q/add?delay=1ms", b"soon")
    lq.ok("POST", "/q.running/touch?lease=1ms", b"a")
    wait_until(lambda: metrics(lq)["lq_lines", "q"] == 4)
    wait_until(lambda: metrics(lq)["lq_lease_expiries_total",])
    found = metrics(lq)
    assert found["lq_leases",] == found["lq_lease_expiries_total",] == 1


def test_waiters_are_counted(lq):
    client = waiter(lq, "/q/shift?wait=1h")
    wait_until(lambda: metrics(lq)["lq_waiters",] == 1)
    lq.ok("POST", "/q", b"a")
    assert client.reply() == (200, b"a\n")
    assert metrics(lq)["lq_waiters",] == 0


def test_any_name_is_a_label(lq):
    names = ['a"} 1', "back\\n\\", "é, {x}=#", "%FF", "-"]
    for name in *names, b"\xff":
        lq.ok("POST", "/" + quote(name), b"line")
    labels = {key[1:] for key in metrics(lq) if key[0] == "lq_lines"}
    assert labels == {*((name,) for name in names), ("%FF", "percent")}


def test_a_working_store_is_healthy(lq):
    assert lq.ask("GET", "/-/health") == HEALTHY
    assert lq.ask("HEAD", "/-/health?from=balancer") == (200, b"")
    assert b"Content-Type: text/plain; version=0.0.4" in lq.curl("/-/metrics", "-I").body


def test_only_health_needs_no_token(spawn):
    os.environ["LQ_TOKEN"] = "secret"
    server = Server(spawn)
    assert server.ask("GET", "/-/health") == HEALTHY
    assert server.ask("GET", "/-/health", headers={"Origin": "null"}).status == 403
    assert server.ask("GET", "/-/health", b"body").status == 400
    for request in ("GET", "/-/metrics"), ("POST", "/-/health"), ("GET", "/-"):
        assert server.ask(*request).status == 401
    assert b"lq_leases 0" in server.ok(
        "GET", "/-/metrics", None, {"Authorization": "Bearer secret"}
    )


def test_health_follows_the_data_file(spawn):
    server = Server(spawn, "--data", "queues.db")
    server.ok("POST", "/q", b"a")
    for size, expected in (0, FAILING), (resource.RLIM_INFINITY, HEALTHY):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        assert server.ask("GET", "/-/health") == expected
    server.restart()
    assert server.ok("GET", "/q") == b"a\n"


def test_health_follows_redis(spawn, redis):
    server = Server(spawn, "--store", redis.url)
    for replicas, expected in (1, FAILING), (0, HEALTHY):
        redis.client.config_set("min-replicas-to-write", replicas)
        assert server.ask("GET", "/-/health") == expected
    redis.kill()
    assert server.ask("GET", "/-/health") == FAILING
    assert server.ask("GET", "/-/metrics").status == 503
    redis.start()
    wait_until(lambda: server.ask("GET", "/-/health") == HEALTHY)

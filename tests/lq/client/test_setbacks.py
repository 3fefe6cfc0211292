"""What those who wait make of a server that is away, and of a store that goes back in time."""

import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from runutils.common.cli import exits
from runutils.lq import history
from runutils.lq.client.connection import Unreachable, outlasting
from runutils.lq.history import Revision
from tests.support.helpers import finish, wait_until
from tests.support.lq_queues import contents, numbers
from tests.support.lq_redis import Proxy, RedisServer
from tests.support.lq_server import Server

GONE_BACK = "gone back in time"


class OnFile:
    def __init__(self, spawn):
        self.server = self.other = Server(spawn, "--data", "q.db")

    def save(self):
        with closing(sqlite3.connect("q.db")) as live, closing(sqlite3.connect("copy")) as copy:
            live.backup(copy)

    def restore(self):
        self.server.stop()
        shutil.copy("copy", "q.db")
        self.server.start()


class OnRedis:
    def __init__(self, spawn):
        self.redis = RedisServer(spawn)
        self.server, self.other = (Server(spawn, "--store", self.redis.url) for _ in range(2))

    def save(self):
        self.redis.client.save()

    def restore(self):
        self.redis.kill()
        self.redis.start()
        wait_until(lambda: self.server.ask("GET", "/").status == 200)
        wait_until(lambda: self.other.ask("GET", "/").status == 200)


@pytest.fixture(params=[OnFile, OnRedis])
def store(request, spawn):
    return request.param(spawn)


def start_waiting(spawn, server):
    waiter = spawn("lq", "wait", "-v", f"{server.url}/q")
    assert waiter.stderr.readline().endswith(b" left\n")
    return waiter


@pytest.mark.parametrize("loses", [False, True])
def test_wait_fails_only_if_changes_are_lost_though_others_followed(spawn, store, loses):
    store.other.ok("POST", "/q", b"a")
    store.save()
    if loses:
        store.other.ok("POST", "/q", b"b")
    waiter = start_waiting(spawn, store.server)
    waiter.send_signal(signal.SIGSTOP)
    store.restore()
    for line in numbers(5):
        store.other.ok("POST", "/elsewhere", line)
    # A new server knows nothing of the past, so the waiter must tell by itself.
    store.server.restart()
    store.server.ok("DELETE", "/q")
    waiter.send_signal(signal.SIGCONT)
    result = finish(waiter)
    assert (result.returncode, result.stderr.count(GONE_BACK)) == ((125, 1) if loses else (0, 0))


def test_wait_learns_from_the_server_of_a_loss_that_it_never_saw(spawn):
    store = OnRedis(spawn)
    store.server.ok("POST", "/q", b"a")
    store.save()
    waiter = start_waiting(spawn, store.server)
    waiter.send_signal(signal.SIGSTOP)
    store.server.ok("POST", "/q", b"b")
    store.restore()
    later = start_waiting(spawn, store.server)
    waiter.send_signal(signal.SIGCONT)
    store.server.ok("DELETE", "/q")
    assert (finish(waiter).returncode, finish(later).returncode) == (125, 0)
    assert store.server.log.count(GONE_BACK) == 1


@pytest.mark.parametrize("lags", [False, True])
def test_a_failover_is_a_setback_only_if_the_replica_lagged(spawn, lags):
    primary = RedisServer(spawn, "--repl-diskless-sync-delay", "0")
    replica = RedisServer(spawn, "--replicaof", "127.0.0.1", str(primary.port))
    with Proxy(primary.port) as proxy:
        server = Server(spawn, "--store", f"redis://127.0.0.1:{proxy.port}")
        server.ok("POST", "/q", b"a")
        wait_until(lambda: replica.client.exists("lq:queue:q"))
        replica.client.replicaof("NO", "ONE")
        if lags:
            server.ok("POST", "/q", b"b")
        # The ticket of a wait is no loss.
        server.ok("POST", "/idle/shift?wait=1ms")
        waiter = start_waiting(spawn, server)
        proxy.lead_to(replica.port)
        primary.kill()
        wait_until(lambda: server.ask("DELETE", "/q").status == 200)
        assert finish(waiter).returncode == (125 if lags else 0)


def test_a_snapshot_is_noticed_though_no_connection_broke(spawn):
    redis = RedisServer(spawn, "--enable-debug-command", "yes")
    server = Server(spawn, "--store", redis.url)
    server.ok("POST", "/q", b"a")
    redis.client.save()
    server.ok("POST", "/q", b"b")
    waiter = start_waiting(spawn, server)
    redis.client.execute_command("DEBUG", "RELOAD", "NOSAVE")
    server.ok("DELETE", "/q")
    assert finish(waiter).returncode == 125


def wait_for_requests(server, count):
    """Wait until the server has answered that many more, besides our own."""
    totals = []

    def has_answered():
        totals.append(int(server.ok("GET", "/-/metrics").split(b'"200"} ')[1].split()[0]))
        return totals[-1] - totals[0] - (len(totals) - 1) >= count

    wait_until(has_answered)


def test_drain_ends_no_command_and_finishes_what_is_left(spawn, store):
    store.server.ok("POST", "/q", b"a\nb")
    store.server.ok("POST", "/q/work?lease=1h")
    store.save()
    store.server.ok("POST", "/q.running/to/q", b"a")
    store.server.ok("POST", "/q/add?first=1", b"a")
    script = ': >up; until test -e go; do sleep .02; done; echo "$0" >>ran'
    url = f"{store.server.url}/q"
    worker = spawn("lq", "work", "--drain", "--lease", "1s", url, "sh", "-c", script)
    wait_until(Path("up").exists)
    store.restore()
    assert any(GONE_BACK.encode() in line for line in worker.stderr)
    # Each renewal finds the line with its holder of the past.
    wait_for_requests(store.server, 7)
    Path("go").touch()
    store.server.ok("DELETE", "/q.running", b"a")
    assert finish(worker).returncode == 125
    assert Path("ran").read_text() == "a\nb\n"
    assert b"b" in contents(store.server)["q.done"]


def test_a_busy_worker_raises_no_alarm_over_a_restart(spawn):
    server = Server(spawn, "--data", "q.db")
    server.ok("POST", "/q", b"\n".join(numbers(300)))
    worker = spawn("lq", "work", "--drain", "-j8", "--lease", "1s", f"{server.url}/q", "true")
    wait_until(lambda: server.ok("GET", "/q.done"))
    server.restart(signal.SIGKILL)
    result = finish(worker)
    assert (result.returncode, GONE_BACK in result.stderr) == (0, False)


@pytest.mark.parametrize("command", [("wait", "-v"), ("status", "--watch")])
def test_an_outage_is_told_once_and_so_is_its_end(spawn, command):
    server = Server(spawn, "--data", "q.db")
    server.ok("POST", "/q", b"a")
    client = spawn("lq", *command, f"{server.url}/q")
    (client.stderr if "wait" in command else client.stdout).readline()
    server.kill()
    assert client.stderr.readline().endswith(b"waiting up to 10 minutes while it is away\n")
    server.start()
    assert client.stderr.readline() == b"lq: 127.0.0.1:%d is back\n" % server.port


def test_patience_ends():
    def request():
        raise Unreachable("away")

    said = []
    with pytest.raises(exits.Failure, match="away; gave up after"):
        outlasting(request, "host", said.append, minutes=0.01)
    assert len(said) == 1


def test_a_history_keeps_the_latest_eras_and_accuses_no_older_one():
    revisions = []
    for era in range(100):
        revisions = history.after_change(revisions, f"era{era}")
    assert history.parse(history.show(revisions)) == revisions
    assert len(revisions) == 1 + history.MOST_ERAS
    for number in range(1, 101):
        assert not history.lacks(revisions, Revision(number, f"era{number - 1}"))
    assert history.lacks(revisions, Revision(90, "era88"))
    assert history.lacks(revisions, Revision(101, "era99"))

"""A worker's lease outlasts an outage, and a line that is added again keeps its count and delay."""

import json
import shutil
import signal
import socket
import socketserver
import threading
import time
from contextlib import closing
from pathlib import Path
from select import select

import pytest

from runutils.lq import history
from tests.support.helpers import await_file, finish, outcome, run, touch, wait_until
from tests.support.lq_queues import contents, expire, waiter
from tests.support.lq_redis import RedisServer
from tests.support.lq_server import Server

pytest_plugins = ["tests.support.lq_stores"]

DATA = Path(__file__).parents[2] / "data"
TRIES = pytest.mark.parametrize("tries", ["", "&tries=1"])
ADDS = [
    ("POST", "/q"),
    ("PUT", "/q"),
    ("POST", "/q/add?first"),
    ("POST", "/q/add?delay=1ms"),
    ("POST", "/other/to/q"),
]


def ask(lq, path, body=None):
    client = lq.client()
    client.send_request("POST", path, body)
    reply = client.getresponse()
    assert reply.status == 200, reply.read()
    return reply.headers


def lease(lq, terms=""):
    """Add the line x and lease it as a worker. Returns the holder."""
    lq.ok("POST", "/q", b"x")
    return ask(lq, f"/q/work?lease=1h&host=here{terms}")["LQ-Holder"]


def settle(lq, holder, query="to=done"):
    return ask(lq, f"/q/settle?holder={holder}&{query}", b"x")["LQ-Settled"] == "1"


def listed(lq, name):
    return json.loads(lq.ok("GET", f"/{name}/json"))


def add_again(lq, method, path):
    if "other" in path:
        lq.ok("POST", "/other", b"x")
    lq.ok(method, path, b"x")


@TRIES
@pytest.mark.parametrize("end", ["done", "failed"])
def test_a_lapsed_lease_is_settled_once(lq, tries, end):
    holder = lease(lq, tries)
    expire(lq, "q.running", b"x")
    if lq.is_durable:
        lq.restart(signal.SIGKILL)
    assert not settle(lq, "stranger")
    assert settle(lq, holder, f"to={end}&status=7&lease=1h")
    assert not settle(lq, holder)
    assert contents(lq) == {f"q.{end}": [b"x"]}
    assert [(each["status"], each["expiries"]) for each in listed(lq, f"q.{end}")] == [(7, None)]


def test_a_renewal_undoes_an_expiry(lq):
    holder = lease(lq, "&tries=2")
    for _ in range(3):
        expire(lq, "q.running", b"x")
        assert contents(lq) == {"q": [b"x"]}
        assert lq.ok("POST", f"/q.running/touch?lease=1h&holder={holder}", b"x") == b"x\n"
        assert contents(lq) == {"q.running": [b"x"]}
    assert listed(lq, "q.running")[0]["host"] == "here"


def test_a_line_that_was_leased_since_is_not_reclaimed(lq):
    holder = lease(lq)
    expire(lq, "q.running", b"x")
    assert ask(lq, "/q/work?lease=1h")["LQ-Lapsed"] == holder
    assert not settle(lq, holder)
    expire(lq, "q.running", b"x")
    assert not settle(lq, holder)


@pytest.mark.parametrize(("method", "path"), [("before", "/q"), *ADDS])
def test_a_late_settling_leaves_a_line_that_was_added_again(lq, method, path):
    holder = lease(lq)
    if method == "before":
        lq.ok("POST", path, b"x")
    expire(lq, "q.running", b"x")
    if method != "before":
        add_again(lq, method, path)
    assert settle(lq, holder)
    assert contents(lq) == {"q": [b"x"], "q.done": [b"x"]}


@pytest.mark.parametrize(("method", "path"), ADDS)
def test_a_line_that_is_added_again_keeps_its_count_and_delay(lq, method, path):
    holder = lease(lq)
    add_again(lq, method, path.replace("1ms", "1m"))
    assert settle(lq, holder, "to=waiting&attempts=1&delay=1h")
    add_again(lq, method, path)
    assert lq.ok("POST", "/q/shift?wait=50ms") == b""
    assert contents(lq) == {"q.delayed": [b"x"]}
    assert listed(lq, "q.delayed")[0]["attempts"] == 1


@pytest.mark.parametrize(("method", "path"), ADDS)
def test_a_retry_that_waits_keeps_its_count(lq, method, path):
    assert settle(lq, lease(lq), "to=waiting&attempts=2")
    add_again(lq, method, path)
    assert ask(lq, "/q/work?lease=1h")["LQ-Attempts"] == "2"


def test_requeueing_ends_a_delay_and_a_count(lq):
    assert settle(lq, lease(lq), "to=failed&attempts=3")
    assert settle(lq, lease(lq), "to=waiting&attempts=1&delay=1h")
    lq.ok("POST", "/q.failed/to/q")
    assert contents(lq) == {"q": [b"x"]}
    assert listed(lq, "q")[0]["attempts"] is None


def test_a_line_that_is_given_back_keeps_its_report(lq):
    assert settle(lq, lease(lq), "to=waiting&attempts=2")
    holder = lease(lq)
    reply = ask(lq, f"/q/settle?to=waiting&holder={holder}&lease=1h&host=here", b"x")
    assert reply["LQ-Attempts"] == "2"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_after_an_outage_the_holder_comes_before_a_waiter(lq, number):
    if number == signal.SIGKILL and not lq.is_durable:
        pytest.skip("the lines do not outlive the server")
    holder = lease(lq)
    lq.ok("POST", "/q.running/touch?lease=1s", b"x")
    idle = waiter(lq, "/q/work?lease=1h&wait=1s")
    # On Redis, the server next asks when the lease ends. That is answered before this is.
    lq.ok("GET", "/")
    lq.process.send_signal(number)
    time.sleep(1.5)  # The outage.
    if number == signal.SIGKILL:
        lq.wait()
        lq.start()
    else:
        lq.process.send_signal(signal.SIGCONT)
        assert idle.reply().body == b""
    assert lq.ok("POST", "/q/work?lease=1h&wait=50ms") == b""
    assert settle(lq, holder)


def start_worker(lq, spawn, *options):
    lq.ok("POST", "/q", b"x")
    script = f'echo "$0" >>runs; {await_file("go")}'
    worker = spawn("lq", "work", "--drain", *options, f"{lq.url}/q", "sh", "-c", script)
    wait_until(Path("runs").exists)
    return worker


@pytest.mark.parametrize("options", [(), ("--tries=1",), ("-j2",)])
def test_a_worker_whose_lease_ran_out_runs_the_line_once(lq, spawn, options):
    worker = start_worker(lq, spawn, "--lease=1h", *options)

    def expiries():
        return lq.ok("GET", "/-/metrics").partition(b"\nlq_lease_expiries_total ")[2][:1]

    lq.ok("POST", "/q.running/touch?lease=1ms", b"x")
    wait_until(lambda: expiries() == b"1")
    if "-j2" in options:
        wait_until(lambda: lq.ok("GET", "/q.running"))
    touch("go")
    assert outcome(finish(worker)) == (0, "", "")
    assert (Path("runs").read_text(), contents(lq)) == ("x\n", {"q.done": [b"x"]})


@pytest.mark.parametrize("route", [b"/work?", b"/settle?"])
def test_a_lost_reply_changes_no_outcome(lq, route):
    cut = []

    class LosesOneReply(socketserver.BaseRequestHandler):
        def handle(self):
            with lq.connect() as server:
                peers, asked = {self.request: server, server: self.request}, b""
                while data := (source := select(list(peers), [], [])[0][0]).recv(65536):
                    if source is not server:
                        asked += data
                    elif route in asked and not cut:
                        cut.append(data)
                        return
                    peers[source].sendall(data)

    lq.ok("POST", "/q", b"a\nb")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), LosesOneReply) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        url = f"127.0.0.1:{proxy.server_address[1]}/q"
        try:
            result = run("lq", "work", "--drain", "--lease=1h", "--tries=1", url, "echo")
        finally:
            proxy.shutdown()
    assert cut
    assert (result.returncode, sorted(result.stdout.split())) == (0, ["a", "b"])
    assert "no longer ours" not in result.stderr
    assert lq.ok("GET", "/") == b"q.done 2\n"


def test_a_running_line_shows_its_host_and_time(lq, spawn):
    began = time.monotonic()
    worker = start_worker(lq, spawn)
    wait_until(lambda: listed(lq, "q.running")[0]["seconds"] > 0.1)
    assert listed(lq, "q.running")[0]["seconds"] < time.monotonic() - began + 0.01
    row = run("lq", "list", "--long", f"{lq.url}/q.running").stdout.splitlines()[1].split()
    assert socket.gethostname() in row
    touch("go")
    assert finish(worker).returncode == 0


@pytest.mark.parametrize("store", ["data", "redis"])
def test_the_samples_of_format_3_open(spawn, store):
    """Never regenerate them. `held` has a lease of a thousand years, and the others' lapsed."""
    if store == "data":
        server = Server(spawn, "--data", shutil.copy(DATA / "lq-format-3.db", "queues.db"))
    else:
        shutil.copy(DATA / "lq-redis-format-3.rdb", "dump.rdb")
        server = Server(spawn, "--store", RedisServer(spawn).url)
    with closing(server.client()) as client:
        client.send_request("GET", "/")
        revisions = history.parse(client.getresponse().headers["LQ-History"])
    assert [each.number for each in revisions] == [4, 3, 1]
    assert revisions[0].era == revisions[1].era != revisions[2].era
    assert [(each["line"], each["host"]) for each in listed(server, "q.running")] == [("held", "m")]
    ask(server, "/q/settle?to=done&holder=token", b"lapsed\nagain\nspent")
    done = [b"lapsed", b"again", b"spent"]
    assert contents(server) == {"q": [b"again"], "q.running": [b"held"], "q.done": done}

"""lq add, status, list, requeue, remove and wait, against a real server."""

import json
import os
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runutils.lq.client.connection import locate
from runutils.lq.client.viewing import forecast
from tests.support.helpers import assert_complaint, finish, run, wait_until
from tests.support.lq_queues import contents, numbers, text
from tests.support.lq_server import Server
from tests.support.terminal import INTERACTIVE_BASH, Terminal

pytest_plugins = ["tests.support.lq_stores"]


def said(server, command, *words, queue="q", **options):
    result = run("lq", command, f"{server.url}/{queue}", *words, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_add_reads_lines_as_people_save_them(lq):
    assert said(lq, "add", input="\ufeffa\r\n\n\ufeffb\r\r\n \na\rlast") == "3\n"
    assert contents(lq) == {"q": [b"a", "\ufeffb".encode(), b"last"]}


def test_list_spells_out_control_characters_for_a_terminal_alone(lq):
    lq.ok("POST", "/q", b"a\x1b[2Jb")
    assert said(lq, "list") == "a\x1b[2Jb\n"
    with closing(Terminal(*INTERACTIVE_BASH)) as terminal:
        terminal.prompt()
        terminal.type(f"lq list 127.0.0.1:{lq.port}/q")
        assert terminal.expect("[2Jb").endswith("a\\x1b")


def test_first_keeps_the_order_across_requests(lq):
    lq.ok("POST", "/q", b"old")
    assert said(lq, "add", "--first", input=text(numbers(11_000)).decode()) == "11000\n"
    assert contents(lq) == {"q": [*numbers(11_000), b"old"]}
    assert said(lq, "list", "-n", "2") == "0\n1\n"


def test_new_and_delay_show_in_status(lq):
    lq.ok("POST", "/q.done", b"a")
    assert said(lq, "add", "--new", "--delay", "1h", "a", "b") == "1\n"
    assert json.loads(said(lq, "status", "--json", queue="")) == [
        {"queue": "q", "waiting": 0, "delayed": 1, "running": 0, "done": 1, "failed": 0}
    ]
    assert said(lq, "status").splitlines()[1].split() == ["q", "0", "1", "0", "1", "0"]


def test_add_sends_when_stdin_pauses_and_says_how_far_it_got(spawn):
    server = Server(spawn)
    adder = spawn("lq", "add", f"{server.url}/q", stdin=subprocess.PIPE)
    os.write(adder.stdin.fileno(), b"a\nb")
    wait_until(lambda: contents(server) == {"q": [b"a"]})
    _, complaint = adder.communicate(b"\0\n")
    assert adder.returncode == 125
    assert b"NUL" in complaint
    assert b"the first 1 of the lines got in" in complaint


def test_a_failure_is_listed_and_requeued(lq):
    said(lq, "add", "a\x1b[2J")
    run("lq", "work", "--drain", f"{lq.url}/q", "--", "sh", "-c", "exit 7")
    row = said(lq, "list", "--long", queue="q.failed").splitlines()[1].split()
    assert (row[0], row[1], row[-1]) == ("7", "1", "a\\x1b[2J")
    assert run("lq", "wait", f"{lq.url}/q").returncode == 1
    assert said(lq, "requeue") == "1\n"
    [entry] = json.loads(said(lq, "list", "--json"))
    assert (entry["line"], entry["attempts"]) == ("a\x1b[2J", None)


def test_requeue_moves_the_named_lines_or_all(lq):
    lq.ok("POST", "/q.failed", text(numbers(6000)))
    assert said(lq, "requeue", "") == "0\n"
    assert said(lq, "requeue", "0", "1", "absent") == "2\n"
    assert said(lq, "requeue", queue="q.failed") == "5998\n"
    assert contents(lq) == {"q": numbers(6000)}


def test_wait_blocks_while_a_line_runs(lq, spawn):
    lq.ok("POST", "/q.running", b"a")
    waiter = spawn("lq", "wait", "-v", f"{lq.url}/q")
    assert waiter.stderr.readline() == b"lq: 1 left\n"
    lq.ok("POST", "/q.running/to/q.done")
    assert waiter.wait() == 0


def test_status_notes_a_missing_queue_and_watches_it(spawn):
    server = Server(spawn)
    watcher = spawn("lq", "status", "--watch", f"{server.url}/q")
    assert b"no queue named 'q'" in watcher.stderr.readline()
    assert watcher.stdout.readline().split()[-2:] == [b"RATE", b"LEFT"]
    server.ok("POST", "/q.done", b"a")
    assert any(line.endswith(b" 0s\n") for line in watcher.stdout)


def test_the_time_left_follows_from_the_rate():
    before = {"waiting": 220, "delayed": 0, "running": 0, "done": 0, "failed": 0}
    assert forecast(before, before | {"waiting": 200, "done": 20}, 10) == ("2.0/s", "1m40s")
    assert forecast(before, before, 10) == (None, None)


@pytest.mark.parametrize("command", ["add", "status", "list", "requeue", "wait"])
def test_a_refusal_is_one_line(spawn, tmp_path, command):
    (tmp_path / "token").write_text("secret")
    server = Server(spawn, "--token-file", "token")
    refused = run("lq", command, f"{server.url}/q", input="")
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (125, "", 1)
    assert run("lq", command, "--token-file", "token", f"{server.url}/q", input="").returncode == 0


def test_remove_takes_out_only_the_named_lines(lq):
    lq.ok("POST", "/q", text(numbers(6000)))
    assert_complaint(run("lq", "remove", f"{lq.url}/q"), "lq", "no line given")
    assert said(lq, "remove", "") == said(lq, "remove", "-", input="") == "0\n"
    assert said(lq, "remove", "0", "absent") == "1\n"
    assert said(lq, "remove", "-", "5999", input=text(numbers(5998)).decode()) == "5998\n"
    assert contents(lq) == {"q": [b"5998"]}


def test_requeue_reads_lines_from_stdin(lq):
    lq.ok("POST", "/q.failed", b"a\nb")
    assert said(lq, "requeue", "-", input="") == "0\n"
    assert said(lq, "requeue", "-", input="b\r\n") == "1\n"
    assert contents(lq) == {"q": [b"b"], "q.failed": [b"a"]}


def test_wait_fails_if_the_server_lost_its_queues(spawn):
    server = Server(spawn, "--memory")
    server.ok("POST", "/q", b"a")
    waiter = spawn("lq", "wait", "-v", f"{server.url}/q")
    assert waiter.stderr.readline() == b"lq: 1 left\n"
    server.kill()
    server.start()
    result = finish(waiter)
    assert (result.returncode, "without its queues" in result.stderr) == (125, True)


def test_add_tries_again_while_the_server_is_full(spawn):
    server = Server(spawn, "--max-memory", "1M")
    server.ok("POST", "/other", text(numbers(4000)))
    adding = spawn("lq", "add", "-v", f"{server.url}/q", *map(str, range(4000)))
    assert b"(--max-memory)" in adding.stderr.readline()
    server.ok("DELETE", "/other")
    assert finish(adding).stdout == "4000\n"


@pytest.mark.parametrize(("count", "width"), [(5001, 4), (600, 1000)])
def test_a_request_has_at_most_5000_lines_or_512_kib(spawn, count, width):
    server = Server(spawn, "-v", "--max-body", "513K")
    assert said(server, "add", *(f"{n:0{width}}" for n in range(count))) == f"{count}\n"
    server.stop()
    assert server.log.count("POST /q/add") == 2


def test_a_connection_that_the_server_closed_is_not_used_again(spawn):
    server = Server(spawn, "--memory")
    client, name = locate(f"{server.url}/q", b"")
    assert client.sizes() == {}
    server.kill()
    server.start()
    assert client.request("POST", [name], lines=[b"a"]).body == b"1\n"


class Proxy(BaseHTTPRequestHandler):
    """Has an lq under /lq/, an HTML page for what it lacks, and replies that break off.

    A line that is requeued under /failing/ has failed again by the next request.
    """

    def do_POST(self):
        self.server.moves += 1
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + b"a\n" * (self.server.moves < 10))

    def do_GET(self):
        replies = {
            "/lq/": b"Content-Length: 4\r\n\r\nq 2\n",
            "/failing/": b"Content-Length: 11\r\n\r\nq.failed 2\n",
            "/lq/sized": b"Content-Length: 4\r\n\r\na\n",
            "/lq/chunked": b"Transfer-Encoding: chunked\r\n\r\n2\r\na\n\r\n",
        }
        if self.path in replies:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + replies[self.path])
        else:
            self.send_error(502 if self.path == "/down" else 404)


@pytest.fixture
def proxy():
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.moves = 0
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_requeue_ends_while_lines_keep_failing(proxy):
    assert run("lq", "requeue", f"{proxy}/failing/q").stdout == "2\n"


@pytest.mark.parametrize("path", ["lq/", "lq/q", "lq/q/"])
def test_status_behind_a_prefix(proxy, path):
    assert run("lq", "status", f"{proxy}/{path}").stdout.split()[6:8] == ["q", "2"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("down", ": 502 Bad Gateway\n"), ("lq/sized", "broke off"), ("lq/chunked", "broke off")],
)
def test_a_page_or_half_a_reply_is_no_listing(proxy, path, cause):
    result = run("lq", "list", f"{proxy}/{path}")
    assert (result.returncode, result.stdout, cause in result.stderr) == (125, "", True)

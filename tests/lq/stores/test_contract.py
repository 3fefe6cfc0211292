"""What every store does, asked over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import finish, need, wait_until
from tests.support.lq_queues import contents, expire, numbers, text, waiter

pytest_plugins = ["tests.support.lq_stores"]


def test_an_empty_and_a_missing_queue_are_the_same(lq):
    lq.ok("POST", "/emptied", b"x")
    lq.ok("POST", "/emptied/shift")
    for name in ("emptied", "missing"):
        assert lq.ok("GET", f"/{name}") == b""
        assert lq.ok("POST", f"/{name}/shift") == b""
        assert lq.ok("POST", f"/{name}/to/other") == b""
        assert lq.ok("POST", f"/{name}/touch?lease=1h", b"x") == b""
        assert lq.ok("POST", f"/{name}") == b"0\n"
        assert lq.ok("DELETE", f"/{name}") == b"0\n"
    assert lq.ok("GET", "/") == b""


def test_a_queue_is_an_ordered_set(lq):
    assert lq.ok("POST", "/q", b"c\na\nc\nb") == b"3\n"
    assert lq.ok("POST", "/q", b"d\nc") == b"1\n"
    assert lq.ok("GET", "/q") == b"c\na\nb\nd\n"
    assert lq.ok("GET", "/q", b"d\nz\nc\nd") == b"d\nc\n"
    assert lq.ok("POST", "/q/shift") == b"c\n"
    assert lq.ok("POST", "/q", b"c") == b"1\n"
    assert lq.ok("GET", "/q") == b"a\nb\nd\nc\n"


def test_listing_and_clearing_every_queue(lq):
    for name, lines in {"b": b"1", "a%20b": b"1\n2", "a": b"1\n2\n3", "%ff%2f*": b"1"}.items():
        lq.ok("POST", f"/{name}", lines)
    assert lq.ok("GET", "/") == b"a 3\na b 2\nb 1\n\xff/* 1\n"
    assert lq.ok("DELETE", "/") == b"7\n"
    assert lq.ok("GET", "/") == b""


def test_put_replaces(lq):
    lq.ok("POST", "/q", b"a\nb")
    assert lq.ok("PUT", "/q", b"c\nb\nc") == b"2\n"
    assert lq.ok("GET", "/q") == b"c\nb\n"
    assert lq.ok("PUT", "/q") == b"0\n"
    assert contents(lq) == {}


def test_delete_removes_those_given_or_all(lq):
    lq.ok("POST", "/q", b"a\nb\nc")
    assert lq.ok("DELETE", "/q", b"b\nz\nb") == b"1\n"
    assert lq.ok("DELETE", "/q", b"\n") == b"0\n"
    assert lq.curl("/q", "-XDELETE", "--data-binary", "") == (200, b"0\n")
    assert lq.ok("DELETE", "/q") == b"2\n"


def test_moves(lq):
    lq.ok("POST", "/a", b"1\n2\n3\n4\n5")
    lq.ok("POST", "/b", b"2\n9")
    assert lq.ok("POST", "/a/to/b") == b"1\n"
    assert lq.ok("POST", "/a/to/b", b"4\n7\n2\n4") == b"4\n2\n"
    assert lq.ok("POST", "/a/to/b", b"\n") == b""
    assert lq.ok("POST", "/a/to/a") == b"3\n"
    assert contents(lq) == {"a": [b"5", b"3"], "b": [b"2", b"9", b"1", b"4"]}


def test_lines_keep_their_bytes(lq):
    lines = [b" a\t", b"\xff\xfe", b"a\rb", b"1e3", b"1000", b"'\"\\%s", b"x" * 1_000_000]
    lq.ok("POST", "/a", b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    assert lq.ok("POST", "/a/to/b?n=9&lease=1h") == text(lines)
    assert lq.ok("POST", "/b/touch?lease=1h", text(lines)) == text(lines)
    assert contents(lq) == {"b": lines}


def test_batches(lq):
    lq.ok("POST", "/a", text(numbers(8)))
    assert lq.ok("POST", "/a/shift?n=2") == b"0\n1\n"
    assert lq.ok("POST", "/a/to/b?n=2") == b"2\n3\n"
    assert lq.ok("POST", "/a/to/b?n=2", b"0\n7\n5\n4") == b"7\n5\n"
    assert lq.ok("POST", "/a/to/a?n=5") == b"4\n6\n"
    assert lq.ok("POST", f"/a/shift?n={10**15}") == b"4\n6\n"


def test_a_large_batch_expires_in_order(lq):
    lines = text(numbers(12_000))
    assert lq.ok("POST", "/a", lines) == b"12000\n"
    assert lq.ok("POST", "/a/to/b?n=12000&lease=1ms") == lines
    wait_until(lambda: lq.ok("GET", "/") == b"a 12000\n")
    assert lq.ok("GET", "/a") == lines


def test_a_wait_ends_empty_or_at_once(lq):
    assert lq.ok("POST", "/q/shift?wait=10ms") == b""
    lq.ok("POST", "/q", b"x")
    assert lq.ok("POST", "/q/shift?wait=1h&n=5") == b"x\n"


@pytest.mark.parametrize("request_", [("POST", "/q"), ("PUT", "/q"), ("POST", "/a/to/q")], ids=str)
def test_waiters_are_served_in_order(lq, request_):
    lq.ok("POST", "/a", text(numbers(5)))
    paths = ["/q/shift?wait=1h", "/q/to/b?wait=1h&n=2", "/q/shift?wait=1h"]
    waiters = [waiter(lq, path) for path in paths]
    lq.ok(*request_, text(numbers(5)))
    assert [each.reply().body for each in waiters] == [b"0\n", b"1\n2\n", b"3\n"]
    assert (lq.ok("GET", "/q"), lq.ok("GET", "/b")) == (b"4\n", b"1\n2\n")


def test_waiters_keep_their_turn_while_lines_come_singly(lq):
    waiters = [waiter(lq, "/q/shift?wait=1h") for _ in range(4)]
    for line, client in zip(numbers(4), waiters, strict=True):
        assert lq.ok("POST", "/q", line) == b"1\n"
        assert client.reply() == (200, line + b"\n")


def test_a_waiter_that_left_takes_nothing(lq):
    gone, present = (waiter(lq, "/q/shift?wait=1h") for _ in range(2))
    gone.close()
    lq.ok("POST", "/q", b"a\nb")
    assert present.reply().body == b"a\n"
    assert contents(lq) == {"q": [b"b"]}


def test_a_waiter_for_certain_lines_lets_others_pass(lq):
    choosy, other = waiter(lq, "/a/to/b?wait=1h", b"y"), waiter(lq, "/a/shift?wait=1h")
    lq.ok("POST", "/a", b"x")
    assert other.reply().body == b"x\n"
    lq.ok("POST", "/a", b"z\ny")
    assert choosy.reply().body == b"y\n"
    assert contents(lq) == {"a": [b"z"], "b": [b"y"]}


def test_waiting_moves_cascade(lq):
    paths = ["/c/to/d", "/b/to/b", "/b/to/c", "/a/to/b"]
    waiters = [waiter(lq, f"{path}?wait=1h") for path in paths]
    lq.ok("POST", "/a", b"x")
    assert [each.reply().body for each in waiters] == [b"x\n"] * 4
    assert contents(lq) == {"d": [b"x"]}


def test_stopping_releases_waiters(lq):
    client = waiter(lq, "/q/shift?wait=1h")
    lq.restart()
    assert client.reply() == (200, b"")


def test_an_expired_line_goes_to_the_end(lq):
    lq.ok("POST", "/a", b"1\n2\n3")
    assert lq.ok("POST", "/a/to/b?lease=99999999999w") == b"1\n"
    assert lq.ok("POST", "/a/to/b?lease=1ms") == b"2\n"
    wait_until(lambda: lq.ok("GET", "/a") == b"3\n2\n")
    assert lq.ok("POST", "/b/to/done", b"2") == b""
    assert lq.ok("GET", "/b") == b"1\n"


def test_a_lease_within_one_queue_rotates_again(lq):
    lq.ok("POST", "/a", b"1")
    lq.ok("POST", "/a/to/a?lease=1h")
    lq.ok("POST", "/a", b"2")
    lq.ok("POST", "/a/touch?lease=1ms", b"1")
    wait_until(lambda: lq.ok("GET", "/a") == b"2\n1\n")


def test_a_waiter_gets_a_lease_and_the_next_its_expired_line(lq):
    first, second = waiter(lq, "/a/to/b?wait=1h&lease=1ms"), waiter(lq, "/a/to/c?wait=1h")
    lq.ok("POST", "/a", b"x")
    assert first.reply().body == second.reply().body == b"x\n"
    assert contents(lq) == {"c": [b"x"]}


@pytest.mark.parametrize(
    "request_",
    [
        ("POST", "/b/to/c", b"x"),
        ("POST", "/b/shift"),
        ("DELETE", "/b", b"x"),
        ("DELETE", "/b"),
        ("DELETE", "/"),
        ("PUT", "/b", b"x"),
    ],
    ids=str,
)
def test_leaving_the_queue_ends_a_lease(lq, request_):
    lq.ok("POST", "/a", b"x")
    lq.ok("POST", "/a/to/b?lease=1h")
    lq.ok(*request_)
    lq.ok("POST", "/b", b"x")
    assert lq.ok("POST", "/b/touch?lease=1ms", b"x") == b""
    assert lq.ok("POST", "/c/touch?lease=1ms", b"x") == b""


def test_touch_renews_only_what_is_leased(lq):
    lq.ok("POST", "/a", b"1\n2\n3")
    lq.ok("POST", "/b", b"plain")
    lq.ok("POST", "/a/to/b?n=3&lease=1s")
    renewed = lq.ok("POST", "/b/touch?lease=1h", b"3\nplain\nabsent\n1\n3")
    assert renewed == b"3\n1\n"
    assert lq.ok("POST", "/a/shift?wait=1h&n=3") == b"2\n"
    assert contents(lq) == {"b": [b"plain", b"1", b"3"]}


def test_the_last_try_sends_a_line_to_dead(lq):
    lq.ok("POST", "/a", b"x")
    mourner = waiter(lq, "/c/shift?wait=1h")
    for _ in range(3):
        assert lq.ok("POST", "/a/to/b?wait=1h&lease=1ms&tries=3&dead=c") == b"x\n"
    assert mourner.reply().body == b"x\n"
    assert contents(lq) == {}


def test_an_acknowledgement_ends_the_count_of_expiries(lq):
    lease = "/a/to/b?lease=1h&tries=2&dead=c"
    lq.ok("POST", "/a", b"x")
    for _ in range(2):
        lq.ok("POST", lease)
        expire(lq, "b", b"x")
        assert contents(lq) == {"a": [b"x"]}
        lq.ok("POST", lease)
        lq.ok("POST", "/b/to/a")


@pytest.mark.parametrize("path", ["/a/shift", "/a/to/b", "/a/to/b?n=7&lease=1h"])
def test_racing_workers_never_share_a_line(lq, path):
    def drain(client):
        return b"".join(iter(lambda: client.ok("POST", path), b"")).split()

    lq.ok("POST", "/a", text(numbers(400)))
    with ThreadPoolExecutor(8) as pool:
        shares = list(pool.map(drain, [lq.client() for _ in range(8)]))
    assert sorted((line for share in shares for line in share), key=int) == numbers(400)
    assert contents(lq) == ({} if "shift" in path else {"b": numbers(400)})


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        (b'404 & 100% +\n\t"\0\xff', '404 & 100% +\n\t"\0\udcff'),
        (b"", None),
        (b"\x80" + b"x" * 1023, "\udc80" + "x" * 1023),
        ("€".encode() * 1000, "€" * 341),
    ],
    ids=["any bytes", "empty", "at the limit", "over the limit"],
)
def test_curl_records_why_a_line_failed(lq, error, kept):
    lq.ok("POST", "/q", b"a\nb")
    lq.ok("POST", "/q/work?lease=1h")
    options = "--url-query", "error@-", "-d", "a"
    assert lq.curl("/q/settle?to=failed&status=22", *options, input=error).status == 200
    assert [entry["error"] for entry in json.loads(lq.ok("GET", "/q.failed/json"))] == [kept]
    assert [entry["error"] for entry in json.loads(lq.ok("GET", "/q/json"))] == [None]


def test_the_store_has_one_identity_for_as_long_as_it_has_its_queues(lq):
    def identity(method, path):
        client = lq.client()
        client.send_request(method, path)
        return client.getresponse().headers["LQ-Store"]

    first = identity("GET", "/")
    assert first
    assert identity("POST", "/q/work?lease=1h") == identity("POST", "/q/settle?to=done") == first
    lq.restart()
    assert (identity("GET", "/") == first) == lq.is_durable


JOBS = [b"job %d & 100%%" % number for number in range(12)]


def shell_loop(spawn, server, script):
    need("curl")
    return spawn("sh", "-c", script, env={"LQ": server.url, "no_proxy": "*"})


def test_the_loop_that_drains_a_queue(lq, spawn):
    assert lq.curl("/q", "--data-binary", "@-", input=text(JOBS)) == (200, b"12\n")
    script = 'while line=$(curl -s -XPOST $LQ/q/shift); [ -n "$line" ]; do echo "$line"; done'
    assert finish(shell_loop(spawn, lq, script)).stdout.encode() == text(JOBS)


def test_the_loop_that_polls(lq, spawn):
    script = """
        until [ "$line" = last ]; do
            line=$(curl -s -XPOST $LQ/q/shift)
            if [ -n "$line" ]; then echo "$line"; else echo idle >&2; sleep 0.02; fi
        done"""
    poller = shell_loop(spawn, lq, script)
    assert poller.stderr.readline() == b"idle\n"
    for line in ("first", "last"):
        lq.curl("/q", "-d", line)
    assert finish(poller).stdout == "first\nlast\n"


def test_the_loop_from_todo_through_ongoing_to_complete(lq, spawn):
    lq.curl("/todo", "-T", "-", input=text(JOBS))
    script = """
        while line=$(curl -s -XPOST $LQ/todo/to/ongoing); [ -n "$line" ]; do
            curl -s --data-binary "$line" $LQ/ongoing/to/complete
        done"""
    workers = [shell_loop(spawn, lq, script) for _ in range(3)]
    done = "".join(finish(worker).stdout for worker in workers)
    assert sorted(done.encode().splitlines()) == sorted(JOBS)
    assert lq.ok("GET", "/") == b"complete 12\n"

"""One holder for a line, on every store."""

import signal

import pytest

from tests.support.lq_queues import contents, expire, waiter

pytest_plugins = ["tests.support.lq_stores"]

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def lease(lq, terms=""):
    """The lines that a lease into q.running gets, and its holder."""
    client = lq.client()
    client.send_request("POST", f"/q/to/q.running?lease=1h{terms}")
    reply = client.getresponse()
    return reply.read(), reply.headers["LQ-Holder"]


@pytest.mark.parametrize(
    ("method", "path", "none", "one"),
    [
        ("POST", "/q.running/to/q.done?", b"", b"a\n"),
        ("POST", "/q.running/touch?lease=1h&", b"", b"a\n"),
        ("DELETE", "/q.running?", b"0\n", b"1\n"),
    ],
)
def test_only_the_present_holder_affects_a_line(lq, method, path, none, one):
    lq.ok("POST", "/q", b"a")
    _, old = lease(lq)
    expire(lq, "q.running", b"a")
    _, new = lease(lq)
    if lq.is_durable:
        lq.restart(signal.SIGKILL)
    assert lq.ok(method, f"{path}holder={old}", b"a") == none
    assert lq.ok(method, f"{path}holder={new}", b"a") == one


def test_with_no_body_a_holder_affects_its_own_lines(lq):
    lq.ok("POST", "/q", b"a\nb\nc\nd")
    lease(lq)
    _, holder = lease(lq, "&n=3")
    assert lq.ok("POST", f"/q.running/to/q.done?holder={holder}") == b"b\n"
    assert lq.ok("DELETE", f"/q.running?holder={holder}") == b"2\n"
    assert contents(lq) == {"q.running": [b"a"], "q.done": [b"b"]}


def test_with_an_empty_body_a_holder_affects_nothing(lq):
    lq.ok("POST", "/q", b"a")
    _, holder = lease(lq)
    assert lq.ok("POST", f"/q.running/to/q.done?holder={holder}", b"", FORM) == b""
    assert lq.ok("DELETE", f"/q.running?holder={holder}", b"", FORM) == b"0\n"
    assert contents(lq) == {"q.running": [b"a"]}


def test_an_empty_body_takes_no_leased_line_but_a_bare_move_does(lq):
    lq.ok("POST", "/q", b"leased")
    lease(lq)
    lq.ok("POST", "/q.running", b"plain")
    assert lq.ok("POST", "/q.running/to/done", b"", FORM) == b"plain\n"
    assert lq.ok("POST", "/q.running/to/done", b"", FORM) == b""
    assert lq.ok("POST", "/q.running/to/done") == b"leased\n"


def test_later_lines_pass_one_that_is_added_again_while_leased(lq):
    lq.ok("POST", "/q", b"a")
    lease(lq)
    lq.ok("POST", "/q", b"a\nb\nc")
    assert lease(lq)[0] == b"b\n"
    lq.ok("POST", "/q.running/to/q.done", b"a")
    assert lease(lq, "&n=5")[0] == b"a\nc\n"


@pytest.mark.parametrize("settle", [("POST", "/q.running/to/q.done"), ("DELETE", "/q.running")])
def test_a_waiter_gets_such_a_line_once_the_first_run_is_settled(lq, settle):
    lq.ok("POST", "/q", b"a")
    lease(lq)
    lq.ok("POST", "/q", b"a")
    client = waiter(lq, "/q/to/q.running?lease=1h&wait=1h")
    assert contents(lq) == {"q": [b"a"], "q.running": [b"a"]}
    lq.ok(*settle)
    assert client.reply().body == b"a\n"


def test_a_line_is_done_or_failed_by_its_last_run(lq):
    for end in "q.failed", "q.done", "q.failed", "q.done":
        lq.ok("POST", "/q", b"a")
        lease(lq)
        lq.ok("POST", f"/q.running/to/{end}", b"a")
        assert contents(lq) == {end: [b"a"]}
    lq.ok("POST", "/q", b"a")
    lease(lq, "&tries=1&dead=q.failed")
    expire(lq, "q.running", b"a")
    assert contents(lq) == {"q.failed": [b"a"]}

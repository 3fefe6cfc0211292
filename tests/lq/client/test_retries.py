"""What lq work records and retries, and the requests that it uses, on every store."""

import json
import os
import signal
import socket
from datetime import datetime
from pathlib import Path

import pytest

from runutils.common.cli.options import Arguments
from runutils.lq.client.settings import Settings
from runutils.lq.main import WORK
from tests.support.helpers import (
    assert_complaint,
    await_file,
    finish,
    outcome,
    run,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.lq_queues import contents, numbers, text
from tests.support.lq_server import Server, work

pytest_plugins = ["tests.support.lq_stores"]


@pytest.fixture
def server(spawn):
    return Server(spawn)


def listed(server, name):
    return json.loads(server.ok("GET", f"/{name}/json"))


def test_a_settled_line_says_how_its_run_went(lq):
    lq.ok("POST", "/q", b'0\n7 "\xff\t')
    assert run(*work(lq, "--drain", "--status", script="exit ${0%% *}")).returncode == 1
    if lq.is_durable:
        lq.restart(signal.SIGKILL)
    for name, line, status in ("q.done", "0", 0), ("q.failed", '7 "\udcff\t', 7):
        (row,) = listed(lq, name)
        assert datetime.fromisoformat(row.pop("ended")).tzinfo
        assert row.pop("seconds") >= 0
        assert row.pop("error") is None
        host = socket.gethostname()
        assert row == dict(line=line, attempts=1, status=status, host=host, expiries=None)  # noqa: C408


def test_a_line_is_retried_after_the_others_until_its_retries_are_spent(lq):
    lq.ok("POST", "/q", b"never\nsecond\nfirst")
    script = "n=$0$LQ_ATTEMPT; echo $n >>runs; case $n in second2|first1) ;; *) exit 3; esac"
    result = run(*work(lq, "--drain", "--retries=2", "--retry-delay=20ms", script=script))
    runs = Path("runs").read_text().split()
    assert runs[:3] == ["never1", "second1", "first1"]
    assert sorted(runs[3:]) == ["never2", "never3", "second2"]
    assert_complaint(result, "lq", "1 line failed", status=1)
    attempts = {row["line"]: row["attempts"] for row in listed(lq, "q.done")}
    assert attempts == {"first": 1, "second": 2}
    assert [row["attempts"] for row in listed(lq, "q.failed")] == [3]


def test_a_delayed_line_frees_its_slot_and_keeps_drain_waiting(lq, spawn):
    lq.ok("POST", "/q", b"false\ntrue")
    worker = spawn(*work(lq, "--drain", "--retries=1", "--retry-delay=1h", script="$0"))
    wait_until(lambda: contents(lq) == {"q.delayed": [b"false"], "q.done": [b"true"]})
    assert listed(lq, "q.delayed")[0]["status"] == 1
    lq.ok("POST", "/q.delayed/to/q.done")
    assert outcome(finish(worker)) == (0, "", "")


def settings_for(*options):
    words = ["--retries=99", *options, "127.0.0.1:1/q", "true"]
    return Settings(Arguments(WORK.all_options, words, WORK.operands))


def test_the_delay_stops_at_an_hour_or_at_a_longer_first_one():
    assert settings_for().delay_after(99) == 3600
    assert settings_for("--retry-delay=2h").delay_after(5) == 7200


def test_failed_retries_halt_no_worker(server):
    server.ok("POST", "/q", b"1 a\n0 b\n1 c\n0 d")
    options = "--drain", "--halt-after=2", "--retries=2", "--retry-delay=0"
    assert "halted" not in run(*work(server, *options, script="exit ${0% *}")).stderr
    assert server.ok("GET", "/") == b"q.done 2\nq.failed 2\n"


def test_the_delay_doubles_and_is_never_shorter_than_asked():
    settings = settings_for()
    for attempt, least in (1, 10), (2, 20), (3, 40):
        delays = {settings.delay_after(attempt) for _ in range(20)}
        assert least <= min(delays) < max(delays) <= least * 1.2


def test_a_worker_halts_only_after_failures_in_a_row(lq):
    lq.ok("POST", "/q", b"1 a\n0 b\n1 c\n1 d\n0 e")
    result = run(*work(lq, "--drain", "--halt-after=2", script="exit ${0% *}"))
    assert_complaint(result, "lq", "halted after 2 failures in a row; 3 lines failed", status=1)
    assert lq.ok("GET", "/") == b"q 1\nq.done 1\nq.failed 3\n"


def test_a_halted_worker_lets_its_other_commands_finish(server, spawn):
    server.ok("POST", "/q", f"{await_file('go')}\nfalse\ntrue".encode())
    worker = spawn(*work(server, "-j2", "--halt-after=1", script='eval "$0"'))
    wait_until(lambda: server.ok("GET", "/q.failed"))
    touch("go")
    assert finish(worker).returncode == 1
    assert server.ok("GET", "/") == b"q 1\nq.done 1\nq.failed 1\n"


def test_slots_are_unique_among_running_commands(server):
    server.ok("POST", "/q", text(numbers(60)))
    script = "mkdir s$LQ_SLOT && echo $LQ_SLOT && rmdir s$LQ_SLOT"
    result = run(*work(server, "-j3", "--drain", "--status", script=script))
    assert (result.returncode, set(result.stdout.split())) == (0, {"1", "2", "3"})


def test_a_command_after_a_brief_one_starts_as_the_first_did(server):
    server.ok("POST", "/q", text(numbers(20)))
    Path("job").write_text("[ $(ps -o pgid= $$) = $$ ] && ls /proc/$$/fd/ && echo $LQ_ATTEMPT\n")
    Path("job").chmod(0o755)
    for command in ["./job"], ["sh", "job"]:
        result = run("lq", "work", "--drain", "--status", f"{server.url}/q", *command)
        assert (result.returncode, result.stdout) == (
            0,
            result.stdout[: len(result.stdout) // 20] * 20,
        )
        server.ok("POST", "/q.done/to/q?n=all")


@pytest.mark.parametrize(
    ("grace", "then", "left"),
    [("1h", "finish", b"q 1\nq.done 1\n"), ("1h", "signal", b"q 2\n"), ("50ms", "wait", b"q 2\n")],
)
def test_term_with_a_grace(server, spawn, grace, then, left):
    server.ok("POST", "/q", b"a\nb")
    worker = spawn(*work(server, "--grace", grace, script=f": >up; {await_file('go')}"))
    wait_for_file("up")
    worker.terminate()
    if then == "finish":
        touch("go")
    elif then == "signal":
        wait_until(lambda: worker.terminate() or worker.poll())
    assert finish(worker).returncode == 143
    assert server.ok("GET", "/") == left


def test_a_bare_queue_is_on_the_server_of_lq_url(server):
    server.ok("POST", "/a%20b", b"x")
    result = run("lq", "work", "--drain", "a b", "echo", env={"LQ_URL": f"{server.url}/\r"})
    assert outcome(result) == (0, "x\n", "")
    assert_complaint(run("lq", "work", "q", "echo"), "lq", "LQ_URL")


def test_drain_on_a_terminal_says_that_a_queue_does_not_exist(server):
    master, slave = os.openpty()
    assert run(*work(server, "--drain", script=":"), stderr=slave).returncode == 0
    os.close(slave)
    shown = b""
    while b"no such queue" not in shown:
        shown += os.read(master, 4096)
    os.close(master)
    assert outcome(run(*work(server, "--drain", script=":"))) == (0, "", "")


def test_adding_in_front_with_a_delay_or_only_what_is_new(lq):
    lq.ok("POST", "/q.done", b"old")
    assert lq.ok("POST", "/q/add?new", b"old\na\nb") == b"2\n"
    assert lq.ok("POST", "/q/add?first=1", b"x\ny") == b"2\n"
    assert lq.ok("POST", "/q/add?delay=1h", b"later") == b"1\n"
    assert lq.ok("GET", "/q?n=3") == b"x\ny\na\n"
    assert lq.ok("POST", "/q/shift?n=all") == b"x\ny\na\nb\n"
    assert contents(lq) == {"q.delayed": [b"later"], "q.done": [b"old"]}
    assert listed(lq, "q") == []


def test_settling_takes_the_next_line_in_the_same_request(lq):
    lq.ok("POST", "/q", b"a")
    assert lq.ok("POST", "/q/work?lease=1h") == b"a\n"
    client = lq.client()
    client.send_request("POST", "/q/settle?to=waiting&attempts=4&lease=1h", b"a")
    reply = client.getresponse()
    assert (reply.read(), reply.headers["LQ-Settled"]) == (b"a\n", "1")
    assert reply.headers["LQ-Attempts"] == "4"
    assert lq.ok("POST", f"/q.running/touch?lease=1h&holder={reply.headers['LQ-Holder']}", b"a")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/q/add?frist", b"frist does not apply"),
        ("/q/add?first&delay=1", b"mutually exclusive"),
        ("/q/add?new=maybe", b"invalid new"),
        ("/q/work", b"needs ?lease"),
        ("/q/settle", b"needs ?to"),
        ("/q/settle?to=over", b"invalid to"),
        ("/q/settle?to=done&delay=1", b"to=waiting"),
        ("/q/settle?to=done&status=256", b"invalid status"),
    ],
)
def test_bad_parameters_change_nothing(server, path, cause):
    reply = server.ask("POST", path, b"a")
    assert (reply.status, cause in reply.body, contents(server)) == (400, True, {})

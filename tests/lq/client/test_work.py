"""lq work, against a real server."""

import json
import os
import signal
import socket
from contextlib import closing
from pathlib import Path

import pytest

from runutils.common.cli import exits
from runutils.lq.client.connection import locate
from tests.support import lq_server
from tests.support.helpers import (
    assert_complaint,
    await_file,
    finish,
    outcome,
    run,
    sh,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.lq_queues import contents, expire, numbers, text
from tests.support.lq_server import Server
from tests.support.terminal import CTRL_C, CTRL_Z, INTERACTIVE_BASH, Terminal, is_gone, is_stopped

# Notes its pid in a file named after its line, and waits to be let go.
HOLD = f'echo $$ >"$0.new"; mv "$0.new" "$0.pid"; echo "$0" >>runs; {await_file("go")}'


@pytest.fixture
def server(spawn):
    return Server(spawn, "--data", "queues.db")


@pytest.fixture
def bash(isolation):
    with closing(Terminal(*INTERACTIVE_BASH)) as terminal:
        terminal.prompt()
        yield terminal


def work(server, *options, script=HOLD):
    return lq_server.work(server, *options, script=script)


def drain(server, *command, **options):
    return run("lq", "work", "--drain", f"{server.url}/q", *command, **options)


def pid_of(line):
    wait_for_file(f"{line}.pid")
    return int(Path(f"{line}.pid").read_text())


def assert_one_failure(result, cause):
    complaint, closing = result.stderr.splitlines()
    assert (result.returncode, cause in complaint, "1 line failed" in closing) == (1, True, True)


def runs():
    return sorted(Path("runs").read_text().split())


def test_the_status_sends_a_line_to_done_or_failed(server):
    server.ok("POST", "/q", b"true\nexit 3\nkill -9 $$\ncat\nexit 126")
    closing = f"lq: 3 lines failed; see: lq list --long {server.url}/q.failed\n"
    assert outcome(drain(server, "sh", "-c", input="not for commands")) == (1, "", closing)
    assert contents(server) == {
        "q.done": [b"true", b"cat"],
        "q.failed": [b"exit 3", b"kill -9 $$", b"exit 126"],
    }


def errors(server, queue="q.failed"):
    return [entry["error"] for entry in json.loads(server.ok("GET", f"/{queue}/json"))]


def test_a_failed_line_keeps_the_end_of_its_stderr(server):
    server.ok("POST", "/q", b"0\n22")
    noise = "é" * 100_000 + "\nerror 404\n"
    Path("noise").write_text(noise)
    result = drain(server, "sh", "-c", "cat noise >&2; echo out; exit $0")
    assert (result.stdout, result.stderr.startswith(2 * noise)) == ("out\nout\n", True)
    assert errors(server) == [noise.encode()[-1024:].decode(errors="ignore")]
    assert errors(server, "q.done") == [None]
    table = run("lq", "list", "--long", f"{server.url}/q.failed").stdout
    assert table.split()[-3:] == ["error", "404", "22"]


def test_a_daemon_lives_and_holds_up_no_line(server, spawn):
    server.ok("POST", "/q", b"a\nb")
    script = f"({await_file('go')}; echo late $0 >&2) >/dev/null & echo early $0 >&2; exit 3"
    worker = spawn(*work(server, "--drain", script=script), env={"RUNUTILS_LINGER": "1h"})
    assert worker.wait() == 1
    assert errors(server) == ["early a\n", "early b\n"]
    touch("go")
    assert sorted(worker.stderr.read().splitlines()[-2:]) == [b"late a", b"late b"]


def test_a_stalled_stderr_holds_up_no_other_line_and_loses_nothing(server, spawn):
    server.ok("POST", "/q", b"100000\n0\n00")
    worker = spawn(*work(server, "-j2", "--drain", script="head -c $0 /dev/zero >&2"))
    wait_until(lambda: server.ok("GET", "/q.done", b"00"))
    assert outcome(finish(worker)) == (0, "", "\0" * 100_000)


def test_drain_fails_if_the_server_lost_its_queues(spawn):
    server = Server(spawn, "--memory")
    server.ok("POST", "/q", b"a\nb")
    worker = spawn(*work(server, "--drain", "--lease=1h"))
    pid_of("a")
    server.kill()
    server.start()
    touch("go")
    result = finish(worker)
    assert (result.returncode, "without its queues" in result.stderr) == (125, True)


def test_the_line_replaces_every_pair_of_braces(server):
    server.ok("POST", "/q", b"a {} b")
    assert drain(server, "printf", "%s|", "<{}{}>", "{}", "z").stdout == "<a {} ba {} b>|a {} b|z|"


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_lines_are_text(server, locale):
    lines = [b"$(touch x); '\"*", b" a  b ", b"-n", b"\xef\xbb\xbfbom", b"cr\r", b"\r", b"\xff\xe9"]
    server.ok("POST", "/q", b"\r\n".join([b"", *lines, b""]))
    result = drain(server, "printf", "--", r"%s\n", env={"LC_ALL": locale})
    assert (os.fsencode(result.stdout), result.stderr) == (text(lines), "")
    assert contents(server) == {"q.done": lines}


def test_a_line_becomes_neither_code_nor_an_option(server):
    server.ok("POST", "/q", b"-n\nin/a; touch ran.c")
    result = drain(server, "sh", "-c", 'echo "$0" {/.}', "{//}")
    assert result.stdout == ". -n\nin a; touch ran\n"
    server.ok("POST", "/q", b"-x\ny")
    result = drain(server, "touch")
    assert "would be read as an option: '-x'" in result.stderr
    assert (contents(server)["q.failed"], os.path.exists("y")) == ([b"-x"], True)


def test_an_odd_name_and_options_after_the_url(server):
    server.ok("POST", "/a%20%2F%3F%FF", b"x")
    url = f"127.0.0.1:{server.port}/a %2F%3F%FF/"
    result = run("lq", "work", "-v", url, "--drain", "--tries=2", "--", "echo")
    assert result.stdout == "x\n"
    assert "lq: done: 'x'\n" in result.stderr
    assert server.ok("GET", "/") == b"a /?\xff.done 1\n"


def test_a_line_too_long_for_exec_fails_alone(server):
    long = b"x" * 1024 * 1024
    server.ok("POST", "/q", text([long, b"short"]))
    result = drain(server, "echo")
    assert_one_failure(result, "too long")
    assert contents(server) == {"q.done": [b"short"], "q.failed": [long]}


def test_a_line_that_names_no_program_fails_alone(server):
    server.ok("POST", "/q", b"no-such-command\ntrue")
    assert_one_failure(drain(server, "{}"), "not found")
    assert "not found" in errors(server)[0]
    assert contents(server) == {"q.done": [b"true"], "q.failed": [b"no-such-command"]}


@pytest.mark.parametrize(
    ("command", "cure", "status"),
    [
        (["echo", "{}", "{%}"], "$LQ_SLOT", 125),
        (["sh", "-c", "echo {} >out{#}"], "$$", 125),
        (["find", "{}", "-exec", "echo", "{}", ";"], "-I @", 125),
        (["echo {} | cat"], "sh -c", 127),
    ],
)
def test_a_command_that_cannot_work_takes_no_line(server, command, cure, status):
    server.ok("POST", "/q", b"x")
    assert_complaint(drain(server, *command), "lq", cure, status=status)
    assert server.ok("GET", "/") == b"q 1\n"


def test_a_line_that_would_be_parsed_again_fails_alone(server):
    server.ok("POST", "/q", b"x;touch ran\nplain")
    assert_one_failure(drain(server, "sh", "-c", 'sh -c ": {}"'), "parsed again")
    assert contents(server) == {"q.done": [b"plain"], "q.failed": [b"x;touch ran"]}


def test_a_broken_command_fails_no_line(server):
    Path("job").write_text("#!/no/such/interpreter\n")
    Path("job").chmod(0o755)
    server.ok("POST", "/q", text(numbers(5)))
    assert_complaint(drain(server, "-j3", "./job"), "lq", "no such interpreter", status=126)
    assert server.ok("GET", "/") == b"q 5\n"


def test_a_reader_that_left_fails_no_line(server):
    server.ok("POST", "/q", text(numbers(5)))
    result = sh('lq work --drain "$1/q" yes | head -1; echo $PIPESTATUS', server.url)
    assert outcome(result) == (0, "0\n141\n", "")
    assert server.ok("GET", "/") == b"q 5\n"


def test_jobs_bounds_the_commands_and_the_leases(server, spawn):
    server.ok("POST", "/q", text(numbers(5)))
    worker = spawn(*work(server, "-j3", "--drain"))
    assert not any(is_gone(pid_of(line)) for line in range(3))
    assert server.ok("GET", "/") == b"q 2\nq.running 3\n"
    touch("go")
    assert outcome(finish(worker)) == (0, "", "")
    assert server.ok("GET", "/") == b"q.done 5\n"


def test_workers_share_a_queue(server, spawn):
    server.ok("POST", "/q", text(numbers(90)))
    workers = [spawn(*work(server, "-j4", "--drain", script="echo $0")) for _ in range(3)]
    printed = "".join(finish(worker).stdout for worker in workers)
    assert sorted(printed.encode().split(), key=int) == numbers(90)
    assert server.ok("GET", "/") == b"q.done 90\n"


def test_without_drain_it_waits_for_more(server, spawn):
    worker = spawn(*work(server, script="echo $0"))
    for line in (b"a\n", b"b\n"):
        server.ok("POST", "/q", line)
        assert worker.stdout.readline() == line
        wait_until(lambda line=line: server.ok("GET", "/q.done", line))
    worker.terminate()
    assert outcome(finish(worker)) == (143, "", "")


def test_drain_waits_for_the_lines_of_others(server, spawn):
    server.ok("POST", "/q", b"theirs\nours")
    server.ok("POST", "/q/to/q.running?lease=1h")
    worker = spawn(*work(server, "--drain", script="echo $0"))
    wait_until(lambda: server.ok("GET", "/q.done"))
    expire(server, "q.running", b"theirs")
    assert outcome(finish(worker)) == (0, "ours\ntheirs\n", "")


def test_leases_are_renewed(server, spawn):
    server.ok("POST", "/q", b"x")
    worker = spawn(*work(server, "--drain", "--lease=2s"))
    pid_of("x")
    assert server.ok("POST", "/q/shift?wait=2.5s") == b""
    touch("go")
    assert outcome(finish(worker)) == (0, "", "")
    assert contents(server) == {"q.done": [b"x"]}


def test_a_lost_lease_is_reported(server, spawn):
    server.ok("POST", "/q", b"x")
    worker = spawn(*work(server, "--drain"))
    pid_of("x")
    server.ok("DELETE", "/q.running")
    touch("go")
    assert_complaint(finish(worker), "lq", "no longer ours", status=0)
    assert contents(server) == {}


def lose_lease(server, worker):
    """Leave the worker stopped, and its line back in the queue."""
    worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: is_stopped(worker.pid))
    wait_until(lambda: server.ok("GET", "/q"))


def test_a_command_is_ended_when_another_holder_has_its_line(server, spawn):
    server.ok("POST", "/q", b"x")
    worker = spawn(*work(server, "--lease=2s", script=f"exec 2>&-; {HOLD}"))
    pid = pid_of("x")
    lose_lease(server, worker)
    server.ok("POST", "/q/to/q.running?lease=1h")
    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: is_gone(pid))
    worker.terminate()
    assert_complaint(finish(worker), "lq", "another holder has taken it", status=143)
    assert contents(server) == {"q.running": [b"x"]}


def test_a_late_worker_does_not_settle_the_next_holders_line(server, spawn):
    server.ok("POST", "/q", b"x")
    worker = spawn(*work(server, "--lease=1h"))
    pid_of("x")
    expire(server, "q.running", b"x")
    server.ok("POST", "/q/to/q.running?lease=1h")
    touch("go")
    assert b"no longer ours" in worker.stderr.readline()
    assert contents(server) == {"q.running": [b"x"]}


def test_a_lost_line_that_nobody_took_is_leased_again(server, spawn):
    server.ok("POST", "/q", b"x")
    worker = spawn(*work(server, "--drain", "--lease=2s"))
    pid_of("x")
    lose_lease(server, worker)
    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: server.ok("GET", "/q.running"))
    touch("go")
    assert outcome(finish(worker)) == (0, "", "")
    assert (runs(), contents(server)) == (["x"], {"q.done": [b"x"]})


def test_the_line_of_a_killed_worker_returns_until_its_tries_are_spent(server):
    server.ok("POST", "/q", b"x")
    for home in ("q", "q.failed"):
        result = run(*work(server, "--lease=1h", "--tries=2", script="kill -9 $PPID"))
        assert result.returncode == -signal.SIGKILL
        expire(server, "q.running", b"x")
        assert contents(server) == {home: [b"x"]}


def test_the_token_is_sent(spawn):
    server = Server(spawn, env={"LQ_TOKEN": "secret"})
    Path("token").write_text("secret\n")
    assert_complaint(drain(server, "echo"), "lq", "LQ_TOKEN")
    assert_complaint(drain(server, "echo", env={"LQ_TOKEN": "wrong"}), "lq", "401")
    for options, token in [((), "secret"), (("--token-file", "token"), "wrong")]:
        server.ok("POST", "/q", b"x", {"Authorization": "Bearer secret"})
        assert outcome(drain(server, *options, "echo", env={"LQ_TOKEN": token})) == (0, "x\n", "")


def test_a_server_that_never_answered_is_given_up():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = run("lq", "work", f"127.0.0.1:{unheard.getsockname()[1]}/q", "true")
    assert_complaint(result, "lq", "Connection refused")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_of_the_server_is_ridden_out(server, spawn, number):
    server.ok("POST", "/q", b"a\nb")
    worker = spawn(*work(server, "--drain", "--lease=1h"))
    pid_of("a")
    server.stop(number)
    touch("go")
    assert b"still trying" in worker.stderr.readline()
    server.start()
    assert outcome(finish(worker)) == (0, "", "")
    assert runs() == ["a", "b"]
    assert contents(server) == {"q.done": [b"a", b"b"]}


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGINT, -2)]
)
def test_a_signal_gives_the_lines_back(server, spawn, number, status):
    server.ok("POST", "/q", b"a\nb")
    worker = spawn(*work(server, "-j3", script=f"trap 'echo heard; exit 0' {number:d}; {HOLD}"))
    pids = pid_of("a"), pid_of("b")
    worker.send_signal(number)
    result = finish(worker)
    assert (result.returncode, result.stdout, result.stderr.count("heard\n")) == (status, "", 2)
    assert all(map(is_gone, pids))
    assert server.ok("GET", "/") == b"q 2\n"


def test_kill_reaches_a_descendant_that_term_orphaned(server, spawn):
    server.ok("POST", "/q", b"x")
    worker = spawn(*work(server, script=f"setsid sh -c '{HOLD}' $0 & wait"))
    pid = pid_of("x")
    worker.terminate()
    assert outcome(finish(worker)) == (143, "", "")
    assert is_gone(pid)
    assert contents(server) == {"q": [b"x"]}


def test_term_ends_it_while_the_server_is_away(server, spawn):
    server.ok("POST", "/q", b"x")
    worker = spawn(*work(server))
    pid_of("x")
    server.kill()
    worker.terminate()
    assert_complaint(finish(worker), "lq", "when their leases expire", status=143)


def test_a_terminal_shows_live_counts_below_the_output(server, bash):
    server.ok("POST", "/q", b"a\nb\nc")
    script = f'{HOLD}; echo "line $0"; [ $0 != b ]'
    bash.type(f"lq work --drain {server.url}/q sh -c '{script}'")
    bash.expect("2 waiting, 1 running, 0 done, 0 failed")
    touch("go")
    for line in "abc":
        bash.expect(f"\r\x1b[Jline {line}\r\n")
    bash.expect("0 waiting, 0 running, 2 done, 1 failed\r\n")
    assert bash.status() == 1


def test_a_terminal_costs_no_descriptor_for_each_line(server, bash):
    server.ok("POST", "/q", text(numbers(50)))
    shown = bash.run(f"(ulimit -n 40; lq work --drain {server.url}/q echo)")
    assert "50 done" in shown


def test_no_counts_are_drawn_from_the_background(server, bash):
    server.ok("POST", "/q", b"x")
    bash.type(f"lq work --drain {server.url}/q echo & wait; echo over")
    shown = bash.expect("over")
    assert "x\r\n" in shown
    assert "\x1b[K" not in shown


@pytest.mark.parametrize("first", [":", "read -r _ </dev/tty"], ids=["plain", "holds the terminal"])
def test_ctrl_c_gives_the_lines_back(server, bash, first):
    server.ok("POST", "/q", b"a\nb")
    bash.type(f"lq work -j2 {server.url}/q sh -c '[ $0 = b ] || {first}; {HOLD}'")
    pid_of("b")
    if first != ":":
        bash.type("an answer")
    pids = pid_of("a"), pid_of("b")
    bash.press(CTRL_C)
    bash.expect("2 waiting, 0 running, 0 done, 0 failed\r\n")
    assert bash.status() == 130
    assert all(map(is_gone, pids))


def test_ctrl_z_stops_every_command_and_fg_resumes_them(server, bash):
    server.ok("POST", "/q", b"a\nb")
    # Blocked in one process: a shell stopped in the middle of a vfork never shows as stopped.
    os.mkfifo("gate")
    script = "echo $$ >$0.new; mv $0.new $0.pid; exec cat gate"
    bash.type(f"lq work -j2 --drain {server.url}/q sh -c '{script}'")
    with open("gate", "wb"):
        pids = pid_of("a"), pid_of("b")
        wait_until(lambda: all(os.path.exists(f"/proc/{pid}/fd/3") for pid in pids))
        bash.press(CTRL_Z)
        bash.expect("Stopped")
        bash.prompt()
        wait_until(lambda: all(map(is_stopped, pids)))
        bash.type("fg")
    bash.expect("2 done")
    assert bash.status() == 0


@pytest.mark.parametrize("url", ["8080/q", "http:/localhost:8080/q"])
def test_a_slip_in_the_url_is_not_taken_for_a_host(url):
    with pytest.raises(exits.Failure, match="invalid URL"):
        locate(url, b"")

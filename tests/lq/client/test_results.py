"""What a worker writes to a stdout that is a result."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.helpers import (
    assert_complaint,
    await_file,
    blocks,
    finish,
    outcome,
    run,
    sh,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.lq_server import Server

FLAKY = "test $LQ_ATTEMPT = 2 || { printf half; exit 1; }; echo whole"
RETRYING = ("--drain", "--retries", "1", "--retry-delay", "0")


@pytest.fixture
def server(spawn):
    server = Server(spawn, "--memory")
    os.environ["LQ_URL"] = server.url
    return server


def add(*lines):
    assert run("lq", "add", "q", *lines).returncode == 0


def work(*options, script):
    return "lq", "work", *options, "q", "--", "sh", "-c", script


def sizes(server):
    return server.ok("GET", "/").decode()


@pytest.mark.parametrize("system", [None, "bsd"])
def test_the_output_of_each_line_is_one_block(spawn, imitate, system):
    os.environ["LQ_URL"] = Server(spawn, "--memory", "--no-auth").url
    if system:
        imitate(system)
    add("a", "b")
    both = f"{await_file('a')}; {await_file('b')}"
    script = f"echo $0; : >$0; {both}; yes $0 | head -n 2500000"
    result = run(*work("-j", "2", "--drain", script=script))
    assert blocks(result.stdout.splitlines()) == [("a", 2_500_001), ("b", 2_500_001)]


def test_a_retried_attempt_goes_to_stderr_and_the_last_to_stdout(server):
    add("a")
    assert outcome(run(*work(*RETRYING, script=FLAKY))) == (0, "whole\n", "half")
    add("b")
    assert run(*work(*RETRYING, script="echo $LQ_ATTEMPT; false")).stdout == "2\n"


def test_a_retried_attempts_binary_output_is_only_counted(server):
    add("a")
    result = run(*work(*RETRYING, script="printf 'a\\0b'; test $LQ_ATTEMPT = 2"))
    assert result.stdout == "a\0b"
    assert_complaint(result, "lq", "binary stdout (3 bytes)", 0)


@pytest.mark.parametrize(
    "line", ["lq work -j 2 --stream q --", "exec 2>&1; lq work -j 2 q --", "lq work q --"]
)
def test_a_log_or_a_single_command_stays_live(server, spawn, line):
    add("a")
    worker = spawn("sh", "-c", f"{line.replace('lq', 'exec lq')} sh -c 'echo live; sleep 600'")
    assert worker.stdout.readline() == b"live\n"
    worker.terminate()
    finish(worker)


def test_a_wrapper_around_the_worker_says_what_its_stdout_is(server):
    add("a")
    result = run("prefix", "-p", "", "-d", "", *work(*RETRYING, script=FLAKY))
    assert outcome(result) == (0, "halfwhole\n", "")


def test_a_line_is_not_done_until_its_output_is_written(server, spawn):
    add("a")
    worker = spawn(*work("-j", "2", script="head -c 5M /dev/zero"))
    assert worker.stdout.read(1) == b"\0"
    assert sizes(server) == "q.running 1\n"
    assert len(worker.stdout.read(5 * 2**20 - 1)) == 5 * 2**20 - 1
    wait_until(lambda: sizes(server) == "q.done 1\n")


def test_term_ends_a_worker_whose_reader_has_stalled_and_the_line_goes_back(server, spawn):
    add("a")
    worker = spawn(*work("-j", "2", script="head -c 5M /dev/zero"))
    worker.stdout.read(1)
    worker.terminate()
    assert (worker.wait(45), sizes(server)) == (128 + signal.SIGTERM, "q 1\n")


def test_the_output_of_a_line_that_is_given_back_is_no_result(server, spawn):
    add("a")
    worker = spawn(*work("-j", "2", script="echo half; : >up; sleep 600"))
    wait_for_file("up")
    worker.terminate()
    assert outcome(finish(worker)) == (143, "", "half\n")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("lq work -j 2 --drain q echo >/dev/full", 125),
        ("TMPDIR=missing lq work -j 2 --drain q -- sh -c 'head -c 5M /dev/zero; true' >out", 125),
        ("lq work -j 2 --drain q -- sh -c 'head -c 5M /dev/zero' | head -c 1", 141),
    ],
)
def test_a_line_whose_output_is_lost_is_not_done(server, line, status):
    add("a")
    assert (sh(f"set -o pipefail; {line}").returncode, sizes(server)) == (status, "q 1\n")


def test_a_daemon_is_not_waited_for_and_can_go_on_writing(server):
    add("a")
    script = f"echo first; ({await_file('go')}; echo late) 2>&- &"
    with open("out", "w") as out:
        assert run(*work("-j", "2", "--drain", script=script), stdout=out).returncode == 0
    touch("go")
    wait_until(lambda: Path("out").read_text() == "first\nlate\n")


def test_a_terminal_hears_why_no_output_comes_and_the_command_still_gets_a_pipe(server, spawn):
    add("a")
    master, slave = os.openpty()
    script = f"[ -t 2 -a -p /dev/stdout ] && echo pipe; {await_file('go')}"
    worker, said = spawn(*work("-j", "2", "--drain", script=script), stderr=slave), b""
    while b"holding stdout" not in said:
        said += os.read(master, 4096)
    touch("go")
    assert finish(worker).stdout == "pipe\n"
    os.close(master)
    os.close(slave)

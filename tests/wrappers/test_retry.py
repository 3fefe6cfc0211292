import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest

from runutils.retry.main import TOOL, Attempt, Settings
from tests.support.helpers import TIMEOUT, await_file, finish, outcome, run, sh, times_run, touch
from tests.support.terminal import Terminal

# A busy machine may not get a command ready in time for the first of these.
TIMEOUTS = ("400ms", "2s", "8s")
IDLE = "while :; do sleep 0.02; done"


@pytest.mark.parametrize(
    ("options", "script", "status", "output"),
    [
        ("", "echo up; exec sleep 600", 143, "up\n"),
        ("", "trap '' TERM; echo up; exec sleep 600", 137, "up\n"),
        ("", f"trap 'echo bye; exit 0' TERM; {IDLE}", 124, "bye\n"),
        ("", f"trap 'exit 5' TERM; {IDLE}", 5, ""),
        ("-s usr1", "exec sleep 600", 128 + signal.SIGUSR1, ""),
        ("-s HUP,TERM", f"trap 'echo hup' HUP; {IDLE}", 143, "hup\n"),
        ("-s 1 --signal SIGTERM", f"trap 'echo hup' HUP; {IDLE}", 143, "hup\n"),
        ("-s HUP", f"trap 'echo hup' HUP; {IDLE}", 137, "hup\n"),
        ("", "echo up; kill -STOP $$", 143, "up\n"),
        ("", "(trap '' TERM; echo up; exec sleep 600) & wait", 143, "up\n"),
    ],
)
def test_timeout_walks_the_signals(options, script, status, output):
    for timeout in TIMEOUTS:
        result = run("retry", "-n1", "-t", timeout, *options.split(), "sh", "-c", script)
        if (result.returncode, result.stdout) == (status, output):
            break
    assert (result.returncode, result.stdout) == (status, output)


def test_attempt_that_timed_out_is_retried():
    script = "[ $RETRY_ATTEMPT = 1 ] && exec sleep 600; echo done"
    result = run("retry", "-v", "-d0", "-t", "500ms", "sh", "-c", script)
    assert result.returncode == 0
    assert "attempt 1 exit 143" in result.stderr
    assert result.stdout.endswith("done\n")


def test_total_timeout_ends_unlimited_attempts():
    start = time.monotonic()
    assert run("retry", "-T", "500ms", "-d", "10ms", "false").returncode == 124
    assert time.monotonic() - start >= 0.5


def test_delays_are_slept():
    start = time.monotonic()
    assert run("retry", "-n3", "-d", "200ms", "-b", "2", "false").returncode == 1
    assert time.monotonic() - start >= 0.6


def test_jitter_varies_the_capped_delay_either_way():
    log = run("retry", "-v", "-n41", "-d", "1h", "-m", "10ms", "-j", "0.5", "false").stderr
    delays = [float(delay) for delay in re.findall(r"sleeping ([\d.]+)ms", log)]
    assert len(delays) == 40
    assert 5 <= min(delays) < 10 < max(delays) <= 15


@pytest.mark.parametrize(
    ("options", "second_delay"),
    [("-d 1ms -b 60000", "30s"), ("-d 1ms -b 60000 -m 0", "1m0s")],
)
def test_default_cap_and_no_cap(spawn, options, second_delay):
    retry = spawn("retry", "-v", *options.split(), "false")
    line = next(line for line in retry.stderr if b"attempt 2 exit" in line)
    assert line.decode().endswith(f"sleeping {second_delay}\n")


def test_default_cap_does_not_shorten_a_long_delay(spawn):
    retry = spawn("retry", "-v", "-d", "5m", "false")
    assert next(line for line in retry.stderr if b"sleeping" in line).endswith(b" 5m0s\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_signal_ends_the_loop_during_a_delay(spawn, number, status):
    retry = spawn("retry", "-v", "-d", "1h", "sh", "-c", "echo >>runs; false")
    next(line for line in retry.stderr if b"sleeping" in line)
    retry.send_signal(number)
    assert finish(retry).returncode in {status, -number}
    assert times_run() == 1


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT"])
def test_signal_ends_the_loop_even_if_the_command_handles_it(spawn, name):
    script = f"ulimit -c 0; trap 'exit 5' {name}; echo >>runs; echo up; {IDLE}"
    retry = spawn("retry", "--stream", "-n3", "-d0", "sh", "-c", script)
    assert retry.stdout.readline() == b"up\n"
    retry.send_signal(signal.Signals[f"SIG{name}"])
    assert finish(retry).returncode == 5
    assert times_run() == 1


@pytest.mark.parametrize(
    "options", [["--stream"], ["--stream", "--match", "x"], ["-n1"], ["-c0", "-n2"]]
)
def test_output_streams(spawn, options):
    retry = spawn("retry", *options, "sh", "-c", f"echo early; {await_file('go')}")
    assert retry.stdout.readline() == b"early\n"
    touch("go")
    assert outcome(finish(retry)) == (0, "early\n" * ("-c0" in options), "")


def test_loop_ends_when_the_reader_has_gone():
    script = "trap '' PIPE; yes 2>/dev/null; exit 3"
    result = sh('set -o pipefail; retry --stream -d0 sh -c "$1" | head -n 1', script)
    assert outcome(result) == (3, "y\n", "")


def test_idle_pipe_delays_neither_start_nor_end(spawn):
    retry = spawn(
        "retry", "--stream", "-n2", "-d0", "sh", "-c", "echo ran; false", stdin=subprocess.PIPE
    )
    assert retry.wait(TIMEOUT) == 1
    assert retry.stdout.read() == b"ran\nran\n"


def test_later_attempt_gets_recorded_input_and_then_live_input(spawn):
    script = "[ $RETRY_ATTEMPT = 2 ] && exec cat; read -r _; false"
    retry = spawn("retry", "--stream", "-d0", "sh", "-c", script, stdin=subprocess.PIPE)
    os.write(retry.stdin.fileno(), b"early\n")
    assert retry.stdout.readline() == b"early\n"
    assert outcome(finish(retry, "late\n")) == (0, "late\n", "")


def test_large_input_is_replayed_in_flat_memory():
    source = "head -c 100000000 /dev/zero"
    result = sh(f"ulimit -d 32768; {source} | retry --stream -n2 -d0 sh -c 'wc -c; false'")
    assert outcome(result) == (1, "100000000\n" * 2, "")


def test_endless_input_is_taken_no_faster_than_it_is_read():
    sh("ulimit -f 16384; yes | retry sh -c 'sleep 0.5; head -n 1' >out 2>&1")
    assert Path("out").read_text() == "y\n"


def test_match_spans_separate_writes(spawn):
    script = f"printf bu; {await_file('go')}; echo sy; false"
    retry = spawn("retry", "--stream", "-n2", "-d0", "--match", "busy", "sh", "-c", script)
    assert os.read(retry.stdout.fileno(), 2) == b"bu"
    touch("go")
    assert outcome(finish(retry)) == (1, "sy\nbusy\n", "")


def test_match_of_many_lines_is_found_in_long_output():
    # Each block is 60 KB. Output is searched about 1 MiB at a time, which cuts one of these five.
    blocks = [f"begin {number}\n" + "filler\n" * 8500 + "end\n" for number in range(1, 26)]
    Path("log").write_text("".join(blocks))
    for number in range(17, 22):
        pattern = rf"^begin {number}\n(filler\n)+end$"
        command = "sh", "-c", "echo >>runs; cat log; false"
        run("retry", "-n2", "-d0", "--match", pattern, *command)
    assert times_run() == 10


@pytest.mark.parametrize(("stdout", "stderr"), [("3ms", "7ms"), ("7ms", "3ms")])
def test_longer_request_of_the_two_streams_counts(stdout, stderr):
    script = f"echo after {stdout}; echo after {stderr} >&2; false"
    result = run("retry", "-v", "-n2", "-d0", "--delay-from", "after (.+)", "sh", "-c", script)
    assert "sleeping 7ms" in result.stderr


def test_socket_is_replayed_and_keeps_what_is_not_read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"one\ntwo\n")
        script = "read -r line; echo $line; test $RETRY_ATTEMPT = 2"
        result = run("retry", "-d0", "sh", "-c", script, stdin=theirs)
        assert outcome(result) == (0, "one\n", "one\n")
        assert theirs.recv(100, socket.MSG_DONTWAIT) == b"two\n"


def test_output_past_the_limit_is_passed_on_and_not_retried():
    size = 2**30 + 1
    result = sh(f"set -o pipefail; retry -d0 sh -c 'head -c {size} /dev/zero; exit 3' | wc -c")
    assert (result.returncode, result.stdout) == (3, f"{size}\n")
    assert result.stderr.startswith("retry: not retrying, as attempt 1's stdout was passed on")


def test_terminal_is_told_of_a_long_hold():
    script = f"echo held; {await_file('go')}"
    terminal = Terminal("sh", "-c", 'retry sh -c "$0" >out; echo ended', script)
    try:
        terminal.expect("--stream")
        assert Path("out").read_text() == ""
        touch("go")
        assert "retry" not in terminal.expect("ended")
    finally:
        terminal.close()
    assert Path("out").read_text() == "held\n"


def test_leftover_of_each_attempt_writes_where_that_attempt_went():
    script = f"({await_file('go')}; echo late$RETRY_ATTEMPT) & test $RETRY_ATTEMPT = 2"
    result = sh('RUNUTILS_LINGER=0 retry -d0 sh -c "$1"; touch go', script)
    assert outcome(result) == (0, "late2\n", "late1\n")


def test_reader_that_leaves_ends_a_held_attempt():
    result = sh("retry -d0 sh -c 'echo >>runs; while echo y; do sleep 0.02; done' | true")
    assert (result.returncode, times_run()) == (0, 1)


@pytest.mark.parametrize(("timeout", "grace"), [(4, 2), (10, 5), (3600, 5)])
def test_kill_follows_after_half_the_timeout_and_5s_at_most(timeout, grace):
    child = mock.Mock()
    Attempt(Settings(TOOL.parse(["true"])[1]), 1).terminate(child, timeout)
    child.terminate.assert_called_once_with([signal.SIGTERM, signal.SIGKILL], grace)


def test_giving_up_between_attempts_says_so():
    for timeout in TIMEOUTS:
        result = run("retry", "-T", timeout, "-d", "1h", "false")
        if "status" in result.stderr:
            break
    said = f"timed out after {timeout} in all; giving up after attempt 1 ended with status 1"
    assert outcome(result) == (124, "", f"retry: {said}\n")


@pytest.mark.parametrize("size", [3, 5_000_000])
def test_binary_output_of_a_failed_attempt_is_only_counted(size):
    script = (
        f"[ $RETRY_ATTEMPT = 2 ] && exec printf 'a\\0'; yes | head -c {size}; printf '\\0'; false"
    )
    said = f"retry: dropped attempt 1's binary stdout ({size + 1} bytes)\n"
    assert outcome(run("retry", "-d0", "sh", "-c", script)) == (0, "a\0", said)

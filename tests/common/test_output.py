"""How every wrapper that handles output treats its bytes, its reader and its pipe."""

import os
import random
import select
import shlex
import time
from pathlib import Path

import pytest

from runutils.common import suite
from tests.support.helpers import (
    assert_complaint,
    await_file,
    digest,
    finish,
    outcome,
    run,
    seq,
    sh,
    touch,
    wait_for_file,
    wait_until,
)

PREFIX = "prefix -p '' -d ''"
STREAMING = ["memoize", "retry -n2 --stream --match x", PREFIX]
HOLDING = ["spew", "memoize -b", "retry -n2 -O -c 99"]
RELAYING = [*STREAMING, *HOLDING, "watchdog -i 1h", "runlog"]
every_wrapper = pytest.mark.parametrize("wrapper", STREAMING + HOLDING)
every_relay = pytest.mark.parametrize("wrapper", [*RELAYING, "watchdog -i 1h --pty"])


@every_wrapper
def test_bytes_pass_unchanged(wrapper):
    data = random.Random(0).randbytes(9_000_000) + b"\r\n\0no newline"
    Path("data").write_bytes(data)
    expected = digest(data + b"\n" if wrapper == PREFIX else data)
    # The second round is a hit for memoize.
    for redirection in "| cat >out", ">out":
        assert outcome(sh(f"{wrapper} cat data {redirection}")) == (0, "", "")
        assert digest(Path("out").read_bytes()) == expected


@every_wrapper
def test_large_output_is_appended_to_a_file(wrapper):
    sh(f"for _ in 1 2; do {wrapper} seq 900000 >>out; done")
    assert digest(Path("out").read_bytes()) == digest(seq(900000) * 2)


@every_wrapper
def test_a_100_mb_line_passes_in_32_mb_of_memory(wrapper):
    result = sh(f"ulimit -d 32768; {wrapper} head -c 100000000 /dev/zero | wc -c")
    assert outcome(result) == (0, f"{100000000 + (wrapper == PREFIX)}\n", "")


@every_wrapper
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "non-blocking"])
def test_slow_reader_gets_everything(spawn, wrapper, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    process = spawn(*shlex.split(wrapper), "seq", "900000", stdout=writer)
    wait_until(lambda: not select.select([], [writer], [], 0)[1])
    assert os.get_blocking(writer) == blocking
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert digest(pipe.read()) == digest(seq(900000))
    assert outcome(finish(process)) == (0, "", "")


@pytest.mark.parametrize("wrapper", STREAMING)
def test_reader_that_outwaits_the_quiet_time_gets_everything(spawn, wrapper):
    process = spawn(*shlex.split(wrapper), "seq", "20000")
    select.select([process.stdout], [], [])
    time.sleep(1.5)
    result = finish(process)
    assert (result.returncode, digest(result.stdout), result.stderr) == (0, digest(seq(20000)), "")


@pytest.mark.parametrize("wrapper", [*STREAMING, "retry --stream"])
def test_command_meets_a_closed_pipe_when_the_reader_leaves(wrapper):
    assert outcome(sh(f"set -o pipefail; {wrapper} yes | head -n 1")) == (141, "y\n", "")


@pytest.mark.parametrize("wrapper", HOLDING)
def test_reader_that_leaves_held_output_is_no_error(wrapper):
    assert outcome(sh(f"set -o pipefail; {wrapper} seq 900000 | head -n 1")) == (0, "1\n", "")


@every_wrapper
@pytest.mark.parametrize("lines", [1, 900000])
def test_full_disk_is_one_line_and_125(wrapper, lines):
    result = sh(f"{wrapper} seq {lines} >/dev/full")
    assert_complaint(result, wrapper.split()[0], "No space left")


def test_full_disk_on_a_cache_hit():
    assert_complaint(sh("memoize seq 3 && memoize seq 3 >/dev/full"), "memoize", "No space left")


@pytest.mark.parametrize("tool", suite.COMMANDS)
def test_full_disk_under_help(tool):
    assert_complaint(sh(f"{tool} --help >/dev/full"), tool, "No space left")


@every_relay
def test_a_daemon_outlives_the_wrapper_and_its_output_arrives(wrapper):
    daemon = f"{await_file('go')}; echo later; echo more; : >alive"
    result = sh(f"""{wrapper} sh -c 'setsid sh -c "$0" 2>&- & echo hi' "$1" >out""", daemon)
    assert (outcome(result), Path("out").read_text()) == ((0, "", ""), "hi\n")
    touch("go")
    wait_for_file("alive")
    wait_until(lambda: Path("out").read_text() == "hi\nlater\nmore\n")


@every_relay
def test_a_daemon_that_keeps_writing_neither_holds_the_wrapper_nor_loses_a_line(wrapper):
    daemon = "n=0; until [ -e go ]; do echo $((n += 1)); sleep .01; done; echo $n >n; mv n last"
    assert outcome(sh(f"""{wrapper} sh -c '(eval "$0") 2>&- &' "$1" >out""", daemon)) == (0, "", "")
    touch("go")
    wait_for_file("last")
    wait_until(lambda: Path("out").read_text() == seq(int(Path("last").read_text())))


def test_the_relays_of_a_stack_hold_no_lock_and_no_other_stream():
    stack = "once -l k runlog spew memoize retry prefix -p x -d :"
    script = f"setsid sh -c '{await_file('go')}; echo later' 2>&- & echo hi"
    # Reading stderr to its end shows that nothing has kept it open.
    assert outcome(sh(f'{stack} sh -c "$1" >out', script)) == (0, "", "")
    assert outcome(run("once", "-f", "-l", "k", "true")) == (0, "", "")
    touch("go")
    wait_until(lambda: Path("out").read_text() == "x:hi\nx:later\n")


def test_a_line_is_not_split_where_the_relay_takes_over():
    late = "until [ -e go ]; do printf .; sleep .01; done; echo end"
    assert sh(f"""prefix -p x -d : sh -c '({late}) 2>&- &' >out""").returncode == 0
    touch("go")
    wait_until(lambda: Path("out").read_text().endswith("end\n"))
    assert Path("out").read_text().replace(".", "").replace("x:\n", "") == "x:end\n"


def test_what_follows_a_quiet_success_is_dropped_and_its_writer_lives():
    script = f"({await_file('go')}; echo later; echo more; : >alive) &"
    assert outcome(run("spew", "-q", "sh", "-c", script)) == (0, "", "")
    touch("go")
    wait_for_file("alive")


@pytest.mark.parametrize("wrapper", [*RELAYING, "runlog spew prefix"])
@pytest.mark.parametrize(("status", "expected"), [(0, 125), (3, 3)])
def test_a_log_that_cannot_be_written_lets_the_command_finish(wrapper, status, expected):
    script = f"seq 900000 && : >finished; exit {status}"
    assert sh(f'{wrapper} sh -c "$1" >/dev/full 2>&1', script).returncode == expected
    assert os.path.exists("finished")


def test_a_log_that_cannot_be_written_is_reported_once():
    result = sh("runlog sh -c 'seq 900000 >&2; : >finished' 2>/dev/full; echo $?; runlog --show")
    assert result.stdout.startswith("125\n")
    assert result.stdout.count("runlog: write error: No space left") == 1
    assert os.path.exists("finished")


@pytest.mark.parametrize("wrapper", [*STREAMING, "watchdog"])
def test_a_result_that_cannot_be_written_stops_its_writer(wrapper):
    assert_complaint(sh(f"{wrapper} yes >/dev/full"), wrapper.split()[0], "No space left")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("wrapper", [*RELAYING, "watchdog --pty", "runlog spew -e watchdog --pty"])
def test_a_command_that_drops_to_another_user_can_open_its_streams(wrapper):
    job = "setpriv --reuid nobody sh -c 'echo out >/dev/stdout; echo err >/dev/stderr'"
    sh(f"touch out err; chown nobody out err; {wrapper} {job} >out 2>err")
    assert (Path("out").read_text(), Path("err").read_text()) == ("out\n", "err\n")


@every_wrapper
def test_command_that_closes_its_output_is_waited_for(wrapper):
    script = "exec >&- 2>&-; sleep 0.1; exit 6"
    assert outcome(run(*shlex.split(wrapper), "sh", "-c", script)) == (6, "", "")

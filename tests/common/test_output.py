"""How every wrapper that handles output treats its bytes, its reader and its pipe."""

import os
import random
import select
import shlex
import time
from pathlib import Path

import pytest

from common import suite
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
    wait_until,
)

PREFIX = "prefix -p '' -d ''"
STREAMING = ["memoize", "retry -n1 --match x", PREFIX]
HOLDING = ["spew", "memoize -b", "retry -n1 -O"]
every_wrapper = pytest.mark.parametrize("wrapper", STREAMING + HOLDING)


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


@pytest.mark.parametrize("wrapper", [*STREAMING, "retry"])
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


@every_wrapper
def test_silent_grandchild_on_the_pipe_does_not_hold_the_wrapper(wrapper):
    script = f"({await_file('go')}) 2>&- & echo hi"
    result = run(*shlex.split(wrapper), "sh", "-c", script)
    touch("go")
    assert result.stdout == "hi\n"
    assert_complaint(result, wrapper.split()[0], "left open", status=0)
    assert "RUNUTILS_LINGER" in result.stderr


@every_wrapper
def test_grandchild_is_heard_for_as_long_as_it_keeps_writing(wrapper):
    script = "for n in $(seq 30); do echo $n; sleep 0.05; done &"
    assert outcome(run(*shlex.split(wrapper), "sh", "-c", script)) == (0, seq(30), "")


@every_wrapper
def test_command_that_closes_its_output_is_waited_for(wrapper):
    script = "exec >&- 2>&-; sleep 0.1; exit 6"
    assert outcome(run(*shlex.split(wrapper), "sh", "-c", script)) == (6, "", "")

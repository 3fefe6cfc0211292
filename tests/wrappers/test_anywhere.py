"""The wrappers on other systems, in containers, at a limit on processes, on a stalled stderr."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.commands import FUSING_WRAPPERS, plain_options
from tests.support.gvisor import in_gvisor
from tests.support.helpers import (
    TIMEOUT,
    assert_complaint,
    await_file,
    finish,
    outcome,
    run,
    seq,
    sh,
    touch,
    wait_for_file,
)

SECOND_WORKS = "sh -c 'test $RETRY_ATTEMPT = 2'"


def with_own_mounts(script):
    if run("unshare", "-rm", "true").returncode:
        pytest.skip("this user cannot have mounts of its own")
    return run("unshare", "-rm", "bash", "-c", script)


@pytest.mark.parametrize("tool", ["spew", "prefix"])
def test_a_flock_on_the_whole_of_stdout_is_not_waited_for(imitate, tool):
    imitate("nfs")
    job = run("nq", "--dir", "q", tool, "echo", "hi").stdout.strip()
    assert outcome(run("nq", "--dir", "q", "-w", "--status")) == (0, "", "")
    assert Path("q", job).read_text().splitlines()[2].endswith("hi")


def test_retry_tries_again_under_an_idle_pipe_on_a_bsd(imitate):
    imitate("bsd")
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        assert outcome(sh(f"retry -n 3 -d 0 {SECOND_WORKS}", stdin=reader)) == (0, "", "")


def test_retry_says_when_it_has_read_ahead_of_the_command(imitate):
    imitate("bsd")
    one_line = "sh -c 'read -r line; echo $line'"
    result = sh(f"seq 3 >f; retry {one_line} < <(cat f)")
    assert result.stdout == "1\n"
    assert_complaint(result, "retry", "took 4 bytes of input that the command did not read", 0)


def test_retry_says_nothing_once_any_attempt_has_read_it_all(imitate):
    imitate("bsd")
    attempt = "sh -c 'test $RETRY_ATTEMPT = 2 && wc -l'"
    assert outcome(sh(f"seq 100000 | retry -d 0 {attempt}")) == (0, "100000\n", "")


@pytest.mark.parametrize("tool", ["spew", "memoize", "retry"])
def test_a_wrapper_that_holds_output_sees_its_reader_leave_on_a_bsd(imitate, tool):
    imitate("bsd")
    result = sh(f"{tool} sh -c 'while echo; do sleep .05; done' | true; echo over")
    assert outcome(result) == (0, "over\n", "")


def test_gvisor_runs_what_needs_signals_and_counters():
    result = in_gvisor(
        "seq 3 | while read -r n; do retry echo $n; done;"
        "seq 200000 | retry -d 0 sh -c 'wc -l; test $RETRY_ATTEMPT = 2' 2>/dev/null;"
        "watchdog -i 500ms sleep 600 2>/dev/null; echo $?;"
        "watchdog --io -i 500ms sleep 600 2>/dev/null; echo $?"
    )
    assert outcome(result) == (0, "1\n2\n3\n200000\n143\n143\n", "")


def test_a_read_only_var_tmp_gives_way_to_tmp():
    attempt = "sh -c 'seq 1000000; test $RETRY_ATTEMPT = 2'"
    mount = "mount -t tmpfs -o ro none /var/tmp; unset TMPDIR"
    result = with_own_mounts(f"{mount}; retry -n 3 -d 0 {attempt} 2>/dev/null | wc -l")
    assert outcome(result) == (0, "1000000\n", "")


@pytest.mark.parametrize("system", [None, "bsd"])
def test_spew_refuses_a_mounted_file_before_anything_runs(imitate, system):
    if system:
        imitate(system)
    result = with_own_mounts("echo old >real; : >f; mount --bind real f; spew -o f touch ran")
    assert_complaint(result, "spew", "--output is a mount point")
    assert sorted(os.listdir()) == ["f", "real"]


@pytest.mark.parametrize("system", [None, "bsd"])
def test_spew_replaces_a_file_on_overlayfs(imitate, system):
    if system:
        imitate(system)
    result = with_own_mounts(
        "mkdir low top all; echo old >low/f; mount -t tmpfs none top; mkdir top/{up,work};"
        "mount -t overlay -o lowerdir=low,upperdir=top/up,workdir=top/work none all || exit 77;"
        "spew -o all/f echo new; cat all/f"
    )
    if result.returncode == 77:
        pytest.skip("this system has no overlayfs")
    assert outcome(result) == (0, "new\n", "")


@pytest.mark.parametrize("tool", FUSING_WRAPPERS)
def test_a_command_outlives_a_limit_on_threads(imitate, tool):
    imitate("full")
    result = run(tool, *plain_options(tool), "-v", "sh", "-c", ": >full; sleep .3; seq 50000")
    assert (result.returncode, result.stdout == seq(50000)) == (0, True), result.stderr


def test_timeouts_need_no_thread(imitate):
    imitate("full")
    result = sh("watchdog -i 1s sh -c ': >full; exec sleep 600'")
    assert_complaint(result, "watchdog", "stalled", 143)


def test_with_no_thread_for_its_output_a_command_does_not_start(imitate):
    imitate("full")
    touch("full")
    assert_complaint(run("spew", "touch", "ran"), "spew", "too many processes")
    assert not os.path.exists("ran")


@pytest.fixture
def stalled():
    """A full pipe that nobody reads."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        while pipe.write(bytes(4096)):
            pass
        os.set_blocking(writer, True)
        yield reader, writer


@pytest.mark.parametrize("tool", ["once", "retry", "watchdog", "runlog"])
def test_term_ends_a_wrapper_whose_stderr_has_stalled(spawn, stalled, tool):
    process = spawn(tool, "-v", "sh", "-c", ": >up; exec sleep 600", stderr=stalled[1])
    wait_for_file("up")
    process.terminate()
    assert process.wait(TIMEOUT) in (143, -signal.SIGTERM)


def test_a_stalled_stderr_keeps_no_lock_and_loses_no_message(spawn, stalled):
    command = ("sh", "-c", f": >up; {await_file('go')}")
    first = spawn("once", "-v", "-l", "job", *command, stderr=stalled[1])
    wait_for_file("up")
    touch("go")
    assert outcome(run("once", "-l", "job", "echo", "next")) == (0, "next\n", "")
    text = b""
    while b"exited with status 0" not in text:
        text += os.read(stalled[0], 65536)
    assert finish(first).returncode == 0


def test_memoize_does_not_wait_for_itself_on_a_bsd(imitate):
    imitate("bsd")
    Path("job").write_text("[ -e inner ] || { : >inner; memoize sh job; }; echo ran")
    assert_complaint(run("memoize", "sh", "job"), "memoize", "a parent process is writing", 0)


def test_retry_makes_no_attempt_without_input_that_it_could_not_record(imitate):
    imitate("bsd")
    Path("job").write_text("wc -l <&3; exit 1")
    result = sh("exec 3< <(seq 3); wait $!; retry -n 2 -d 0 sh job")
    assert result.stdout == "3\n"
    assert_complaint(result, "retry", "cannot replay the input on descriptor 3")

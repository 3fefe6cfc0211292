"""Following jobs as they run."""

import fcntl
import os
import signal
from pathlib import Path

import pytest

from tests.support.helpers import (
    await_file,
    finish,
    outcome,
    touch,
)
from tests.support.nq_jobs import hold, nq, states, wait_until_blocked


def read_through(follower, ending):
    for line in follower.stdout:
        if line.decode().endswith(f"{ending}\n"):
            return
    pytest.fail(f"no line ends with {ending!r}")


def test_jobs_are_followed_in_order_even_as_their_logs_move(spawn, monkeypatch):
    monkeypatch.setenv("NQDONEDIR", "done")
    jobs = hold(then="echo one"), nq("printf", r"\377\r\n")
    follower = spawn("nqtail")
    heading = follower.stdout.readline()
    touch("go")
    output = heading + follower.stdout.read()
    logs = (f"==> {job}\n".encode() + Path("done", job).read_bytes() for job in jobs)
    assert output == b"".join(logs)
    assert follower.wait() == 0


def test_output_shows_while_the_job_runs_and_after_truncation(spawn):
    job = hold(then=f"echo live; {await_file('end')}; echo last")
    follower = spawn("nqtail", "-v")
    read_through(follower, job)
    touch("go")
    read_through(follower, "live")
    os.truncate(job, 0)
    touch("end")
    assert follower.stdout.read() == b"last\n\n[exited with status 0.]\n"
    assert b"nqtail: truncated" in follower.stderr.read()


def test_quiet_still_waits(spawn):
    hold()
    follower = spawn("nqtail", "-q")
    assert b" exec nq sh -c " in follower.stdout.readline()
    wait_until_blocked(follower.pid)
    touch("go")
    assert outcome(finish(follower)) == (0, "", "")
    assert states() == ["done"]


def test_follow_shows_later_jobs_and_an_interrupt_harms_none(spawn):
    nq("true")
    follower = spawn("nqtail", "-f")
    read_through(follower, "[exited with status 0.]")
    read_through(follower, hold())
    follower.send_signal(signal.SIGINT)
    assert finish(follower).returncode == -signal.SIGINT
    touch("go")
    nq("-w")
    assert states() == ["done", "done"]


def test_a_status_line_that_comes_after_the_lock_is_gone_is_shown(spawn):
    """As C nq writes it."""
    log = Path(",19000000000.4000")
    log.write_text("exec nq false\n\n")
    follower = spawn("nqtail")
    read_through(follower, "exec nq false")
    with log.open("a") as file:
        file.write("\n[exited with status 1.]\n")
    assert follower.stdout.read() == b"\n\n[exited with status 1.]\n"


def test_parallel_jobs_show_at_once_in_whole_lines(spawn):
    follower = spawn("nqtail", "-p", "-f", "--dir", "q")
    script = f"echo begun; printf half; {await_file('go')}; echo ' whole'"
    first = nq("--dir", "q", "-j2", "sh", "-c", script)
    read_through(follower, f"{first}\tbegun")
    second = nq("--dir", "q", "-j2", "echo", "meanwhile")
    read_through(follower, f"{second}\tmeanwhile")
    touch("go")
    read_through(follower, f"{first}\thalf whole")
    nq("--dir", "q", "-w")


@pytest.mark.parametrize("options", ["", "-p"])
def test_more_jobs_than_descriptors(spawn, options):
    logs = [Path(f",19000000000.{pid}").open("w") for pid in range(100, 200)]  # noqa: SIM115
    for log in logs:
        fcntl.flock(log, fcntl.LOCK_EX)
        print("exec nq true", file=log, flush=True)
    follower = spawn("sh", "-c", f"ulimit -n 24; exec nqtail {options}")
    read_through(follower, "exec nq true")
    for log in reversed(logs):
        with log:
            log.write("\n[exited with status 0.]\n")
    assert follower.stdout.read().count(b"[exited with status 0.]") == 100
    assert follower.wait() == 0

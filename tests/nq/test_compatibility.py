"""Sharing a live directory with Debian's nq, whose follower is called fq."""

import os
from pathlib import Path

import pytest

from tests.support.helpers import (
    need,
    run,
    touch,
    wait_for_file,
)
from tests.support.nq_jobs import held, hold, nq, pid_of, states, wait_until_blocked


@pytest.fixture
def c_nq():
    return os.path.join(os.path.dirname(need("fq")), "nq")


def test_ours_waits_for_theirs(c_nq, spawn):
    theirs = run(c_nq, *held(then="echo first >>order; exit 3")).stdout.strip()
    wait_for_file("go.ready")
    wait_until_blocked(pid_of(nq("sh", "-c", "echo second >>order")))
    assert states() == ["running", "queued"]
    follower = spawn("nqtail")
    assert follower.stdout.readline().decode() == f"==> {theirs}\n"
    touch("go")
    assert run("nq", "-w", "--status").returncode == 3
    assert b"[exited with status 3.]" in follower.stdout.read()
    assert Path("order").read_text() == "first\nsecond\n"


def test_theirs_waits_for_ours(c_nq, spawn):
    ours = hold(then="echo first | tee -a order")
    theirs = run(c_nq, "sh", "-c", "echo second >>order").stdout.strip()
    wait_until_blocked(pid_of(theirs))
    assert run(c_nq, "-t").returncode == 1
    follower = spawn("fq", ours)
    assert ours in follower.stdout.readline().decode()
    touch("go")
    assert run(c_nq, "-w").returncode == 0
    assert b"\nfirst\n" in follower.stdout.read()
    assert Path("order").read_text() == "first\nsecond\n"


def test_their_jobs_can_be_cancelled(c_nq):
    run(c_nq, *held())
    wait_for_file("go.ready")
    wait_until_blocked(pid_of(run(c_nq, "touch", "ran").stdout))
    nq("-k", "--all")
    assert states() == ["killed", "killed"]
    assert not os.path.exists("ran")

"""Jobs run one at a time and in order, unless told otherwise."""

import fcntl
import os
from pathlib import Path

import pytest

from tests.support.helpers import (
    run,
    sh,
    touch,
    wait_for_file,
)
from tests.support.nq_jobs import held, hold, nq, pid_of, states, wait_until_blocked

ALONE = 'mkdir busy || : >overlap; echo "$NQJOBID" >>order; rmdir busy'


def submit_many(count, submitters, script):
    line = 'seq "$1" | xargs -P "$2" -n1 nq sh -c "$3"'
    result = sh(line, str(count), str(submitters), script)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(set(result.stdout.split())) == count
    return sorted(result.stdout.split())


@pytest.mark.parametrize("burst", range(5))
def test_a_burst_on_an_empty_queue_is_exclusive_and_in_order(burst):
    jobs = submit_many(8, 8, ALONE)
    nq("-w", "--status")
    assert Path("order").read_text().split() == jobs
    assert not os.path.exists("overlap")


def test_fifty_waiting_jobs_drain_in_order():
    with open(",00000000001.1", "w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        jobs = submit_many(50, 4, 'echo "$NQJOBID" >>order')
        assert states() == ["queued"] * 51
    nq("-w")
    assert Path("order").read_text().split() == jobs


def test_a_clock_set_back_keeps_the_order():
    with open(",f0000000000.1", "w") as from_the_future:
        fcntl.flock(from_the_future, fcntl.LOCK_EX)
        job = nq("true")
        assert job > from_the_future.name
        wait_until_blocked(pid_of(job))
    nq("-w", "--status", job)


def test_an_early_name_is_noticed_among_logs_known_to_be_finished():
    for number in range(2, 50):
        touch(f",{number:011x}.1")
    nq("-w", nq("true"))
    with open(",00000000001.1", "w") as early:
        fcntl.flock(early, fcntl.LOCK_EX)
        wait_until_blocked(pid_of(nq("true")))
        assert run("nq", "-t", early.name).returncode == 1
    nq("-w")


def test_a_slot_opens_when_any_earlier_job_ends():
    hold("a")
    hold("b", env={"NQJOBS": "2"})
    third = nq("-j2", "true")
    wait_until_blocked(pid_of(third))
    assert states() == ["running", "running", "queued"]
    touch("a")
    nq("-w", third)
    assert states() == ["done", "running", "done"]
    touch("b")


@pytest.mark.parametrize("script", ["exec >&- 2>&- 10>&-; {}", "({}) >/dev/null 2>&1 10>&- &"])
def test_the_queue_is_held_while_anything_of_the_session_lives(script):
    nq("bash", "-c", script.format(held()[-1]))
    wait_for_file("go.ready")
    wait_until_blocked(pid_of(nq("true")))
    assert states() == ["running", "queued"]
    touch("go")
    nq("-w", "--status")


def test_a_daemon_does_not_hold_the_queue():
    nq("setsid", "-f", *held())
    wait_for_file("go.ready")
    nq("-w", nq("true"))
    assert states() == ["done", "done"]
    touch("go")


@pytest.mark.parametrize("already_over", [False, True])
@pytest.mark.parametrize("status", [0, 1])
def test_if_ok_knows_the_ending_of_a_log_that_is_gone(status, already_over):
    first = nq("-c", *held(then=f"exit {status}"), env={"NQFAILDIR": "failed"})
    if already_over:
        touch("go")
        nq("-w")
    nq("--if-ok", "touch", "ran")
    touch("go")
    nq("-w")
    assert not os.path.exists(first)
    assert os.path.exists("ran") == (status == 0)

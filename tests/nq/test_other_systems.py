"""nq without Linux's extras, under gVisor, and at a limit on processes."""

import fcntl
import os
import time
from pathlib import Path

import pytest

from tests.support.gvisor import in_gvisor
from tests.support.helpers import (
    assert_complaint,
    await_file,
    outcome,
    run,
    seq,
    sh,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.nq_jobs import held, hold, nq, rows, states

LOOP = 'while read -r line; do nq -q sh -c "cat >rest.$line"; nq -w; echo "$line"; done <list'


def queue(is_list, *command):
    return nq("--each", *command, input="line\n") if is_list else nq(*command)


@pytest.mark.parametrize("is_list", [False, True])
def test_without_waitid_a_background_child_holds_the_queue(imitate, is_list):
    imitate("bsd", "nfs")
    job = queue(is_list, "sh", "-c", f"({await_file('go')}; echo child >>order) & : >up; exit 3")
    nq("sh", "-c", "echo next >>order")
    wait_for_file("up")
    assert states() == ["running", "queued"]
    touch("go")
    assert run("nq", "-w", "--status", job).returncode == 3
    nq("-w")
    assert Path("order").read_text() == "child\nnext\n"


@pytest.mark.parametrize("is_list", [False, True])
@pytest.mark.parametrize("script", ["exec env -i sleep 600", "sleep 600 &"])
def test_kill_finds_a_job_without_proc(imitate, is_list, script):
    imitate("bsd", "nfs")
    queue(is_list, "sh", "-c", f": >up; {script}")
    wait_for_file("up")
    nq("touch", "ran")
    nq("-k", "--all")
    nq("-t")
    assert not os.path.exists("ran")


def test_without_proc_kill_spares_a_stranger_with_the_pid_of_a_job(imitate, spawn):
    imitate("bsd")
    stranger = spawn("sleep", "600")
    a_minute_ago = int((time.time() - 60) * 1000)
    with open(job := f",{a_minute_ago:011x}.{stranger.pid}", "w") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        assert_complaint(run("nq", "-k", job), "nq", "cannot cancel")
    assert stranger.poll() is None


def test_a_job_ends_where_there_is_neither_proc_nor_ps(imitate):
    imitate("bsd")
    os.mkdir("bin")
    Path("bin/ps").write_text("#!/bin/sh\nexit 1\n")
    os.chmod("bin/ps", 0o755)
    os.environ["PATH"] = f"{os.getcwd()}/bin:{os.environ['PATH']}"
    assert run("nq", "-w", "--status", nq("sh", "-c", "exit 3")).returncode == 3


def test_kill_finds_its_jobs_under_gvisor():
    script = """
        nq -q sh -c ': >one; exec sleep 600'
        echo x | nq -q -j 2 --each sh -c ': >two; sleep 600 &'
        nq -q touch ran
        until [ -e one ] && [ -e two ]; do sleep 0.02; done
        nq -k --all && nq -t && ! [ -e ran ] && echo cancelled
    """
    assert outcome(in_gvisor(script)) == (0, "cancelled\n", "")


def test_without_proc_a_job_leaves_a_loop_its_place(imitate):
    imitate("bsd")
    Path("list").write_text(seq(3))
    assert outcome(sh(LOOP)) == (0, seq(3), "")
    assert Path("rest.1").read_text() == "2\n3\n"


def test_without_proc_a_job_cannot_read_the_long_list_of_a_loop(imitate):
    imitate("bsd")
    Path("list").write_text(seq(300_000))
    result = sh("{ read -r _; nq -q cat; nq -w; read -r line; echo $line; } <list")
    assert_complaint(result, "nq", "cannot read stdin", status=0)
    assert (result.stdout, states()) == ("2\n", ["failed"])


def test_without_proc_a_rerun_fails_to_read_rather_than_get_other_input(imitate):
    imitate("bsd")
    Path("input").write_text("text\n")
    job = sh("nq sh -c 'cat >>seen' <input; nq -w").stdout.strip()
    again = nq("--rerun", job, input="other\n")
    assert run("nq", "-w", "--status", again).returncode == 1
    assert Path("seen").read_text() == "text\n"


def test_a_job_does_not_park_in_a_flock_that_cannot_see_our_locks(imitate):
    real = os.environ["PATH"]
    imitate("nfs")
    tools = os.environ["PATH"].partition(":")[0]
    hold()
    nq("true")
    os.mkdir("bin")
    Path("bin/flock").write_text(f'#!/bin/sh\necho "$*" >>calls; PATH={real} exec flock "$@"\n')
    os.chmod("bin/flock", 0o755)
    nq("true", env={"PATH": f"{os.getcwd()}/bin:{tools}:{real}"})
    wait_for_file("calls")
    touch("go")
    nq("-w", "--status")
    assert len(Path("calls").read_text().splitlines()) == 1


def test_jobs_go_on_when_no_thread_can_start(imitate):
    imitate("full")
    nq("--each", *held(), input="a\nb\n")
    wait_for_file("go.ready")
    touch("full")
    nq("true")
    touch("go")
    wait_until(lambda: [row["status"] for row in rows()] == [0, 0, 0])

"""Jobs that are parked as flock(1) wake up whole, or else fail with their command intact."""

import fcntl
import os
import shlex
import sys
from pathlib import Path

import pytest

from runutils.common.cli.options import ROOT
from runutils.nq.running.parking import WAKE_SCRIPT
from tests.support.helpers import need, run, sh, wait_until
from tests.support.nq_jobs import nq, pid_of, rows, states, wait_until_blocked
from tests.support.sandbox import read_proc
from tests.support.terminal import parent_of


def park(*arguments, **options):
    """Queue a job, and return its id once it waits: as flock(1), unless it heads the line."""
    need("flock")
    job = nq(*arguments, **options)
    supervisor = parent_of(pid_of(job))
    wait_until(lambda: read_proc(supervisor, "comm") == b"flock\n")
    for pid in pid_of(job), supervisor:
        wait_until_blocked(pid)
    return job


@pytest.fixture
def first_job(isolation):
    """A log that holds up the queue until the test closes it."""
    with open(",00000000001.1", "w") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        log.write("exec nq true\n\n\n[exited with status 0.]\n")
        log.flush()
        yield log


def output_of(job):
    return Path(job).read_text().partition("\n\n")[2].rpartition("\n[")[0]


def test_a_queue_runs_in_order_with_its_options(first_job):
    record = 'echo "$NQJOBID" >>order; exit $0'
    removed = park("-c", "sh", "-c", record, "0")
    failed = park("--if-ok", "sh", "-c", record, "3")
    skipped = park("--if-ok", "sh", "-c", record, "0")
    last = park("sh", "-c", record, "0")
    first_job.close()
    nq("-w")
    assert Path("order").read_text().split() == [removed, failed, last]
    statuses = [(row["id"], row["status"]) for row in rows()[1:]]
    assert statuses == [(failed, 3), (skipped, 125), (last, 0)]


@pytest.mark.parametrize(("command", "status"), [("true", 0), ("false", 125)])
def test_if_ok_remembers_a_job_whose_log_is_gone(first_job, command, status):
    previous = nq("-j2", command)
    nq("-w", previous)
    os.unlink(previous)
    job = park("--if-ok", "true")
    first_job.close()
    assert run("nq", "-w", "--status", job).returncode == status


def test_if_ok_follows_a_job_of_c_nq_that_removes_its_log(first_job):
    job = park("--if-ok", "true")
    os.unlink(first_job.name)
    first_job.close()
    nq("-w", "--status", job)


@pytest.mark.parametrize("lc_all", [None, "", "C.UTF-8"])
def test_a_job_keeps_its_arguments_locale_and_descriptors(first_job, lc_all):
    os.environ.pop("LC_ALL", None)
    look = 'printf "<%s>" "${LC_ALL-unset}" "$@"; ls /proc/self/fd'
    command = "sh", "-c", look, "sh", "--", "", "supervisor", "--help"
    with open(os.devnull) as extra:
        options = {"env": {} if lc_all is None else {"LC_ALL": lc_all}}
        options["pass_fds"] = [extra.fileno()]
        direct = nq("-j2", *command, **options)
        nq("-w", direct)
        park("true")
        parked = park(*command, **options)
    assert read_proc(pid_of(parked), "comm") == b"flock\n"
    first_job.close()
    nq("-w", "--status", parked)
    locale = "unset" if lc_all is None else lc_all
    assert output_of(parked).startswith(f"<{locale}><--><><supervisor><--help>0\n")
    assert output_of(parked) == output_of(direct)


def test_a_job_that_wakes_too_early_waits_again(first_job):
    cancelled, last = park("true"), park("true")
    nq("-k", cancelled)
    wait_until(lambda: read_proc(pid_of(last), "comm") != b"flock\n")
    wait_until_blocked(pid_of(last))
    assert states()[1:] == ["killed", "queued"]
    first_job.close()
    nq("-w", "--status", last)


def test_a_flock_that_cannot_park_loses_no_job(first_job):
    os.mkdir("bin")
    Path("bin/flock").write_text("#!/bin/sh\n# no-fork\necho unrecognized option >&2; exit 1\n")
    os.chmod("bin/flock", 0o755)
    jobs = [nq("true", env={"PATH": f"bin:{os.environ['PATH']}"}) for _ in range(3)]
    wait_until_blocked(pid_of(jobs[-1]))
    first_job.close()
    nq("-w", "--status")
    assert [output_of(job) for job in jobs] == [""] * 3


def test_a_job_that_another_release_parked_is_lost_and_can_be_rerun():
    wake = shlex.join([sys.executable, "-I", "-S", "-c", WAKE_SCRIPT, os.path.dirname(ROOT)])
    Path(job := ",00000000001.1").write_text("exec nq touch ran")
    sh(f"exec >>{job} 2>&1; {wake} role=job -- touch ran & exec {wake} role=supervisor --")
    assert "nq was upgraded while this job waited" in Path(job).read_text()
    assert [(row["state"], row["command"]) for row in rows()] == [("lost", ["touch", "ran"])]
    run("nq", "--rerun", "--failed")
    nq("-w", "--status")
    assert os.path.exists("ran")


@pytest.mark.parametrize("selection", [["--failed"], ["--state", "lost"]], ids=str)
def test_a_job_that_ran_while_its_supervisor_failed_to_wake_runs_again_only_by_name(selection):
    """The supervisor leaves what one of 2.0.0 would: a traceback in the log, and no status."""
    old_wake = shlex.join([sys.executable, "-I", "-S", "-c", "from nq.park import wake"])
    job = nq("sh", "-c", f"echo >>runs; [ -e second ] || {{ {old_wake}; kill -KILL $PPID; }}")
    run("nq", "-w")
    assert states() == ["lost"]
    Path("second").touch()

    assert "ran during an upgrade" in run("nq", "--rerun", *selection).stderr
    assert states() == ["lost"]
    nq("-w", "--status", nq("--rerun", job))
    assert Path("runs").read_text() == "\n\n"

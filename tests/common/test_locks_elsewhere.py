"""once and sqlock where the kernel shows no locks, or keeps both kinds in one table."""

import json
import os

import pytest

from tests.support.gvisor import in_gvisor
from tests.support.helpers import (
    assert_complaint,
    await_file,
    finish,
    run,
    sh,
    touch,
    wait_for_file,
)

SYSTEMS = [("bsd",), ("nfs",), ("bsd", "nfs")]
GATES = {"once": "once -l k", "sqlock": 'sqlock -w -u "file://$PWD/locks" -l k'}


@pytest.mark.parametrize("systems", SYSTEMS, ids="+".join)
@pytest.mark.parametrize("tool", GATES)
def test_a_wait_for_an_ancestor_is_refused(imitate, systems, tool):
    imitate(*systems)
    result = sh(f"{GATES[tool]} sh -c '{GATES[tool]} true; exit $?'")
    assert_complaint(result, tool, "would deadlock")


@pytest.mark.parametrize("tool", GATES)
def test_a_wait_for_an_ancestor_is_refused_under_gvisor(tool):
    result = in_gvisor(f"{GATES[tool]} sh -c '{GATES[tool]} true; exit $?'")
    assert_complaint(result, tool, "would deadlock")


@pytest.mark.parametrize("systems", SYSTEMS, ids="+".join)
def test_the_holder_is_named(imitate, spawn, systems):
    imitate(*systems)
    sqlock = "sqlock", "-u", f"file://{os.getcwd()}/locks", "-l", "k"
    holder = spawn("once", "-l", "k", *sqlock, "sh", "-c", f": >up; {await_file('go')}")
    wait_for_file("up")
    [held] = json.loads(run("once", "--list", "--json").stdout)
    status = json.loads(run(*sqlock, "--status", "--json").stdout)
    touch("go")
    assert finish(holder).returncode == 0
    assert (held["label"], held["pid"]) == ("k", holder.pid)
    assert (status["held"], status["host"]) == (True, os.uname().nodename)
    assert run("once", "--list").stdout == ""
    assert run(*sqlock, "--status").stdout.startswith("free")


def test_the_holder_is_named_under_gvisor():
    look = f"once --list --json; {GATES['sqlock'].replace(' -w', '')} --status --json"
    result = in_gvisor(f"once -l k {GATES['sqlock']} sh -c '{look}'; {look}")
    [held], status, after, free = map(json.loads, result.stdout.splitlines())
    assert (held["label"], status["held"], after, free["held"]) == ("k", True, [], False)
    assert held["pid"]


def test_sqlock_keeps_its_lock_when_no_thread_can_start(imitate):
    imitate("full")
    result = sh(f"{GATES['sqlock']} --hold 1500ms sh -c ': >full; echo ran; exit 3'")
    assert (result.returncode, result.stdout, result.stderr) == (3, "ran\n", "")


def test_sqlock_sees_its_lock_go_when_no_thread_can_start(imitate):
    imitate("full")
    result = sh(f"{GATES['sqlock']} sh -c ': >full; rm -r locks; exec sleep 600'")
    assert_complaint(result, "sqlock", "lost the lock: it is no longer ours")

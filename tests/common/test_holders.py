"""Who holds a lock file, as once and sqlock tell it, and one lock inside another."""

import fcntl
import hashlib
import json
import os
import signal
from pathlib import Path

import pytest

from runutils.common.state import holders
from runutils.common.system import proc, processes
from tests.support.helpers import await_file, finish, run, touch, wait_for_file, wait_until
from tests.support.sqlock_holders import read_pid
from tests.support.terminal import is_gone

TOOLS = ["once", "sqlock"]
LOCK = hashlib.sha256(b"job").hexdigest()
HOLD = ("sh", "-c", f": >up; {await_file('go')}")


def gate(tool, label="job"):
    place = ("-d", ".") if tool == "once" else ("-u", f"file://{os.getcwd()}", "--hold=0")
    return tool, *place, "-l", label


def look(tool, *inside):
    """What the tool says of the lock, or None if it is free."""
    question = "--list" if tool == "once" else "--status"
    answer = json.loads(run(*inside, *gate(tool), question, "--json").stdout)
    if tool == "once":
        return answer[0] if answer else None
    return answer if answer["held"] else None


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("holder_is_inside", [False, True])
def test_a_container_sees_a_holder_but_no_pid(spawn, container, tool, holder_is_inside):
    holder = spawn(*container * holder_is_inside, *gate(tool), *HOLD)
    wait_for_file("up")
    found = look(tool, *container)
    assert found["seconds"] >= 0
    assert found.get("pid") is None
    refusal = run(*container, *gate(tool), "-s", "--stuck=0", "true").stderr
    assert "stuck" in refusal
    assert "pid" not in refusal
    touch("go")
    finish(holder)
    assert look(tool, *container) is None


@pytest.mark.parametrize("tool", TOOLS)
def test_a_holder_in_a_container_is_named_by_its_pid_outside(spawn, container, tool):
    outer = spawn(*container, *gate(tool), *HOLD)
    wait_for_file("up")
    pid = int(run(*gate(tool), "-f", "true").stderr.split("pid ")[1].split()[0].rstrip(")"))
    assert outer.pid in proc.ancestors(pid)
    assert look(tool).get("pid", pid) == pid
    touch("go")
    finish(outer)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_stale_record_says_nothing_of_the_lock(container, tool, is_inside):
    inside = container * is_inside
    touch(LOCK)
    Path(f"{LOCK}.holder").write_text("1\n" if tool == "once" else "elsewhere (pid 1)")
    assert look(tool, *inside) is None
    with open(LOCK) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        found = look(tool, *inside)
    assert found["seconds"] is None
    assert found.get("host") != "elsewhere"
    assert found.get("pid") in (None, os.getpid())


def test_no_answer_takes_a_look_at_every_process(monkeypatch):
    monkeypatch.delattr(processes, "living")
    with open("lock", "w") as file:
        assert holders.find("lock") is None
        fcntl.flock(file, fcntl.LOCK_EX)
        assert holders.find("lock")


def test_a_probe_turns_no_caller_away(monkeypatch):
    with open("lock", "w") as probe, open("lock") as caller:
        fcntl.flock(probe, fcntl.LOCK_SH)
        monkeypatch.setattr(holders.time, "sleep", lambda _: probe.close())
        assert holders.try_lock(caller.fileno())


BETWEEN = {
    "nothing": (),
    "wrappers": ("prefix", "retry", "-n1"),
    "script": ("sh", "-c", '"$@"; true', "sh"),
    "timeout": ("timeout", "1h"),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("inner", TOOLS)
@pytest.mark.parametrize("outer", TOOLS)
def test_kill_of_an_inner_gate_leaves_no_job_outside_the_outer_lock(spawn, outer, inner, between):
    job = "sh", "-c", "sleep 600 & echo $PPID >gate; echo $! >job; wait"
    stack = spawn(*gate(outer, "a"), *BETWEEN[between], *gate(inner, "b"), *job)
    pid = read_pid("job")
    os.kill(read_pid("gate"), signal.SIGKILL)
    stack.wait()
    wait_until(lambda: is_gone(pid))
    assert run(*gate(outer, "a"), "-w", *gate(inner, "b"), "-w", "true").returncode == 0


@pytest.mark.parametrize("outer", TOOLS)
def test_the_guard_of_a_killed_outer_gate_waits_for_that_of_a_later_inner_one(spawn, outer):
    script = "sh", "-c", f'echo $$ >script; {await_file("later")}; "$@"; true', "sh"
    job = "sh", "-c", f"echo $PPID >gate; {await_file('go')}; : >over"
    stack = spawn(*gate(outer, "a"), *script, *gate("once", "b"), *job)
    shell = read_pid("script")
    stack.kill()
    stack.wait()
    touch("later")
    os.kill(read_pid("gate"), signal.SIGKILL)
    wait_until(lambda: is_gone(shell))
    assert run(*gate(outer, "a"), "-t300ms", "true").returncode == 124
    touch("go")
    assert run(*gate(outer, "a"), "-w", "test", "-e", "over").returncode == 0

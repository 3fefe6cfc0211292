"""Holding and probing the lock that sqlock's tests contend for."""

import os
from pathlib import Path

import pytest

from runutils.common.system import processes
from tests.support.helpers import (
    assert_complaint,
    await_file,
    finish,
    outcome,
    run,
    touch,
    wait_until,
)
from tests.support.terminal import is_gone

SQLOCK = ("sqlock", "--hold=0", "--label=job")
BUSY = "sqlock: Didn't get the lock: Already locked by "


def only(*kinds):
    """Narrow the lock_server fixture."""
    return pytest.mark.parametrize("lock_server", kinds, indirect=True)


def sqlock(*arguments, **options):
    return run(*SQLOCK, *arguments, **options)


def assert_runs(*options, **more):
    result = sqlock(*options, "echo", "ran", **more)
    assert outcome(result) == (0, "ran\n", ""), result


def assert_busy(*options):
    result = sqlock(*options, "echo", "ran")
    assert_complaint(result, "sqlock", BUSY)
    assert result.stdout == ""
    return result.stderr


def assert_broken(fragment, *options, **more):
    """Even --skip, which is silent when the lock is busy, complains."""
    result = sqlock("--skip", "--busy-exit=9", *options, "echo", "ran", **more)
    assert_complaint(result, "sqlock", fragment)
    assert result.stdout == ""
    assert "Already locked" not in result.stderr
    assert "s3cret" not in result.stderr


def read_pid(name):
    return int(wait_until(lambda: Path(name).exists() and Path(name).read_text()))


def children_of(pid):
    return [process.pid for process in processes.living() if process.parent == pid]


def start_waiter(spawn, *arguments):
    """Return a sqlock that has found the lock busy."""
    waiter = spawn(*SQLOCK, "--wait", "--verbose", *arguments, bufsize=0)
    assert waiter.stderr.readline().startswith(b"sqlock: waiting")
    return waiter


class Holder:
    """A sqlock whose command is running, and goes on until `release`."""

    def __init__(self, spawn, *options, first=":", inside=()):
        script = f"{first}; echo $$ >pid; {await_file('go')}"
        # The shell reports a killed `sleep`, which would hide what sqlock itself says.
        argv = [*inside, *SQLOCK, *options, "sh", "-c", f"exec 2>/dev/null; {script}"]
        self.process = spawn(*argv)
        wait_until(lambda: Path("pid").exists() or self.process.poll() is not None)
        assert self.process.returncode is None, finish(self.process)
        self.command = read_pid("pid")
        (self.keeper,) = (pid for pid in children_of(self.process.pid) if os.getsid(pid) == pid)

    def release(self):
        touch("go")
        result = finish(self.process)
        assert outcome(result) == (0, "", ""), result

    def assert_lost(self, cause=""):
        assert_complaint(finish(self.process), "sqlock", f"lost the lock: {cause}")
        assert is_gone(self.command)

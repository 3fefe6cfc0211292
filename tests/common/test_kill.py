"""When a wrapper kills, nothing is left. The `isolation` fixture fails on any leftover."""

import fcntl
import os
import signal
from pathlib import Path

import pytest

from runutils.common.process.tree import Tree
from runutils.common.system import proc
from tests.support.helpers import finish, need, wait_for_file, wait_until

STUBBORN = "trap '' TERM; : >up; sleep 600; :"
# The tree is built before watchdog's clock can run out: the dots stop only when it is up.
DOTS = "(until [ -e up ]; do printf .; sleep 0.02; done) &"
WATCHDOG = ["watchdog", "-i", "2s", "-g", "200ms"]


@pytest.mark.parametrize("fuse", "10")
@pytest.mark.parametrize(
    ("script", "status"),
    [
        (f"({STUBBORN}) & wait", 143),
        (f'prefix once retry sh -c "{STUBBORN}"', 143),
        (f'setsid sh -c "{STUBBORN}" & wait', 143),
        (f'trap "" TERM; spew sh -c "{STUBBORN}"', 137),
        ("trap 'sleep 600 & sleep 600' TERM; : >up; sleep 600 & wait", 137),
        ("trap '' TERM; : >up; while :; do sleep 600 & sleep 0.05; done", 137),
        (": >up; kill -STOP $$", 143),
    ],
)
def test_kill_reaches_the_whole_tree(spawn, script, status, fuse):
    wrapper = spawn(*WATCHDOG, "sh", "-c", f"{DOTS} {script}", env={"RUNUTILS_FUSE": fuse})
    assert finish(wrapper).returncode == status


def test_a_polite_signal_comes_once_through_nested_wrappers(spawn):
    script = f"trap 'echo x >>terms' TERM; {DOTS} : >up; while :; do sleep 0.05; done 2>/dev/null"
    finish(spawn("watchdog", "-i", "2s", "-g", "2s", "once", "ratelimit", "sh", "-c", script))
    assert Path("terms").read_text() == "x\n"


def test_foreground_kill_spares_the_callers_group(spawn):
    script = (
        f'sleep 600 & "$@" sh -c "{DOTS} ({STUBBORN}) & wait" >/dev/null; kill $! && echo alive'
    )
    shell = spawn("sh", "-c", script, "sh", *WATCHDOG, "--foreground")
    assert finish(shell).stdout == "alive\n"


@pytest.mark.parametrize("tool", ["prefix", "watchdog", "memoize"])
def test_a_stalled_reader_does_not_hold_up_term(spawn, tool):
    reader, writer = os.pipe()
    # Full from the start, so that the wrapper stalls and the command does not.
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    wrapper = spawn(tool, "sh", "-c", "echo line; : >up; sleep 600", stdout=writer)
    wait_for_file("up")
    wrapper.send_signal(signal.SIGTERM)
    assert wrapper.wait(45) == 143
    os.close(reader)
    os.close(writer)


def test_ps_stands_in_where_there_is_no_proc(spawn, monkeypatch):
    need("ps")
    shell = spawn("sh", "-c", "sleep 600 & echo $!; wait")
    sleeper = int(shell.stdout.readline())
    monkeypatch.setattr(proc, "is_mounted", lambda: False)
    monkeypatch.setattr(proc, "stat_fields", lambda _: [])
    tree = Tree(shell.pid)
    assert {process.pid for process in tree.members()} == {shell.pid, sleeper}
    assert list(proc.ancestors(sleeper))[:2] == [shell.pid, os.getpid()]
    os.kill(sleeper, signal.SIGKILL)
    wait_until(lambda: not tree.members())

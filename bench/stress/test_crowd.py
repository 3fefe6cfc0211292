"""500 wrappers at once, and 1,000 waiting jobs: more processes than many accounts may have."""

import fcntl
import os
import time
from pathlib import Path

import pytest

from tests.support.helpers import blocks, digest, run, seq, sh, times_run
from tests.support.nq_jobs import states

CROWD = 500


def crowd(*command):
    """What they all wrote to one pipe. In their words, {} is a number of their own."""
    started = time.monotonic()
    # None starts until all exist.
    script = f'mkfifo gate; exec 3<>gate; seq {CROWD} | xargs -P0 -I{{}} "$@"'
    waiting = f"echo >>ready; [ $(wc -l <ready) -lt {CROWD} ] || seq {CROWD} | tr -cd '\\n' >&3"
    gated = "sh", "-c", f'{waiting}; read -r _ <&3; exec "$@" 3<&-', "sh", *command
    result = sh(script, *gated, timeout=250)
    print(f"{time.monotonic() - started:.1f} s")
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("gate", ["once -l lock", "sqlock -w --hold 0 -l lock"])
def test_one_lock(gate, monkeypatch):
    monkeypatch.setenv("SQLOCK_URL", f"file://{os.getcwd()}/locks")
    Path("count").write_text("0\n")
    crowd(*gate.split(), "sh", "-c", "read n <count; sleep 0.001; echo $((n + 1)) >count")
    assert int(Path("count").read_text()) == CROWD


def test_one_rate_limit():
    crowd("ratelimit", "-s", "-n", "7", "-i", "1h", "sh", "-c", "echo >>runs")
    assert times_run() == 7


def test_one_queue():
    crowd("nq", "sh", "-c", 'echo "$NQJOBID" >>runs; sleep 0.001; echo "$NQJOBID" >>runs')
    assert run("nq", "-w", "--status", timeout=250).returncode == 0
    runs = Path("runs").read_text().split()
    assert runs == sorted(runs)
    assert len(runs) == 2 * CROWD


def test_a_thousand_waiting_jobs_drain_in_order():
    submit = """seq 1000 | xargs -P4 -n1 nq sh -c 'echo "$NQJOBID" >>order'"""
    with open(",00000000001.1", "w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        result = sh(submit, timeout=250)
        assert (result.returncode, result.stderr) == (0, "")
        assert states() == ["queued"] * 1001
    assert run("nq", "-w", timeout=250).returncode == 0
    assert Path("order").read_text().split() == sorted(result.stdout.split())


def test_one_cache_key():
    output = crowd("spew", "memoize", "sh", "-c", "echo >>runs; sleep 3; seq 20000")
    assert times_run() == 1
    assert digest(output) == digest(seq(20000) * CROWD)


def test_blocks_on_one_pipe():
    output = crowd("spew", "sh", "-c", "yes {} | head -n 30000")
    assert blocks(output.splitlines()) == sorted((n, 30000) for n in seq(CROWD).split())


def test_lines_on_one_pipe():
    lines = crowd("prefix", "-p", "{}", "seq", "3000").splitlines()
    heard = dict.fromkeys(seq(CROWD).split(), 0)
    for label, number in (line.split("\t") for line in lines):
        heard[label] += 1
        assert int(number) == heard[label]
    assert set(heard.values()) == {3000}

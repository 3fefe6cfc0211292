import hashlib
import os
import stat
import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import (
    assert_complaint,
    await_file,
    digest,
    finish,
    outcome,
    run,
    seq,
    sh,
    times_run,
    touch,
    wait_for_file,
    wait_until,
)

MISS = (125, "", "memoize: cache is not found\n")
GATED = ("sh", "-c", f"echo >>runs; echo first; {await_file('go')}; echo second")


@pytest.fixture(autouse=True)
def cache(isolation):
    os.environ["MEMOIZE_DIR"] = "cache"


def cache_files(pattern="*"):
    return [
        path for path in Path("cache").rglob(pattern) if path.is_file() and path.suffix != ".about"
    ]


def start_gated(spawn):
    memoize = spawn("memoize", *GATED)
    assert memoize.stdout.readline() == b"first\n"
    return memoize


def test_entry_is_private_raw_bytes_under_the_hash_of_the_label():
    run("memoize", "-l", "news", "printf", r"\377\r\n\0", umask=0)
    [entry] = cache_files()
    assert entry.parent == Path("cache", hashlib.sha256(b"news").hexdigest())
    assert (len(bytes.fromhex(entry.stem)), entry.suffix) == (32, ".stdout")
    assert entry.read_bytes() == b"\xff\r\n\0"
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]


def test_miss_streams_but_commits_only_at_the_end(spawn):
    memoize = start_gated(spawn)
    assert cache_files("*.stdout") == []
    touch("go")
    assert outcome(finish(memoize)) == (0, "second\n", "")
    assert run("memoize", "-c", *GATED).stdout == "first\nsecond\n"


def test_concurrent_misses_run_the_command_once(spawn):
    callers = [spawn("memoize", *GATED) for _ in range(8)]
    wait_for_file("runs")
    assert run("memoize", "echo", "other key").stdout == "other key\n"
    touch("go")
    assert {outcome(finish(caller)) for caller in callers} == {(0, "first\nsecond\n", "")}
    assert times_run() == 1


def test_one_waiter_takes_over_after_a_failure(spawn):
    script = f"echo >>runs; {await_file('go')}; [ $(wc -l <runs) -gt 1 ] && echo value"
    callers = [spawn("memoize", "sh", "-c", script) for _ in range(5)]
    wait_for_file("runs")
    touch("go")
    results = sorted(outcome(finish(caller)) for caller in callers)
    assert results == [(0, "value\n", "")] * 4 + [(1, "", "")]
    assert times_run() == 2


def test_paused_reader_holds_up_nobody_else(spawn):
    command = ("memoize", "sh", "-c", "echo >>runs; seq 200000")
    paused = spawn(*command)
    wait_for_file("runs")
    assert {run(*command).stdout, finish(paused).stdout} == {seq(200000)}
    assert times_run() == 1


def test_reader_of_an_entry_is_undisturbed_by_a_refresh(spawn):
    Path("data").write_text(seq(200000))
    run("memoize", "cat", "data")
    paused = spawn("memoize", "cat", "data")
    first = os.read(paused.stdout.fileno(), 2).decode()
    Path("data").write_text("new\n")
    assert run("memoize", "-r", "cat", "data").stdout == "new\n"
    assert digest(first + finish(paused).stdout) == digest(seq(200000))


def test_reader_that_leaves_caches_nothing_partial():
    assert sh("memoize seq 999999 | head -n 1").stdout == "1\n"
    assert sh("memoize seq 999999 | wc -l").stdout == "999999\n"


def test_reader_that_leaves_a_hit_is_no_error():
    run("memoize", "seq", "999999")
    assert outcome(sh("set -o pipefail; memoize seq 999999 | head -n 1")) == (0, "1\n", "")


def test_terminated_miss_leaves_nothing(spawn):
    memoize = start_gated(spawn)
    memoize.terminate()
    assert finish(memoize).returncode == 143
    assert cache_files() == []


@pytest.fixture
def killed_writer(spawn):
    memoize = start_gated(spawn)
    memoize.kill()
    memoize.wait()
    touch("go")
    finish(memoize)
    [partial] = cache_files()
    assert partial.match(".*.stdout.partial")
    return partial


def test_killed_writer_leaves_no_entry_and_blocks_nobody(killed_writer):
    assert outcome(run("memoize", "-c", *GATED)) == MISS
    assert run("memoize", *GATED).stdout == "first\nsecond\n"
    assert [entry.read_text() for entry in cache_files()] == ["first\nsecond\n"]


def test_prune_removes_what_a_killed_writer_left(killed_writer):
    assert outcome(run("memoize", "--prune", "1h")) == (0, "", "")
    assert cache_files() == []


def test_prune_spares_a_writer_at_work(spawn):
    memoize = start_gated(spawn)
    assert run("memoize", "--prune", "1ns").returncode == 0
    touch("go")
    assert outcome(finish(memoize)) == (0, "second\n", "")
    assert run("memoize", "-c", *GATED).stdout == "first\nsecond\n"


@pytest.mark.parametrize("options", ["", "-b"])
def test_entry_that_cannot_be_written_loses_no_output(options):
    result = sh(f"ulimit -f 64; memoize {options} seq 200000")
    assert_complaint(result, "memoize")
    assert digest(result.stdout) == digest(seq(200000))
    assert cache_files() == []


def test_input_that_arrives_late_is_not_cached(spawn):
    memoize = spawn("memoize", "sh", "-c", "touch ready; cat", stdin=subprocess.PIPE)
    wait_for_file("ready")
    result = finish(memoize, "late\n")
    assert result.stdout == "late\n"
    assert_complaint(result, "memoize", "stdin", status=0)
    assert cache_files() == []


def test_idle_pipe_on_stdin_does_not_prevent_caching(spawn):
    memoize = spawn("memoize", "echo", "hi", stdin=subprocess.PIPE)
    wait_until(lambda: memoize.poll() is not None)
    assert run("memoize", "-c", "echo", "hi").stdout == "hi\n"


def test_output_left_open_is_not_cached():
    result = run("memoize", "sh", "-c", f"({await_file('go')}) 2>&- & echo hi")
    touch("go")
    assert_complaint(result, "memoize", "left open", status=0)
    assert cache_files() == []

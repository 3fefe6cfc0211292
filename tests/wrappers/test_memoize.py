import hashlib
import os
import re
import select
import socket
import stat
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from signal import Signals

import pytest

from tests.support.helpers import (
    assert_complaint,
    await_file,
    digest,
    finish,
    need,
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


def test_output_and_stderr_are_synced_before_they_are_renamed():
    strace = need("strace"), "-fyo", "trace", "-e", "trace=fsync,/rename"
    run(*strace, "memoize", "--stderr", "sh", "-c", "echo out; echo err >&2")
    before, renamed, _ = Path("trace").read_text().partition(" rename")
    assert renamed
    assert set(re.findall(r"fsync\(\d+<.*\.stdout\.(.*?)>", before)) == {"partial", "partial.about"}


@pytest.mark.parametrize(("name", "runs"), [("HUP", 2), ("TERM", 2), ("KILL", 2), ("USR1", 1)])
def test_death_by_a_signal_is_a_cached_failure_unless_that_stops_a_job(name, runs):
    command = ("memoize", "--cache-failure", "1h", "sh", "-c", f"echo >>runs; kill -{name} $$")
    assert run(*command).returncode == run(*command).returncode == 128 + Signals[f"SIG{name}"]
    assert times_run() == runs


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
    again = spawn("memoize", "-c", "echo", "hi", stdin=subprocess.PIPE)
    assert again.wait() == 0
    assert run("memoize", "-c", "echo", "hi").stdout == "hi\n"


@pytest.mark.parametrize("options", [(), ("-b",)])
def test_output_left_open_arrives_but_is_not_cached(spawn, options):
    memoize = spawn("memoize", *options, "sh", "-c", f"({await_file('go')}; echo late) & echo hi")
    assert memoize.wait() == 0
    touch("go")
    assert outcome(finish(memoize)) == (0, "hi\nlate\n", "")
    assert cache_files() == []


def test_entry_made_without_input_does_not_answer_a_slow_writer(spawn):
    command = ("memoize", "sh", "-c", "touch ready; wc -l")
    assert run(*command).stdout == "0\n"
    os.unlink("ready")
    slow = spawn(*command, stdin=subprocess.PIPE)
    wait_for_file("ready")
    assert finish(slow, "a\nb\n").stdout == "2\n"
    assert outcome(run(*command)) == (0, "0\n", "")


@pytest.mark.parametrize("ends", [os.pipe, lambda: [end.detach() for end in socket.socketpair()]])
@pytest.mark.parametrize("text", [b"a\n", b"a\nb\nc\n"])
@pytest.mark.parametrize("waiting", [b"", b"z\n"])
def test_read_is_seen_though_the_writer_makes_up_for_it(spawn, ends, text, waiting):
    reader, writer = ends()
    os.write(writer, waiting)
    script = f"touch ready; {await_file('go')}; read x; echo x"
    memoize = spawn("memoize", "sh", "-c", script, stdin=reader)
    wait_for_file("ready")
    os.write(writer, text)
    touch("go")
    assert_complaint(finish(memoize), "memoize", "stdin", status=0)
    assert cache_files() == []
    os.close(reader)
    os.close(writer)


def test_input_that_arrives_and_is_not_read_does_not_prevent_caching(spawn):
    memoize = spawn("memoize", *GATED, stdin=subprocess.PIPE)
    wait_for_file("runs")
    os.write(memoize.stdin.fileno(), b"for the loop\n")
    touch("go")
    memoize.wait()
    assert outcome(finish(memoize)) == (0, "first\nsecond\n", "")
    assert len(cache_files()) == 1


def test_renewal_holds_no_descriptor_of_the_callers():
    command = (
        "sh",
        "-c",
        f"echo hi; test -e runs || exec echo >runs; : >began; {await_file('go')}",
    )
    run("memoize", *command)
    reader, writer = os.pipe()
    run("memoize", "--refresh-after", "0", *command, pass_fds=[writer])
    os.close(writer)
    wait_for_file("began")
    is_closed = bool(select.select([reader], [], [], 0)[0])
    os.close(reader)
    touch("go")
    run("memoize", "-r", *command)  # It waits for the renewal to end.
    assert is_closed


def test_renewal_keeps_an_entry_fit_for_a_loop():
    Path("list").write_text("a\n")
    script = "memoize $1 sh -c 'echo >>runs; wc -l <runs' <list"
    assert sh(script, "").stdout == sh(script, "--refresh-after=0").stdout == "1\n"
    wait_until(lambda: sh(script, "-c").stdout == "2\n")


@pytest.mark.parametrize("option", ["--dep", "--hash"])
@pytest.mark.parametrize(
    "change", ["echo B >d/f; echo A >d/f; touch -d @5 d/f", ": >d/g", "rm d/f"]
)
def test_dependency_that_changes_during_the_run_prevents_caching(option, change):
    sh("mkdir d; echo A >d/f")
    result = run("memoize", option, "d", "sh", "-c", f"{change}; echo out")
    assert_complaint(result, "memoize", "changed during the run: 'd/", status=0)
    assert (result.stdout, cache_files()) == ("out\n", [])


@pytest.mark.parametrize("removal", [("--forget", *GATED), ("--clear",)])
def test_removal_is_not_undone_by_a_run_under_way(spawn, removal):
    memoize = start_gated(spawn)
    assert outcome(run("memoize", *removal)) == (0, "", "")
    touch("go")
    assert outcome(finish(memoize)) == (0, "second\n", "")
    assert os.listdir("cache") == []


def test_caller_says_that_it_waits_behind_a_refresh(spawn):
    hang = f"echo $PPID >pid && {await_file('go')}"
    command = ("sh", "-c", f"test -e runs && {hang}; echo >>runs; date")
    run("memoize", *command)
    run("memoize", "--refresh-after", "0", *command)
    wait_for_file("pid")
    waiter = spawn("memoize", "-t", "0", *command)
    line = waiter.stderr.readline().decode()
    touch("go")
    assert line == f"memoize: waiting for a refresh of this entry by pid {Path('pid').read_text()}"
    assert (finish(waiter).returncode, times_run()) == (0, 2)


def test_caller_says_that_it_waits_behind_a_cancelled_run(spawn):
    cancelled = start_gated(spawn)
    run("memoize", "--forget", *GATED)
    waiter = spawn("memoize", *GATED)
    line = waiter.stderr.readline()
    touch("go")
    assert line == b"memoize: waiting for an earlier run of this command to end\n"
    assert (finish(cancelled).returncode, finish(waiter).returncode, times_run()) == (0, 0, 2)


def test_caller_says_nothing_behind_a_run_that_has_just_ended(spawn):
    spawn(
        need("flock"), ".entry.partial", "sh", "-c", f":>.entry.partial.about; {await_file('go')}"
    )
    wait_for_file(".entry.partial.about")
    waiter = spawn("memoize", "-v", "-f", "entry", "echo", "hi", bufsize=0)
    assert b"waiting for another run" in waiter.stderr.readline()
    os.unlink(".entry.partial")
    os.unlink(".entry.partial.about")
    time.sleep(2)  # A notice would be due after one second.
    touch("go")
    result = finish(waiter)
    assert (result.stdout, "earlier run" in result.stderr) == ("hi\n", False)


# memoize, which stops after its Nth rename until the file `go` exists.
PAUSING = """
import os, sys, time
from runutils.memoize.main import main
rename, left = os.rename, [int(sys.argv.pop(1))]
def pausing(*paths):
    rename(*paths)
    left[0] -= 1
    if not left[0]:
        open("paused", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
os.rename = pausing
main()
"""
NUMBERED = ("--stderr", "sh", "-c", "echo >>runs; wc -l <runs; wc -l <runs >&2")


def pause_in_commit(spawn, renames):
    run("memoize", *NUMBERED)
    writer = spawn(sys.executable, "-c", PAUSING, renames, "-r", *NUMBERED)
    wait_for_file("paused")
    return writer


def test_overtaken_writer_does_not_lend_its_stderr(spawn):
    writer = pause_in_commit(spawn, "2")
    later = spawn("memoize", "-r", *NUMBERED)
    wait_until(lambda: times_run() == 3 or is_waiting_for_a_lock(later.pid))
    touch("go")
    assert [finish(each).returncode for each in (writer, later)] == [0, 0]
    assert outcome(run("memoize", "-c", *NUMBERED)) == (0, "3\n", "3\n")


def is_waiting_for_a_lock(pid):
    rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    return any("->" in row and str(pid) in row for row in rows)


@pytest.mark.parametrize("renames", ["1", "2"])
def test_reader_in_the_middle_of_a_commit_gets_one_run(spawn, renames):
    writer = pause_in_commit(spawn, renames)
    reader = spawn("memoize", "-c", *NUMBERED)
    wait_until(lambda: is_waiting_for_a_lock(reader.pid))
    touch("go")
    assert outcome(finish(reader)) == outcome(finish(writer)) == (0, "2\n", "2\n")


@pytest.mark.parametrize("renames", ["1", "2"])
def test_writer_killed_in_the_middle_of_a_commit_leaves_a_miss(spawn, renames):
    writer = pause_in_commit(spawn, renames)
    writer.kill()
    finish(writer)
    assert outcome(run("memoize", *NUMBERED)) == (0, "3\n", "3\n")


@pytest.mark.parametrize("renames", ["1", "2"])
def test_forget_in_the_middle_of_a_commit_holds(spawn, renames):
    writer = pause_in_commit(spawn, renames)
    run("memoize", "--forget", *NUMBERED)
    touch("go")
    assert finish(writer).returncode == 0
    assert os.listdir("cache") == []


def unpack_sample(release):
    with tarfile.open(Path(__file__).parents[1] / f"data/memoize-{release}.tar.gz") as archive:
        for member in archive:
            Path(member.name).parent.mkdir(parents=True, exist_ok=True)
            Path(member.name).write_bytes(archive.extractfile(member).read())


def test_the_sample_with_programs_and_unread_input_opens():
    unpack_sample("2.0.0")
    assert outcome(run("memoize", "-c", "/bin/sh", "-c", "echo plain")) == (0, "plain\n", "")
    labelled = "--any-dir", "-l", "job", "--stderr", "/bin/sh", "-c", "echo o; echo e >&2"
    assert outcome(run("memoize", "-c", *labelled, input="x")) == (0, "o\n", "e\n")
    assert " echo named\n" in run("memoize", "--list").stdout


def test_the_sample_with_a_programs_version_and_generated_paths_opens():
    unpack_sample("3.0.0")
    line = "memoize", "-c", "--any-dir", "--stderr", "--generates", "out", "./build"
    assert outcome(run(*line)) == (0, "o\n", "e\n")
    assert (Path("out/file").read_text(), os.readlink("out/link")) == ("built\n", "file")
    Path("build").write_text("edited")
    assert_complaint(run(*line), "memoize", "its program has changed")


@pytest.mark.parametrize("release", ["1.0.0", "1.1.0"])
def test_entries_of_earlier_releases_are_found(release):
    unpack_sample(release)
    here = os.getcwd()

    def find(*argv, **options):
        return run("memoize", "-c", *argv, **options)

    assert outcome(find("--any-dir", "echo", "plain")) == (0, "plain\n", "")
    assert_complaint(find("echo", "plain"), "memoize", "--any-dir")
    assert_complaint(find("--any-dir", "echo", "plain", input="x"), "memoize", "without input")
    assert find("--any-dir", "-l", "job", "--stdin", "cat", input="in\n").stdout == "in\n"
    for directory in f"{here}/cache", os.path.relpath("cache", "/"):
        assert find("-d", directory, "pwd", cwd="/").stdout == "/\n"
    if release == "1.1.0":
        failing = ("--stderr", "--cache-failure", "1h", "sh", "-c", "echo o; echo e >&2; exit 3")
        assert outcome(find("--any-dir", *failing)) == (3, "o\n", "e\n")
        Path("f").write_text("a\n")
        assert find("--any-dir", "--hash", "f", "cat", "f").stdout == "a\n"


def test_details_in_an_attribute_are_listed():
    os.mkdir("cache")
    entry = Path("cache", f"{'0' * 64}.stdout")
    entry.write_text("hi\n")
    try:
        os.setxattr(entry, "user.memoize.about", b"3 0 8 -1\n\0echo\0hi")
    except OSError:
        pytest.skip("needs extended attributes")
    assert run("memoize", "--list").stdout.endswith(" echo hi\n")

"""spew -o: when the file is replaced, and what it keeps."""

import json
import os
import re
import signal
import stat
import struct
import sys
from pathlib import Path

import pytest

from tests.support.helpers import (
    finish,
    need,
    outcome,
    run,
    sh,
    wait_for_file,
)

FILE = Path("out/f")
SPEW = ("spew", "-o", str(FILE))
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(autouse=True)
def old_file():
    FILE.parent.mkdir()
    FILE.write_text("old\n")


def assert_holds(text):
    assert (FILE.read_text(), os.listdir("out")) == (text, ["f"])


def access():
    status = FILE.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def python(setup, *arguments):
    """spew, in an interpreter that first runs that code."""
    imports = "import os, runutils.spew.main, runutils.spew.outfile; from runutils import spew"
    script = f"{imports}; {setup}; spew.main.main()"
    return sys.executable, "-c", script, "-o", str(FILE), *arguments


@pytest.mark.parametrize("between", ["", "prefix", "timeout 1h", "retry -n 2 --ok 7"])
@pytest.mark.parametrize("gate", ["ratelimit", "sqlock -u file://$PWD/locks --hold 0"])
def test_a_skip_keeps_the_file(gate, between):
    busy = "-E 7" if "--ok" in between else ""
    for text in "first", "second":
        result = sh(f"spew -o {FILE} {between} {gate} -s {busy} -i 1h -l job echo {text}")
        assert outcome(result) == (0, "", "")
    assert FILE.read_text().endswith("first\n")


def test_a_refusal_with_status_0_keeps_the_file():
    assert run("once", "-l", "a", *SPEW, "once", "-fE0", "-l", "a", "true").returncode == 0
    assert_holds("old\n")


def test_a_cached_result_replaces_the_file():
    run("memoize", "echo", "new")
    assert outcome(run(*SPEW, "memoize", "echo", "new")) == (0, "", "")
    assert_holds("new\n")


@pytest.mark.parametrize("stack", ["retry -d0 spew -o out/f", "spew -o out/f retry -d0"])
def test_only_the_last_attempt_lands_and_runlog_hears_of_all(stack):
    script = "echo $RETRY_ATTEMPT; test $RETRY_ATTEMPT = 3"
    assert sh(f'runlog -l job {stack} sh -c "$1" >/dev/null 2>&1', script).returncode == 0
    assert_holds("3\n")
    (record,) = json.loads(run("runlog", "--list", "-l", "job", "--json").stdout)
    assert (record["outcome"], record["attempts"]) == ("ok", 3)


def test_a_watchdog_outside_sees_progress():
    ticks = "for n in $(seq 25); do printf .; sleep 0.1; done"
    assert outcome(run("watchdog", "-i", "2s", *SPEW, "sh", "-c", ticks)) == (0, "", "")
    assert_holds("." * 25)


@pytest.mark.parametrize(
    ("setup", "number"),
    [
        ("pass", signal.SIGKILL),
        ("pass", signal.SIGTERM),
        ("os.O_TMPFILE = os.O_DIRECTORY", signal.SIGTERM),
    ],
)
def test_a_signal_leaves_the_old_file_alone_even_if_the_command_exits_0(spawn, setup, number):
    script = "trap 'exit 0' TERM; echo half; : >up; while :; do sleep 0.02; done"
    spew = spawn(*python(setup, "sh", "-c", script))
    wait_for_file("up")
    spew.send_signal(number)
    assert finish(spew).returncode == -number
    assert_holds("old\n")


def test_it_works_without_unnamed_files():
    assert outcome(run(*python("os.O_TMPFILE = os.O_DIRECTORY", "echo", "new"))) == (0, "", "")
    assert_holds("new\n")


def test_any_size_needs_neither_memory_nor_a_spool():
    script = f"ulimit -d 32768; TMPDIR=missing spew -o {FILE} head -c 300000000 /dev/zero"
    assert outcome(sh(script)) == (0, "", "")
    assert FILE.stat().st_size == 300000000
    FILE.unlink()


def test_the_file_is_synced_before_the_rename_and_its_directory_after():
    run(need("strace"), "-fyo", "trace", "-e", "trace=fsync,/rename", *SPEW, "echo", "new")
    calls = Path("trace").read_text()
    assert re.search(r"fsync\(\d+<\S+/out/.*rename.*fsync\(\d+<\S+/out>", calls, re.DOTALL), calls


def test_an_acl_is_kept_and_none_is_inherited():
    # The owner, one named user, the group, the mask and others.
    entries = (1, 6, -1), (2, 4, NOBODY), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(FILE, "system.posix_acl_access", acl)
    run(*SPEW, "true")
    assert os.getxattr(FILE, "system.posix_acl_access") == acl
    os.removexattr(FILE, "system.posix_acl_access")
    os.setxattr("out", "system.posix_acl_default", acl)
    run(*SPEW, "true")
    assert "system.posix_acl_access" not in os.listxattr(FILE)


@as_root
def test_root_keeps_the_owner():
    os.chown(FILE, NOBODY, NOBODY)
    FILE.chmod(0o2750)
    run(*SPEW, "echo", "new")
    assert_holds("new\n")
    assert access() == (0o2750, NOBODY, NOBODY)


@as_root
def test_a_group_that_cannot_be_kept_gains_nothing():
    os.chown(FILE, NOBODY, NOBODY)
    FILE.chmod(0o6674)
    run(need("setpriv"), "--bounding-set=-chown", *SPEW, "echo", "new")
    assert_holds("new\n")
    assert access() == (0o644, 0, os.getegid())


@pytest.mark.parametrize("stream", [1, 2])
def test_a_file_that_is_our_own_stream_is_refused_before_anything_runs(stream):
    result = sh(f"spew -o {FILE} touch ran {stream}>>{FILE}")
    assert (result.returncode, os.path.exists("ran")) == (125, False)
    complaint = f"spew: --output is also our stdout or stderr: '{FILE}'\n"
    assert FILE.read_text() + result.stderr == f"old\n{complaint}"

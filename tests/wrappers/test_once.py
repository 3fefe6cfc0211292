"""once: never two holders, never a wedged lock."""

import hashlib
import json
import os
import signal
import subprocess
import time
from itertools import accumulate
from pathlib import Path

import filelock
import pytest

from tests.support.helpers import (
    assert_complaint,
    await_file,
    finish,
    need,
    outcome,
    run,
    sh,
    touch,
    wait_for_file,
    wait_until,
)

ONCE = ("once", "-d", ".", "-l", "job")
LOCK = Path(hashlib.sha256(b"job").hexdigest())
RECORD = Path(f"{LOCK}.holder")
RAN = (0, "ran\n", "")
SKIPPED = (0, "", "")


@pytest.fixture
def hold(spawn):
    """Start a command under a lock. It runs until `let_go`."""

    def hold(*locker):
        holder = spawn(*locker, "sh", "-c", "echo held; exec cat", stdin=subprocess.PIPE)
        assert holder.stdout.readline() == b"held\n"
        return holder

    return hold


@pytest.fixture
def queue(spawn):
    """Start a once, and return when it has found the lock busy."""

    def queue(*words):
        waiter = spawn(*ONCE, "-v", *words)
        assert b"waiting" in waiter.stderr.readline()
        return waiter

    return queue


def let_go(holder):
    """Its command ends when its input does."""
    finish(holder)


def attempt(*options):
    return run(*ONCE, *options, "echo", "ran")


def assert_busy(*options):
    result = attempt("-f", *options)
    assert_complaint(result, "once", "lock held elsewhere")
    assert result.stdout == ""


def age_record(hours, record=RECORD):
    then = time.time() - hours * 3600
    os.utime(record, (then, then))


def most_at_once(contenders):
    """From a log in which each command wrote 1 on entry and -1 on leaving."""
    steps = [int(step) for step in Path("log").read_text().split()]
    assert len(steps) == 2 * contenders
    return max(accumulate(steps))


def test_flock_keeps_once_out_until_it_ends(hold, queue):
    holder = hold(need("flock"), LOCK)
    assert_busy()
    waiter = queue("echo", "ran")
    let_go(holder)
    assert finish(waiter).stdout == "ran\n"


def test_filelock_keeps_once_out():
    with filelock.FileLock(LOCK):
        assert_busy()
    assert outcome(attempt("-f")) == RAN


def test_once_keeps_flock_and_filelock_out(hold):
    flock = (need("flock"), "-n", LOCK, "true")
    holder = hold(*ONCE)
    assert run(*flock).returncode == 1
    with pytest.raises(filelock.Timeout):
        filelock.FileLock(LOCK).acquire(timeout=0)
    let_go(holder)
    assert run(*flock).returncode == 0


@pytest.mark.parametrize(("contenders", "jobs"), [(40, 1), (40, 3)])
def test_contenders_all_run_and_never_overlap(contenders, jobs):
    job = ("-j", str(jobs), "sh", "-c", "echo 1 >>log; sleep 0.005; echo -1 >>log")
    assert outcome(sh(f'seq {contenders} | xargs -P0 -n1 "$@"', *ONCE, *job)) == (0, "", "")
    assert most_at_once(contenders) <= jobs


def test_no_overlap_while_the_lock_file_keeps_being_deleted():
    job = ("sh", "-c", f"echo 1 >>log; rm -f {LOCK}; sleep 0.02; echo -1 >>log")
    assert outcome(sh('seq 20 | xargs -P0 -n1 "$@"', *ONCE, *job)) == (0, "", "")
    assert most_at_once(20) == 1


@pytest.mark.parametrize("freed", range(3))
def test_a_waiter_takes_whichever_slot_comes_free(hold, queue, freed):
    holders = [hold(*ONCE, "-j3") for _ in range(3)]
    assert_busy("-j3")
    waiter = queue("-j3", "echo", "ran")
    let_go(holders.pop(freed))
    assert finish(waiter).stdout == "ran\n"
    for holder in holders:
        let_go(holder)


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
def test_a_wait_ends_on_a_timeout_or_a_signal_without_running(hold, queue, jobs):
    holders = [hold(*ONCE, jobs) for _ in range(int(jobs[2:]))]
    assert_complaint(attempt(jobs, "-t", "50ms"), "once", "timed out", status=124)
    for number in signal.SIGTERM, signal.SIGKILL:
        waiter = queue(jobs, "echo", "ran")
        waiter.send_signal(number)
        result = finish(waiter)
        assert result.returncode in (-number, 128 + number)
        assert result.stdout == ""
    waiter = queue(jobs, "echo", "ran")
    for holder in holders:
        let_go(holder)
    assert finish(waiter).stdout == "ran\n"


def test_refusal_names_the_holder_and_its_age(hold):
    holder = hold(*ONCE)
    age_record(2)
    assert_complaint(attempt("-f"), "once", f"lock held elsewhere by pid {holder.pid} for 2h0m")


def test_stuck_fails_only_past_its_limit_and_is_not_merely_busy(hold):
    hold(*ONCE)
    age_record(2)
    assert outcome(attempt("-s", "--stuck", "3h")) == SKIPPED
    assert_complaint(attempt("-s", "--stuck", "1h", "-E", "75"), "once", "stuck")


def test_stuck_looks_at_the_oldest_of_several_holders(hold):
    hold(*ONCE, "-j2")
    second = hold(*ONCE, "-j2")
    age_record(2, f"{LOCK}.1.holder")
    assert_complaint(attempt("-j2", "-s", "--stuck", "1h"), "once", f"pid {second.pid} ")


@pytest.mark.parametrize(
    "damage",
    [RECORD.unlink, lambda: RECORD.write_bytes(b"\xff junk"), lambda: age_record(-24)],
    ids=["deleted", "garbled", "future"],
)
def test_a_damaged_record_does_not_free_the_lock(hold, damage):
    hold(*ONCE)
    damage()
    assert_busy()
    assert outcome(attempt("-s", "--stuck", "1h")) == SKIPPED


@pytest.mark.parametrize("locker", [ONCE, ("flock", LOCK)], ids=["once", "flock"])
def test_a_stale_record_is_not_blamed_on_the_next_holder(hold, locker):
    RECORD.write_text(f"{os.getpid()}\n")
    age_record(48)
    hold(need(locker[0]), *locker[1:])
    assert outcome(attempt("-s", "--stuck", "1h")) == SKIPPED


@pytest.mark.parametrize("fuse", "10")
@pytest.mark.parametrize(
    "ancestors",
    [
        ONCE,
        (*ONCE, "sh", "-c", '"$@"; exit', "sh"),
        (*ONCE, "sh", "-c", f'rm {LOCK}; "$@"; exit', "sh"),
        ("flock", "-o", LOCK),
    ],
    ids=["parent", "grandparent", "deleted", "flock"],
)
def test_an_ancestors_lock_is_refused_not_awaited(ancestors, fuse):
    need(ancestors[0])
    result = run(*ancestors, *ONCE, "echo", "ran", env={"RUNUTILS_FUSE": fuse})
    assert_complaint(result, "once", "ancestor")


def test_a_descendant_waits_for_a_slot_that_a_stranger_holds(hold, spawn):
    stranger = hold(*ONCE, "-j2")
    nested = spawn(*ONCE, "-j2", *ONCE, "-j2", "-v", "echo", "ran")
    assert b"waiting for" in nested.stderr.readline()
    let_go(stranger)
    assert finish(nested).stdout == "ran\n"


def test_the_lock_outlives_a_killed_wrapper_until_the_command_ends(hold, queue):
    holder = hold(*ONCE)
    holder.kill()
    holder.wait()
    assert_busy()
    age_record(2)
    assert_complaint(attempt("-s", "--stuck", "1h"), "once", "stuck")
    waiter = queue("echo", "ran")
    let_go(holder)
    assert finish(waiter).stdout == "ran\n"


def test_a_daemon_does_not_keep_the_lock():
    daemon = f"(: >up; {await_file('stop')}; : >gone) >/dev/null 2>&1 &"
    assert run(*ONCE, "sh", "-c", daemon).returncode == 0
    wait_for_file("up")
    assert outcome(attempt("-f")) == RAN
    touch("stop")
    wait_for_file("gone")


def test_a_stopped_command_keeps_the_lock_and_can_be_ended(spawn):
    holder = spawn(*ONCE, "sh", "-c", "echo $$; kill -STOP $$")
    status = Path(f"/proc/{int(holder.stdout.readline())}/status")
    wait_until(lambda: "(stopped)" in status.read_text())
    assert_busy()
    holder.terminate()
    assert finish(holder).returncode == 143
    assert outcome(attempt("-f")) == RAN


def test_a_command_that_ignores_term_keeps_the_lock(hold):
    holder = hold(*ONCE, "sh", "-c", 'trap "" TERM; exec "$@"', "sh")
    holder.terminate()
    assert_busy()
    assert finish(holder).returncode == 0


def test_deleting_the_lock_file_lets_nobody_in(hold, queue):
    holder = hold(*ONCE)
    early = queue("echo", "ran")
    LOCK.unlink()
    assert_busy()
    late = queue("echo", "ran")
    let_go(holder)
    assert [finish(waiter).stdout for waiter in (early, late)] == ["ran\n"] * 2


def test_deleting_the_lock_file_of_a_killed_once_lets_nobody_in(hold, queue):
    holder = hold(*ONCE)
    holder.kill()
    holder.wait()
    wait_until(lambda: "by pid" in attempt("-f").stderr)
    LOCK.unlink()
    assert_busy()
    waiter = queue("echo", "ran")
    let_go(holder)
    assert finish(waiter).stdout == "ran\n"


@pytest.mark.parametrize("hours", [48, -48])
def test_leftover_files_bar_nobody_and_the_lock_file_is_kept(hours):
    for path in LOCK, RECORD:
        path.write_text("1\n")
        age_record(hours, path)
    before = LOCK.stat()
    assert outcome(attempt("-s", "--stuck", "1h")) == RAN
    assert (LOCK.stat().st_ino, LOCK.stat().st_mtime) == (before.st_ino, before.st_mtime)


def listed():
    return json.loads(run("once", "-d", ".", "--list", "--json").stdout)


def test_list_shows_each_slot_and_keeps_the_command_private(hold):
    holders = [hold(*ONCE, "-j2") for _ in range(2)]
    assert [(each["label"], each["pid"], each["command"][0]) for each in listed()] == [
        ("job", holder.pid, "sh") for holder in holders
    ]
    assert Path(f"{LOCK}.command").stat().st_mode & 0o077 == 0
    assert int(RECORD.read_bytes()) == holders[0].pid
    for holder in holders:
        let_go(holder)
    assert listed() == []


def test_the_recorded_command_has_no_password(hold):
    hold(*ONCE, "env", "DB=mysql://me:s3cret@db.invalid/x")
    assert listed()[0]["command"][1] == "DB=mysql://me:***@db.invalid/x"
    assert b"s3cret" not in Path(f"{LOCK}.command").read_bytes()


def test_list_shows_a_holder_that_recorded_only_its_pid(hold):
    holder = hold(*ONCE)
    Path(f"{LOCK}.command").write_text("1\0stale\0true\0")
    (found,) = listed()
    assert (found["label"], found["command"], found["pid"]) == (None, None, holder.pid)


def test_list_shows_the_guard_of_a_killed_once(hold):
    holder = hold(*ONCE)
    holder.kill()
    holder.wait()
    (found,) = wait_until(lambda: [each for each in listed() if each["label"]])
    assert found["label"] == "job"
    assert Path(f"/proc/{found['pid']}/comm").read_text() == "lock-guard\n"
    holder.stdin.close()
    wait_until(lambda: listed() == [])

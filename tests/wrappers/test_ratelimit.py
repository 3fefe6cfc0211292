"""ratelimit: the window holds, whatever the callers and the state files do."""

import fcntl
import hashlib
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.support.helpers import (
    assert_complaint,
    finish,
    outcome,
    run,
    sh,
    times_run,
    wait_for_file,
    wait_until,
)

RATELIMIT = ("ratelimit", "-d", "state", "-l", "job")
STAMP = Path("state", hashlib.sha256(b"job").hexdigest())
HOUR = 3600


def attempt(*options):
    return run(*RATELIMIT, *options, "echo", "ran")


def stamp(seconds_ago, path=STAMP):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.utime(path, (time.time() - seconds_ago,) * 2)


def start_waiter(spawn, interval):
    waiter = spawn(*RATELIMIT, "-v", "-i", interval, "echo", "ran")
    assert b"waiting" in waiter.stderr.readline()
    return waiter


@pytest.mark.parametrize("count", [1, 4])
def test_parallel_waiters_keep_to_the_window(count):
    """A command starts a varying time after its stamp, so each notes the stamps that it sees."""
    callers, interval = 12 * count, 150_000_000
    look = f"date +%s%N >>starts; stat -c %.9Y {STAMP} {STAMP}.[0-9] >>stamps"
    options = ("-n", str(count), "-i", f"{interval}ns", "sh", "-c", look)
    for suffix in "", ".1", ".2", ".3":
        stamp(HOUR, Path(f"{STAMP}{suffix}"))
    began = time.time_ns()
    assert outcome(sh(f'seq {callers} | xargs -P0 -n1 "$@"', *RATELIMIT, *options)) == (0, "", "")
    starts = sorted(map(int, Path("starts").read_text().split()))
    assert len(starts) == callers
    assert all(start >= began + turn // count * interval for turn, start in enumerate(starts))
    seen = set(map(int, Path("stamps").read_text().replace(".", "").split()))
    stamps = sorted(each for each in seen if each >= began)
    gaps = [late - early for early, late in zip(stamps, stamps[count:], strict=False)]
    assert min(gaps) >= interval


@pytest.mark.parametrize("count", [1, 5])
def test_a_crowd_gets_exactly_its_count(count):
    job = ("-s", "-i", "1h", "-n", str(count), "echo", "ran")
    assert outcome(sh('seq 40 | xargs -P0 -I{} "$@"', *RATELIMIT, *job)) == (0, "ran\n" * count, "")


def test_a_long_pause_earns_no_extra_starts():
    stamp(100 * HOUR)
    stamp(100 * HOUR, Path(f"{STAMP}.1"))
    assert [attempt("-s", "-n2", "-i1h").stdout for _ in range(3)] == ["ran\n", "ran\n", ""]


def test_a_run_sets_the_oldest_stamp_and_a_refusal_counts_from_the_next():
    files = [STAMP, Path(f"{STAMP}.1"), Path(f"{STAMP}.2")]
    for file, hours in zip(files, (1, 20, 4.5), strict=True):
        stamp(hours * HOUR, file)
    assert attempt("-f", "-n3", "-i10h").stdout == "ran\n"
    assert [(time.time() - file.stat().st_mtime) // HOUR for file in files] == [1, 0, 4]
    assert_complaint(attempt("-f", "-n3", "-i10h"), "ratelimit", "cooldown 5h")


@pytest.mark.parametrize("mode", ["-s", "-f", "-t20ms"])
def test_being_turned_away_spends_nothing(mode):
    stamp(60)
    before = STAMP.stat().st_mtime_ns
    assert attempt(mode, "-i1h").stdout == ""
    assert STAMP.stat().st_mtime_ns == before


def test_others_are_answered_while_one_waits(spawn):
    stamp(0)
    start_waiter(spawn, "1h")
    assert outcome(attempt("-s", "-i1h")) == (0, "", "")
    assert_complaint(attempt("-f", "-i1h"), "ratelimit", "cooldown")
    assert_complaint(attempt("-t50ms", "-i1h"), "ratelimit", "timed out", status=124)
    assert attempt("-l", "other").stdout == "ran\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_waiter_spends_nothing_and_holds_up_nobody(spawn, number):
    stamp(60)
    before = STAMP.stat().st_mtime_ns
    waiter = start_waiter(spawn, "1h")
    waiter.send_signal(number)
    assert finish(waiter).stdout == ""
    assert STAMP.stat().st_mtime_ns == before
    stamp(0)
    assert attempt("-i300ms").stdout == "ran\n"


def test_a_wrapper_killed_during_the_run_has_counted_its_start():
    assert run(*RATELIMIT, "sh", "-c", "kill -KILL $PPID").returncode == -signal.SIGKILL
    assert_complaint(attempt("-f", "-i1h"), "ratelimit", "cooldown")


def test_a_stamp_from_the_future_costs_one_interval():
    stamp(-1000 * HOUR)
    assert_complaint(attempt("-f", "-i1h"), "ratelimit", "cooldown 1h0m0s remaining")
    assert STAMP.stat().st_mtime <= time.time()
    stamp(-1000 * HOUR)
    assert outcome(attempt("-i100ms")) == (0, "ran\n", "")


def test_deleting_the_stamp_lifts_the_limit():
    stamp(0)
    STAMP.unlink()
    assert [attempt("-s", "-i1h").stdout for _ in range(2)] == ["ran\n", ""]


def test_a_waiter_survives_the_loss_of_its_directory(spawn):
    stamp(-HOUR)  # Counted from when the waiter first looks, however late that is.
    waiter = start_waiter(spawn, "1s")
    wait_for_file(f"{STAMP}.queue")
    os.rename("state", "removed")
    result = finish(waiter)
    assert result.stdout == "ran\n", result.stderr


def test_a_claim_survives_the_loss_of_its_directory(spawn):
    os.mkdir("state")
    lock = os.open("state", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    caller = spawn(*RATELIMIT, "echo", "ran")
    blocked = re.compile(rf"-> FLOCK +\w+ +WRITE +{caller.pid} ")
    wait_until(lambda: blocked.search(Path("/proc/locks").read_text()))
    os.rename("state", "removed")
    os.close(lock)
    assert outcome(finish(caller)) == (0, "ran\n", "")
    assert STAMP.exists()


@pytest.mark.parametrize("fuse", "10")
@pytest.mark.parametrize("once_directory", ["locks", "state"], ids=["apart", "shared"])
def test_once_around_ratelimit_under_cron(once_directory, fuse):
    path = f"{os.path.dirname(shutil.which('once'))}:/usr/bin:/bin"
    cron = ("env", "-i", f"PATH={path}", f"RUNUTILS_FUSE={fuse}")
    directories = (f"ONCE_DIR={once_directory}", "RATELIMIT_DIR=state")
    line = "once -s -l job -- ratelimit -s -i 6h -l job -- sh -c 'echo >>runs'"

    def runs_after(callers):
        result = sh(f'seq {callers} | xargs -P0 -n1 "$@"', *cron, *directories, "sh", "-c", line)
        assert outcome(result) == (0, "", "")
        return times_run()

    assert runs_after(10) == 1
    stamp(5 * HOUR)
    assert runs_after(1) == 1
    stamp(7 * HOUR)
    assert runs_after(10) == 2

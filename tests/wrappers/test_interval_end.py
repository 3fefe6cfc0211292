"""-s and -f wait out the very end of an interval."""

import os
import time
from pathlib import Path

import pytest

from runutils.common.state import gates
from runutils.ratelimit.main import TOOL
from tests.support.helpers import finish, outcome, run

DAILY = ("ratelimit", "-d", "stamps", "-l", "job", "-i1d")


def make_due(*times):
    """Fill one slot for each time, so that it comes free then."""
    for _ in times:
        run(*DAILY, f"-n{len(times)}", "true")
    slots = list(Path("stamps").iterdir())
    for slot, due in zip(slots, times, strict=True):
        os.utime(slot, (due - 86400, due - 86400))


@pytest.mark.parametrize(
    ("options", "interval", "patience"),
    [
        ("-s", 86400, 3),
        ("-f", 86400, 3),
        ("-s", 10, 0.5),
        ("-s -t1h", 86400, 3),
        ("-s -t1", 86400, 1),
        ("-f -t0", 86400, 0),
        ("-t0", 86400, 0),
    ],
)
def test_patience(options, interval, patience):
    _, arguments = TOOL.parse([*options.split(), "true"])
    assert gates.Gate(arguments).patience(interval) == patience


def test_more_than_the_end_is_skipped():
    make_due(time.time() + 60)
    assert outcome(run(*DAILY, "-s", "echo", "ran")) == (0, "", "")


def test_a_crowd_gets_each_slot_that_is_near_and_none_early(spawn):
    first = time.time() + 2
    make_due(first, first + 0.3, first + 600)
    callers = [spawn(*DAILY, "-s", "-n3", "date", "+%s.%N") for _ in range(5)]
    results = [finish(caller) for caller in callers]
    assert {(result.returncode, result.stderr) for result in results} == {(0, "")}
    early, late = sorted(float(result.stdout) for result in results if result.stdout)
    assert (early >= first, late >= first + 0.3) == (True, True)


@pytest.mark.parametrize(
    ("age", "interval", "seconds"), [(60.004, 60, 0.004), (70, 60, 0.02), (1.5, 1, 0.001)]
)
def test_only_a_moment_of_oversleeping_is_forgiven(age, interval, seconds):
    assert gates.overslept(age, interval) == pytest.approx(seconds)

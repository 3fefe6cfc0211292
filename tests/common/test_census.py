"""Finding a lock's taker, and when that takes a look at every process."""

import fcntl
import os
from pathlib import Path

import pytest

from common.process import processes
from common.state.census import Census
from tests.support.helpers import run


@pytest.fixture
def scans(monkeypatch):
    seen = []
    living = processes.living
    monkeypatch.setattr(processes, "living", lambda: seen.append(1) or living())
    return seen


def test_a_missing_file_needs_no_scan(scans):
    assert (Census().taker("lock"), len(scans)) == (None, 0)


def test_a_lock_that_the_kernel_lists_needs_no_scan(scans):
    if run("stat", "-fc%T", ".").stdout == "btrfs\n":
        pytest.skip("/proc/locks misnames the devices of btrfs")
    with open("lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert (Census().taker("lock"), len(scans)) == (os.getpid(), 0)


def test_free_locks_share_one_scan(scans):
    census = Census()
    for name in "a", "b":
        Path(name).touch()
        assert census.taker(name) is None
    assert len(scans) == 1

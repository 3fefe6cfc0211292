"""Whatever waits uses no CPU."""

import os
import time
from pathlib import Path

from tests.support.helpers import TIMEOUT, run
from tests.support.nq_jobs import nq
from tests.support.sandbox import marked_processes

SETTLING, WATCHING = 4, 5
# A heartbeat each second passes; a loop that polls does not.
MOST_MILLISECONDS = 5.3
SLEEP = "sleep 600"
IDLERS = [
    *(f"{tool} {SLEEP}" for tool in ("spew", "retry -t 1h", "prefix", "prefix --pty", "watchdog")),
    # One holds, and the others wait.
    *(f"{gate} {SLEEP}" for gate in ("once", "once -j 2 -l two", "memoize", "sqlock -w") * 3),
    *[f"ratelimit -i 1h {SLEEP}"] * 3,
    f"spew memoize retry prefix {SLEEP}",
    "retry -d 1h false",
    "nq -w",
    "nqtail -f",
]


def milliseconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6


def assert_all_idle(mark, processes):
    time.sleep(SETTLING)
    names = {pid: name for pid, name in marked_processes(mark).items() if "redis-ser" not in name}
    before = {pid: milliseconds(pid) for pid in names}
    time.sleep(WATCHING)
    used = sorted((milliseconds(pid) - before[pid], name) for pid, name in names.items())
    ended = [process.args for process in processes if process.poll() is not None]
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait(TIMEOUT)
    print(f"{len(used)} processes; in {WATCHING} s the busiest used {used[-1][0]:.2f} ms")
    assert not ended
    assert [each for each in used if each[0] > MOST_MILLISECONDS] == []


def test_wrappers_and_waiters(spawn, mark, monkeypatch):
    monkeypatch.setenv("SQLOCK_URL", f"file://{os.getcwd()}/locks")
    for jobs in "1112":
        nq("-j", jobs, *SLEEP.split())
    try:
        assert_all_idle(mark, [spawn(*line.split()) for line in IDLERS])
    finally:
        run("nq", "-k", "--all")


def test_a_server_its_waiter_and_its_worker(spawn, mark, lq):
    lq.ok("POST", "/a", b"line")
    lq.ok("POST", "/a/to/b?lease=1h")
    waiter = lq.client()
    waiter.send_request("POST", "/empty/shift?wait=1h")
    assert_all_idle(mark, [spawn("lq", "work", "-j", "4", f"{lq.url}/q", "--", "true")])
    waiter.close()

"""The benchmark's rows at ten times their size. These are timed, so they want a quiet machine."""

import os
import shutil
import time

import pytest

from bench import jobs, lines
from bench.measure import in_turn, megabytes, shell, show, time_once, write_lines
from bench.wrappers import peak_megabytes
from tests.support.helpers import need

# Ten times the work, with room for noise and for outgrowing the processor's caches.
MOST_GROWTH = 15
MOST_EXTRA_MEGABYTES = 2


@pytest.fixture(autouse=True)
def _leave_no_gigabytes(tmp_path):
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """4M lines, and the same ten times over."""
    directory = tmp_path_factory.mktemp("bulk")
    small, large = write_lines(directory / "small", 4_000_000), directory / "large"
    with open(large, "wb") as file:
        file.writelines([small.read_bytes()] * 10)
        os.fsync(file.fileno())
    yield str(small), str(large)
    shutil.rmtree(directory)


def assert_linear(small, large, most_growth=MOST_GROWTH):
    print(f"{show(small)}, then {show(large)}: {large / small:.1f} times")
    assert large / small <= most_growth


@pytest.mark.parametrize(
    "wrapper",
    ["prefix", "prefix -p %n", "prefix -p %e", "watchdog", "spew", "memoize", "memoize -r"],
)
def test_bulk(wrapper, files):
    need("/usr/bin/time")
    commands = {file: [*wrapper.split(), "cat", file] for file in files}
    small, large = map(peak_megabytes, commands.values())
    print(f"{small:.1f} MB, then {large:.1f} MB")
    assert large <= small + MOST_EXTRA_MEGABYTES
    times = [min(time_once(command) for _ in range(2)) for command in commands.values()]
    shutil.rmtree(os.environ["XDG_RUNTIME_DIR"])
    assert_linear(*times)


def test_starts():
    """Each has new arguments, so that state piles up."""
    words = "spew memoize retry prefix ratelimit -i 0 watchdog once"
    assert_linear(*(time_once(shell(f"seq {n} | xargs -n1 {words} echo {n}")) for n in (30, 300)))


def test_an_nq_job_beside_old_logs():
    for count in 10_000, 100_000:
        jobs.fill_with_logs(str(count), count)
    commands = {directory: jobs.one_job("nq", directory) for directory in ("10000", "100000")}
    assert_linear(*in_turn(commands, rounds=9).values())


def test_waiting_nq_jobs(monkeypatch):
    few = jobs.pss_of_a_waiting_job()
    monkeypatch.setattr(jobs, "WAITING", 10 * jobs.WAITING)
    many = jobs.pss_of_a_waiting_job()
    print(f"{few:.2f} MB each, then {many:.2f} MB")
    assert many <= 1.1 * few


def test_lq_lines():
    need("curl")
    times, sizes = [], []
    for count in lines.LINES, 10 * lines.LINES:
        write_lines("lines", count)
        with lines.lq("--max-body", "1G") as (server, url):
            started = time.perf_counter()
            assert lines.curl("-T", "lines", f"{url}/q") == f"{count}\n"
            times.append(time.perf_counter() - started)
            sizes.append(megabytes(server.pid, "status", "VmHWM:"))
    print(f"{sizes[0]:.0f} MB, then {sizes[1]:.0f} MB")
    assert sizes[1] <= 10 * sizes[0]
    assert_linear(*times, most_growth=19)


def test_lq_clients(monkeypatch):
    need("curl")
    need("wrk")
    write_lines("lines", lines.LINES)
    waits = []
    with lines.lq() as (_, url):
        for clients in 32, 320:
            monkeypatch.setattr(lines, "CLIENTS", str(clients))
            waits.append(clients / lines.shifts(url)[0])
    assert_linear(*waits)

"""nq: the cost of a job, and of one that waits."""

import os
import time
from pathlib import Path

from bench.measure import compared, in_turn, megabytes, missing, output_of, shell, sized
from common.jobs import joblog
from common.jobs.jobid import JobId
from common.process import processes

C_NQ = "/usr/bin/nq"
WAITING = 20


def fill_with_logs(directory, count):
    Path(directory).mkdir()
    start = time.time_ns() // 10**6 - count
    log = joblog.header(["true"]) + joblog.STARTED + joblog.status_line(0)
    for number in range(count):
        Path(directory, JobId.of(start + number, 4000 + number)).write_bytes(log)


def one_job(program, directory):
    return shell(f"export NQDIR={directory}; {program} -c true && {program} -w")


def pss_of_a_waiting_job(jobs=1):
    """The job's process and its supervisor's."""
    ids = [
        output_of("nq", "--dir", "waiting", f"-j{jobs}", "sleep", "600")
        for _ in range(WAITING + jobs)
    ]
    try:
        time.sleep(1)
        pids = [int(job_id.partition(".")[2]) for job_id in ids[jobs:]]
        pids += [processes.parent_of(pid) for pid in pids]
        return sum(megabytes(pid, "smaps_rollup", "Pss:") for pid in pids) / WAITING
    finally:
        output_of("nq", "--dir", "waiting", "-k", "--all")


def nq():
    fill_with_logs("full", 10_000)
    commands = {"empty": one_job("nq", "empty"), "full": one_job("nq", "full")}
    if os.path.exists(C_NQ):
        fill_with_logs("c-full", 10_000)
        commands |= {"C empty": one_job(C_NQ, "c-empty"), "C full": one_job(C_NQ, "c-full")}
    if has_spooler := not missing("", "tsp"):
        os.environ["TS_SOCKET"] = os.path.abspath("spooler")
        commands["tsp"] = shell("tsp -n true >/dev/null && tsp -w")
    try:
        times = in_turn(commands, rounds=40)
    finally:
        if has_spooler:
            output_of("tsp", "-K")
    work = "an nq job beside 10,000 old logs"
    yield compared(work, times["full"], "beside none", times["empty"], at_most=2)
    yield missing(work, C_NQ) or compared(work, times["full"], "C nq", times["C full"])
    work = "an nq job, submitted and waited for"
    yield missing(work, C_NQ) or compared(work, times["empty"], "C nq", times["C empty"])
    yield missing(work, "tsp") or compared(work, times["empty"], "task-spooler", times["tsp"])
    yield sized(f"a waiting nq job, one of {WAITING} (PSS)", pss_of_a_waiting_job(), 0.5)


def batch():
    def each(count):
        return shell(f"export NQDIR=$(mktemp -dp .); seq {count} | nq -q -j2 --each true && nq -w")

    work, peer = "300 runs of `true` by `nq -j 2 --each`", "parallel -j2 --joblog log true"
    commands = {300: each(300)} | (
        {} if missing("", "parallel") else {peer: shell(f"seq 300 | {peer}")}
    )
    times = in_turn(commands, rounds=3) | in_turn({3000: each(3000)}, rounds=1)
    yield missing(work, "parallel") or compared(work, times[300], f"`{peer}`", times[peer], 2)
    yield compared("3,000 of them", times[3000], "300", times[300], at_most=12)
    yield sized(
        f"a job that waits with `-j 2`, one of {WAITING} (PSS)", pss_of_a_waiting_job(2), 0.6
    )

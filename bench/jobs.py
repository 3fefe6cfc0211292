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


def pss_of_a_waiting_job():
    """The job's process and its supervisor's."""
    ids = [output_of("nq", "--dir", "waiting", "sleep", "600") for _ in range(WAITING + 1)]
    try:
        time.sleep(1)
        pids = [int(job_id.partition(".")[2]) for job_id in ids[1:]]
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

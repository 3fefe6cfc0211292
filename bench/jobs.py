"""nq: the cost of a job, and of one that waits."""

import os
import resource
import tempfile
import time
from pathlib import Path

from bench.measure import compared, in_turn, megabytes, missing, output_of, shell, sized, time_once
from bench.wrappers import interpreter
from runutils.common.jobs import jobid, joblog, records
from runutils.common.system import proc, processes

C_NQ = "/usr/bin/nq"
WAITING = 20


def fill_with_logs(directory, count):
    Path(directory).mkdir()
    start = time.time_ns() // 10**6 - count
    log = joblog.header(["true"]) + b"\n" + joblog.status_line(0)
    for number in range(count):
        Path(directory, jobid.of(start + number, 4000 + number)).write_bytes(log)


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
        pids += [proc.parent_of(pid) for pid in pids]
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


def each(count):
    return shell(f"export NQDIR=$(mktemp -dp .); seq {count} | nq -q -j2 --each true && nq -w")


def spooled(count):
    """task-spooler takes 1,000 jobs at most, and then makes the submitter wait."""
    return shell(
        "export TMPDIR=$(mktemp -dp $PWD); export TS_SOCKET=$TMPDIR/s; tsp -S 2;"
        f" for n in $(seq {count}); do tsp true $n; done; tsp -w; tsp -K"
    )


def batch():
    for count in 900, 3000:
        work = f"{count:,} runs of `true` by `nq -j 2 --each`"
        peers = {
            "tsp": spooled(count),
            "parallel": shell(f"seq {count} | parallel -j2 --joblog log true"),
        }
        installed = {name: command for name, command in peers.items() if not missing("", name)}
        times = in_turn({"nq": each(count), **installed}, rounds=3 if count < 1000 else 1)
        for name, peer, target in ("tsp", "task-spooler", 1), ("parallel", "GNU parallel", 0.5):
            yield missing(work, name) or compared(work, times["nq"], peer, times[name], target)
    times = in_turn({count: each(count) for count in (1000, 10_000)}, rounds=1)
    yield compared("10,000 of them", times[10_000], "1,000", times[1000], at_most=12)
    yield sized(
        f"a job that waits with `-j 2`, one of {WAITING} (PSS)", pss_of_a_waiting_job(2), 0.6
    )


def waiting_list(count):
    """The seconds of each step on a paused list, and the megabytes of all its processes."""
    nq = f"nq --dir {tempfile.mkdtemp(dir='.')}"
    time_once(shell(f"{nq} --pause"))
    figures = {"queueing": time_once(shell(f"seq {count} | {nq} -q --each true"))}
    figures["-l"] = time_once(shell(f"{nq} -l 2>/dev/null"))
    ours = [p.pid for p in processes.living() if nq[9:].encode() in proc.read(p.pid, "cmdline")]
    figures["memory"] = sum(megabytes(pid, "status", "VmHWM:") for pid in ours)
    figures["-k"] = time_once(shell(f"{nq} -k --all"))
    figures["-w"] = time_once(shell(f"{nq} -w --status; test $? = 143"))
    return figures


def long_list():
    few, many = waiting_list(10_000), waiting_list(100_000)
    start = in_turn({"": [interpreter(), "-E", "-c", "pass"]}, rounds=20)[""]
    yield compared("queueing 100,000 lines", many["queueing"], "a start of Python", start, 80)
    yield sized("100,000 lines that wait", many["memory"], 60)
    for step in "-l", "-w", "-k":
        yield compared(f"`nq {step}` on them", many[step], "on 10,000", few[step], at_most=12)


def finished_list(count, has_logs=False):
    """A queue with a list of lines of 50 bytes that have succeeded, and their ids."""
    queue = Path(tempfile.mkdtemp(dir="."))
    (queue / ".nq").mkdir()
    start = records.now()
    name = jobid.of(start, jobid.LIST)
    numbers = range(1, count + 1)
    with open(queue / ".nq" / name, "wb") as record:
        record.write(records.encode([("argument", "true"), ("directory", "/"), ("jobs", "1")]))
        record.writelines(records.encode([("line", f"{number:050}")]) for number in numbers)
        record.write(records.encode([("complete", "")]))
        for number in numbers:
            events = ("start", ""), ("pid", f" {number + 1}"), ("end", " 0 0")
            record.write(records.encode([(k, f"{number} {start + number}{v}") for k, v in events]))
    ids = [jobid.of_line(name, number) for number in numbers]
    for at, job_id in enumerate(ids if has_logs else ()):
        if at % 1000:  # Links spare the inodes.
            os.link(queue / ids[at - at % 1000], queue / job_id)
        else:
            (queue / job_id).touch()
    return str(queue), ids


def many_ids():
    # The room for arguments is a quarter of the stack's limit.
    resource.setrlimit(
        resource.RLIMIT_STACK, (32 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1])
    )
    lists = {count: finished_list(count) for count in (1500, 15_000, 150_000)}
    for mode in "-w", "-w --status", "-t", "-k":
        times = {
            count: time_once(["nq", "--dir", queue, *mode.split(), *ids])
            for count, (queue, ids) in lists.items()
        }
        for count in 15_000, 150_000:
            work, fewer = f"`nq {mode}` with {count:,} ids", count // 10
            yield compared(work, times[count], f"with {fewer:,}", times[fewer], at_most=12)


def long_listing():
    for count in 100_000, 1_000_000:
        queue = finished_list(count, has_logs=True)[0]
        for mode in "-l", "-l --json":
            work = f"`nq {mode}` of {count:,} finished lines"
            if absent := missing(work, "/usr/bin/time"):
                yield absent
                continue
            time_once(shell(f"/usr/bin/time -f %M -o peak nq --dir {queue} {mode} 2>/dev/null"))
            yield sized(work, int(Path("peak").read_text()) * 1024 / 1e6, 200)

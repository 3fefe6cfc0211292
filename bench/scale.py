"""nq: many lists in one queue, and the runner of a very long one."""

import tempfile
import time
from pathlib import Path

from bench.measure import Row, compared, megabytes, output_of, shell, time_once
from runutils.common.system import processes

LISTS = 200
# Seconds for a runner to start, and to read its record.
SETTLING = 3


def paused_queue():
    queue = tempfile.mkdtemp(dir=Path.cwd())
    output_of("nq", "--dir", queue, "--pause")
    return queue


def time_to_run(lines, lists):
    nq = f"nq --dir {paused_queue()}"
    time_once(
        shell(f"for _ in $(seq {lists}); do seq {lines // lists} | {nq} -q --each true; done")
    )
    return time_once(shell(f"{nq} --resume && {nq} -w"))


def many_lists():
    for lines in 2000, 20_000:
        work = f"running {lines:,} lines as {LISTS} lists"
        yield compared(work, time_to_run(lines, LISTS), "as one", time_to_run(lines, 1), at_most=3)


def size_of_runner(queue, script):
    """The megabytes of the runner that the script starts. Its list is then cancelled."""
    time_once(shell(f"export NQDIR={queue}; {script}"))
    time.sleep(SETTLING)
    (file,) = Path(queue).glob(",*.list")
    runner = next(each.pid for each in processes.living() if has_open(each.pid, file))
    size = megabytes(runner, "status", "VmRSS:")
    output_of("nq", "--dir", queue, "-k", "--all")
    return size


def has_open(pid, file):
    try:
        return any(link.readlink() == file for link in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False


def runners():
    for lines in 100_000, 1_000_000:
        queue = paused_queue()
        first = size_of_runner(queue, f"seq {lines} | nq -q --each true")
        scripts = {
            "--rerun": "nq -q --rerun --state killed",
            "--skip-done": f"seq {lines} | nq -q --each --skip-done true",
        }
        for option, script in scripts.items():
            size = size_of_runner(queue, script)
            work = f"the runner of {lines:,} lines, after `{option}`"
            beside, ratio = f"the first run's: {first:.3g} MB", size / first
            yield Row(work, f"{size:.3g} MB", beside, f"{ratio:.2f}", "at most 1.1", ratio <= 1.1)


def resuming():
    for done in 10_000, 100_000:
        nq = f"nq --dir {tempfile.mkdtemp(dir='.')}"
        time_once(shell(f"seq {done} | {nq} -q -j2 --each true && {nq} -w && {nq} --pause"))
        listing = time_once(shell(f"{nq} -l 2>/dev/null"))
        again = time_once(shell(f"seq {done + 100} | {nq} -q --each --skip-done true"))
        time_once(shell(f"{nq} -k --all"))
        work = f"`--skip-done` with {done:,} done lines and 100 new"
        yield compared(work, again, "a listing of them", listing, at_most=3)

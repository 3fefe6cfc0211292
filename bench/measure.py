"""Timing commands in turn, and the rows that say how they compare."""

import os
import random
import shutil
import statistics
import subprocess
import time
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    ours: str
    beside: str = ""
    ratio: str = ""
    target: str = ""
    holds: bool = True


def show(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def compared(work, ours, peer, theirs, at_most=None):
    ratio = ours / theirs
    target = "" if at_most is None else f"at most {at_most}"
    holds = at_most is None or ratio <= at_most
    return Row(work, show(ours), f"{peer}: {show(theirs)}", f"{ratio:.2f}", target, holds)


def sized(work, megabytes, at_most):
    return Row(work, f"{megabytes:.3g} MB", "", "", f"at most {at_most} MB", megabytes <= at_most)


def missing(work, *programs):
    """A row that says which of these is not installed, if any is not."""
    absent = [program for program in programs if not shutil.which(program)]
    return Row(work, "not measured", f"{absent[0]} is not installed") if absent else None


def time_once(command):
    """The output goes into a pipe, and from there to /dev/null without being copied."""
    words = [shutil.which(command[0]), *command[1:]]
    reader, writer = os.pipe()
    with open(os.devnull, "r+b") as nowhere:
        streams = [(os.POSIX_SPAWN_DUP2, nowhere.fileno(), 0), (os.POSIX_SPAWN_DUP2, writer, 1)]
        start = time.perf_counter()
        pid = os.posix_spawn(words[0], words, os.environ, file_actions=streams)
        os.close(writer)
        while os.splice(reader, nowhere.fileno(), 1 << 20):
            pass
        status = os.waitpid(pid, 0)[1]
        seconds = time.perf_counter() - start
    os.close(reader)
    assert status == 0, f"failed: {command}"
    return seconds


def in_turn(commands, rounds):
    """Each one's median. Shuffled turns spread the machine's moods over all of them alike."""
    times = {name: [] for name in commands}
    order = random.Random(1)
    for _ in range(rounds + 1):
        for name in order.sample(list(commands), len(commands)):
            times[name].append(time_once(commands[name]))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def shell(script):
    return ["sh", "-c", script]


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def megabytes(pid, file, field):
    """A field of /proc/PID/status or smaps_rollup, in units of a million bytes."""
    with open(f"/proc/{pid}/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def write_lines(path, count):
    """Distinct lines of 50 bytes, newline included."""
    with open(path, "wb") as file:
        subprocess.run(["seq", "-f", "%049.0f", str(count)], stdout=file, check=True)
    return path

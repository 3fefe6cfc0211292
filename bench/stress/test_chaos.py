"""Random signals at random moments. The seed fixes the choices; the scheduler adds its own."""

import http.client
import os
import random
import re
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from signal import (
    SIGALRM,
    SIGCONT,
    SIGHUP,
    SIGINT,
    SIGKILL,
    SIGQUIT,
    SIGSTOP,
    SIGTERM,
    SIGUSR1,
    SIGWINCH,
)

import pytest

from bench.stress import SECONDS, SEED
from runutils.common.system import signals
from tests.support.helpers import TIMEOUT, digest, run, seq, touch, wait_until
from tests.support.lq_redis import RedisServer
from tests.support.lq_server import Server
from tests.support.lq_stores import STORES
from tests.support.nq_jobs import nq, rows
from tests.support.sandbox import TRACEBACK, end_leftovers, marked_processes

ENDING = (SIGHUP, SIGINT, SIGQUIT, SIGTERM)
ANY = (*ENDING, SIGUSR1, SIGALRM, SIGWINCH, SIGKILL, SIGKILL, SIGKILL)
# Each passes its command's output on unchanged.
LAYERS = {
    "spew": [],
    "memoize": ["-r", "-d", "cache"],
    "retry": ["-O", "-n", "2", "-d", "0"],
    "prefix": ["-p", "", "-d", ""],
    "ratelimit": ["-i", "1ms"],
    "watchdog": [],
    "once": ["-l", "lock"],
}
TURN = (
    'me=${NQJOBID:-$$}; echo "in $me" >>turns;'
    ' seq 20000 && sleep 0.02 && seq 20001 40000 && echo "out $me" >>turns'
)
STARTING = re.compile(r"main.py.*\n +(import \w+|from runutils.common import program)\n")
OUTPUT = digest(seq(40000))


@pytest.fixture
def dice():
    return random.Random(SEED)


@pytest.fixture
def launch(spawn):
    """`spawn` with no pipes to run out of. Afterwards, nothing may have said a traceback."""
    with open("said", "ab") as said:
        yield lambda *argv, **options: spawn(
            *argv, **{"stdout": subprocess.DEVNULL, "stderr": said} | options
        )
    assert_no_traceback(Path("said"))


def assert_no_traceback(path):
    """But for an INT that came while Python was starting, before `common.program` was loaded."""
    text = path.read_text(errors="replace")
    for frames, error in re.findall(rf"{re.escape(TRACEBACK)}:\n((?: .*\n)*)(.*)", text):
        assert "main.py" not in frames or STARTING.search(frames), frames + error
    assert ": unexpected " not in text, text


def rounds():
    deadline, done = time.monotonic() + SECONDS, 0
    while time.monotonic() < deadline:
        yield done
        done += 1
    print(f"{done} rounds")


def stack(dice, *required):
    tools = sorted({*required, *dice.sample(sorted(LAYERS), dice.randint(1, 3))})
    dice.shuffle(tools)
    words = [word for tool in tools for word in (tool, *LAYERS[tool])]
    return "env", f"RUNUTILS_FUSE={dice.choice('011')}", *words


def signal_one_of(dice, mark):
    if pids := sorted(marked_processes(mark)):
        signals.send(pids[int(dice.random() * len(pids))], dice.choice(ANY))


def exclusive_turns():
    """Who had a turn, in order. One that was killed never says `out`."""
    entered = []
    for way, who in map(str.split, Path("turns").read_text().splitlines()):
        if way == "in":
            entered.append(who)
        else:
            assert who == entered[-1], f"{entered[-1]} ran beside {who}"
    return entered


def test_a_stack_that_is_ended_or_killed_leaves_no_orphan(launch, dice, mark):
    for _ in rounds():
        words, number = stack(dice), dice.choice((*ENDING, SIGKILL, SIGKILL))
        process = launch(*words, "sleep", "600")
        time.sleep(dice.uniform(0, 0.08))
        # KILL of a once alone leaves its command running, by design.
        if dice.random() < 0.5 or (number == SIGKILL and words[2] == "once"):
            os.killpg(process.pid, number)
        else:
            process.send_signal(number)
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            # While it starts, Python may report an interrupt and then carry on.
            assert number == SIGINT, words
            assert "KeyboardInterrupt" in Path("said").read_text(), words
            process.terminate()
            process.wait(TIMEOUT)
        assert end_leftovers(mark, grace=5) == [], (words, number)
        assert_no_traceback(Path("said"))
        os.truncate("said", 0)


def test_a_lock_never_has_two_holders(launch, dice, mark):
    for _ in rounds():
        processes = [launch(*stack(dice, "once"), "sh", "-c", TURN) for _ in range(5)]
        for _ in range(4):
            time.sleep(dice.uniform(0, 0.1))
            victim = dice.choice(processes[1:])
            if dice.random() < 0.5:
                victim.send_signal(dice.choice(ANY))
            elif victim.poll() is None:
                signals.send(-victim.pid, dice.choice(ANY))
        assert processes[0].wait(TIMEOUT) == 0, processes[0].args
        assert end_leftovers(mark, grace=TIMEOUT) == []
    print(f"{len(exclusive_turns())} turns")


def test_a_cache_entry_is_never_partial(launch, dice, mark):
    seen = 0
    for _ in rounds():
        words = *stack(dice, "memoize"), "sh", "-c", TURN
        for _ in range(3):
            launch(*words)
        for _ in range(3):
            time.sleep(dice.uniform(0, 0.07))
            signal_one_of(dice, mark)
        assert end_leftovers(mark, grace=TIMEOUT) == [], words
        for entry in Path("cache").glob("*.stdout"):
            assert digest(entry.read_bytes()) == OUTPUT, words
            entry.unlink()
            seen += 1
        assert digest(run(*words).stdout) == OUTPUT
        assert run("memoize", "-d", "cache", "--clear").returncode == 0
    print(f"{seen} entries")
    assert seen


def test_nq_stays_exclusive_and_in_order(launch, dice, mark):
    with open("ids", "ab") as ids:
        for _ in rounds():
            submitters = [launch("nq", "sh", "-c", TURN, stdout=ids) for _ in range(6)]
            for _ in range(6):
                time.sleep(dice.uniform(0, 0.06))
                signal_one_of(dice, mark)
            for submitter in submitters:
                submitter.wait(TIMEOUT)
            nq("-w")
    assert end_leftovers(mark, grace=TIMEOUT) == []
    turns, states = exclusive_turns(), {row["id"]: row["state"] for row in rows()}
    print(f"{len(turns)} turns of {Counter(states.values())}")
    assert turns == sorted(set(turns))
    assert set(Path("ids").read_text().split()) <= set(states)
    assert {"queued", "running"}.isdisjoint(states.values())
    for job in states:
        assert_no_traceback(Path(job))


def keep_adding(server, name, acknowledged, stop):
    for number in count():
        if stop.wait(0.03):
            return
        line = f"{name}-{number}".encode()
        with suppress(OSError, http.client.HTTPException):
            if server.ask("POST", "/q", line).status == 200:
                acknowledged.add(line)


@pytest.mark.parametrize("store", ["data", "redis"])
def test_lq_loses_no_acknowledged_line(request, spawn, launch, dice, store):
    server = Server(spawn, *STORES[store](request))
    work = "lq", "work", "-j", "3", "--lease", "1s"
    job = f"{server.url}/q", "--", "sh", "-c", 'echo "$0" >>ran'
    touch("ran")
    acknowledged, stop = set(), threading.Event()
    adders = [
        threading.Thread(target=keep_adding, args=(server, name, acknowledged, stop), daemon=True)
        for name in "abc"
    ]
    for adder in adders:
        adder.start()
    workers = []
    try:
        for _ in rounds():
            workers = [worker for worker in workers if worker.poll() is None]
            workers += [launch(*work, *job) for _ in range(2 - len(workers))]
            time.sleep(dice.uniform(0, 0.6))
            if dice.random() < 0.5:
                dice.choice(workers).send_signal(dice.choice(ANY))
            else:
                server.restart(dice.choice((SIGKILL, SIGKILL, SIGTERM, SIGINT)))
    finally:
        stop.set()
    for adder in adders:
        adder.join()
    assert launch(*work, "--drain", *job).wait(4 * TIMEOUT) == 0
    for worker in workers:
        worker.terminate()
        worker.wait(TIMEOUT)
    done, failed = (set(server.ok("GET", f"/q.{end}").split()) for end in ("done", "failed"))
    print(f"{len(acknowledged)} acknowledged, {len(done)} done, {len(failed)} failed")
    assert acknowledged
    assert acknowledged <= done | failed
    assert done <= set(Path("ran").read_bytes().split())
    assert done.isdisjoint(failed)
    assert server.stop() == 0


@pytest.mark.parametrize("store", ["data", "redis"])
def test_an_outage_changes_no_outcome(spawn, launch, dice, store):
    """Each outage is longer than the lease. A line fails once on purpose if it ends in 0."""
    redis = None
    if store == "redis":
        redis = RedisServer(spawn, "--appendonly", "yes", "--appendfsync", "always")
    server = Server(spawn, *(("--store", redis.url) if redis else ("--data", "queues.db")))
    script = 'sleep "${0%-*}"; case $0/$LQ_ATTEMPT in *0/1) exit 1; esac; echo "$0" >>succeeded'
    options = "-j", "4", "--lease", "1s", "--retries", "1", "--retry-delay", "0.1", "--tries", "1"
    worker = launch("lq", "work", *options, f"{server.url}/q", "--", "sh", "-c", script)
    added = []
    for _ in rounds():
        for _ in range(dice.randint(1, 30)):
            added.append(f"{dice.choice((0, 0, 0, 0.05, 0.3, 0.3, 3))}-{len(added)}".encode())
            wait_until(lambda: server.ask("GET", "/-/health").status == 200)
            server.ok("POST", "/q", added[-1])
        wait_until(lambda: server.ok("GET", "/q.running") or server.ok("GET", "/q.done"))
        time.sleep(dice.uniform(0, 0.8))
        victim, seconds = dice.choice((server, redis or server)), dice.uniform(1.1, 2.5)
        if dice.random() < 0.3:
            victim.process.send_signal(SIGSTOP)
            time.sleep(seconds)
            victim.process.send_signal(SIGCONT)
        else:
            victim.kill()
            time.sleep(seconds)
            victim.start()
    assert launch("lq", "wait", f"{server.url}/q").wait(4 * TIMEOUT) == 0
    worker.terminate()
    worker.wait(TIMEOUT)
    print(f"{len(added)} lines")
    assert Counter(Path("succeeded").read_bytes().split()) == Counter(added)
    assert server.ok("GET", "/") == b"q.done %d\n" % len(added)
    assert server.stop() == 0

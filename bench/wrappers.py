"""The wrappers: start-up, and 200 MB of output."""

import os
import shutil
import subprocess
from pathlib import Path
from statistics import median

from bench.measure import compared, in_turn, missing, shell, sized, time_once, write_lines

PYTHON = "`python -E -c pass`"
COPY = "`cat f \\| cat`"
SED = "`cat f \\| sed`"
# Debian's programs have our names, so they go by their paths.
COMPILED_PEERS = {
    "once": ["/usr/bin/flock", "peer.lock", "true"],
    "retry": ["/usr/bin/retry", "true"],
    "spew": ["/usr/bin/chronic", "true"],
}
# How long each may take, as a multiple of a bare start of Python.
MOST_STARTS = {
    "`spew true`": 1.4,
    "`memoize true`": 1.54,
    "`retry true`": 1.43,
    "`prefix true`": 1.4,
    "`ratelimit -i 0 true`": 1.4,
    "`watchdog true`": 1.41,
    "`once true`": 1.52,
    "a memoize hit": 1.5,
    "a memoize miss that is stored": 1.74,
    "`runlog true`": 1.6,
    "`runlog true` beside 1,000 runs": 1.62,
}


def interpreter():
    return str(Path(shutil.which("spew")).resolve().with_name("python"))


def start_up():
    ours = {
        f"`{line}`": line.split()
        for line in (
            "spew true",
            "memoize true",
            "retry true",
            "prefix true",
            "ratelimit -i 0 true",
            "watchdog true",
            "once true",
        )
    }
    ours["a memoize hit"] = ["memoize", "echo", "hi"]
    ours["a memoize miss that is stored"] = ["memoize", "-r", "echo", "hi"]
    stack = ["spew", "memoize", "retry", "prefix", "true"]
    # What a launcher written by older pip adds.
    old_launcher = (
        f"import re, sys; sys.argv = {['spew', 'true']}; import runutils.spew.main as m; m.main()"
    )
    others = {
        "the same with `RUNUTILS_FUSE=0`": ["env", "RUNUTILS_FUSE=0", *stack],
        "`spew true` by a launcher that imports `re`": [interpreter(), "-E", "-c", old_launcher],
    }
    peers = {tool: words for tool, words in COMPILED_PEERS.items() if os.path.exists(words[0])}
    full = ["runlog", "-d", "history", "-l", "full", "true"]
    subprocess.run(full, check=True)
    (history,) = Path("history").glob("*/history.jsonl")
    line = history.read_text()
    history.write_text("".join(line.replace('"id":"1', f'"id":"0{n}') for n in range(1000)))
    recorded = {"`runlog true`": [*full[:3], "true"], "`runlog true` beside 1,000 runs": full}
    bare = {PYTHON: [interpreter(), "-E", "-c", "pass"]}
    times = in_turn(bare | ours | recorded | {"stack": stack} | others | peers, rounds=150)
    for work in ours | recorded:
        yield compared(work, times[work], PYTHON, times[PYTHON], MOST_STARTS[work])
    yield compared(f"`{' '.join(stack)}`", times["stack"], PYTHON, times[PYTHON], at_most=2.44)
    for work in others:
        yield compared(work, times[work], PYTHON, times[PYTHON])
    for tool, (peer, *_) in COMPILED_PEERS.items():
        work = f"`{tool} true`"
        yield missing(work, peer) or compared(work, times[work], Path(peer).name, times[tool])


def peak_megabytes(command):
    """By GNU time: a child of this big process would inherit our own high-water mark."""
    timed = ["/usr/bin/time", "-o", "peak", "-f", "%M", *command]
    subprocess.run(timed, stdout=subprocess.DEVNULL, check=True)
    return int(Path("peak").read_text()) * 1024 / 1e6


def bulk():
    write_lines("f", 4_000_000)
    # Each row: the command, what it is set beside, and the target.
    rows = {
        "prefix, 4M lines (200 MB)": ("prefix cat f", SED, 1.0),
        "`prefix -`, the same data": ("cat f | prefix -", SED, 1.0),
        "prefix with `%n`": ("prefix -p %n cat f", SED, None),
        "prefix with `%e`": ("prefix -p %e cat f", SED, None),
        "watchdog, the same data": ("watchdog cat f", COPY, 1.0),
        "a memoize hit, the same data": ("memoize cat f", COPY, 0.4),
    }
    commands = {
        work: shell(line) if "|" in line else line.split() for work, (line, *_) in rows.items()
    }
    commands[COPY] = shell("cat f | cat")
    commands[SED] = shell("cat f | sed 's/^/2026-12-25T17:04:05\t/'")
    times = in_turn(commands, rounds=7)
    for work, (_, peer, target) in rows.items():
        yield compared(work, times[work], peer, times[peer], target)
    # These two write a file, so they are set beside writing one in the same place.
    spooled = "f=$(mktemp -p ${TMPDIR:-/var/tmp}); cat f | cat >$f; cat $f; rm $f"
    teed = "cat f | tee $XDG_RUNTIME_DIR/copy; sync $XDG_RUNTIME_DIR/copy"
    both_ways = "writing it to a file and reading it back"
    for work, ours, peer, script, at_most in (
        ("spew, the same data", "spew cat f", both_ways, spooled, 0.8),
        ("a memoize miss, the same data", "memoize -r -l a cat f", "`tee` and a sync", teed, 0.96),
    ):
        times = in_turn({work: ours.split(), peer: shell(script)}, rounds=7)
        yield compared(work, times[work], peer, times[peer], at_most)
    work = "spew's peak memory, the same data"
    yield missing(work, "/usr/bin/time") or sized(work, peak_megabytes(["spew", "cat", "f"]), 32)

    work = "prefix, 400,000 lines"
    if not (row := missing(work, "ts")):
        write_lines("f", 400_000)
        times = in_turn({work: ["prefix", "cat", "f"], "ts": shell("cat f | ts")}, rounds=3)
        row = compared(work, times[work], "ts", times["ts"])
    yield row


def dependencies():
    for number in range(10_000):
        Path(f"tree/{number // 100}").mkdir(parents=True, exist_ok=True)
        Path(f"tree/{number // 100}/{number}.c").write_text("int x;\n")
    write_lines("f", 4_000_000)
    hit = ["memoize", "echo", "hi"]
    commands = {"hit": hit, "dep": ["memoize", "--dep", "tree", *hit[1:]]}
    times = in_turn(commands | {"find": ["find", "tree", "-printf", "%p %s %T@\\n"]}, rounds=15)
    allowed = 2 * times["find"] + times["hit"]
    yield compared(
        "a hit with `--dep` on 10,000 files",
        times["dep"],
        "twice `find -printf`, and a plain hit",
        allowed,
        1.0,
    )
    commands = {"hash": ["memoize", "--hash", "f", *hit[1:]], "sum": ["sha256sum", "f"]}
    times = in_turn(commands, rounds=3)
    yield compared("a hit with `--hash` of 200 MB", times["hash"], "sha256sum", times["sum"], 1.2)


def restoring():
    for number in range(10_000):
        Path(f"out/{number // 100}").mkdir(parents=True, exist_ok=True)
        Path(f"out/{number // 100}/{number}.o").write_bytes(os.urandom(100_000))
    hit = ["memoize", "-d", "built", "--generates", "out", "true"]
    subprocess.run(hit, check=True)
    subprocess.run(["tar", "-cf", "out.tar", "out"], check=True)
    times = {"ours": [], "tar": []}
    for _ in range(3):
        for name, command in ("ours", hit), ("tar", ["tar", "-xf", "out.tar"]):
            shutil.rmtree("out")
            os.sync()
            times[name].append(time_once(command))
    work = "a hit that restores 1 GB in 10,000 files"
    yield compared(work, median(times["ours"]), "`tar -x`", median(times["tar"]), 2.5)
    work = "its peak memory"
    yield missing(work, "/usr/bin/time") or sized(work, peak_megabytes(hit), 50)

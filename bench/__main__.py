"""Install the suite with pipx, as users do, and print how it compares, as a Markdown table."""

import argparse
import os
import platform
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from bench import jobs, lines, locks, scale, wrappers
from bench.measure import output_of

GROUPS = {
    "start-up": [wrappers.start_up],
    "bulk": [wrappers.bulk],
    "dependencies": [wrappers.dependencies],
    "restoring": [wrappers.restoring],
    "nq": [jobs.nq],
    "nq-batch": [jobs.batch],
    "nq-list": [jobs.long_list],
    "nq-ids": [jobs.many_ids],
    "nq-listing": [jobs.long_listing],
    "nq-lists": [scale.many_lists],
    "nq-resume": [scale.resuming],
    "nq-runner": [scale.runners],
    "lq": [lines.throughput],
    "lq-synced": [lines.synced_throughput],
    "lq-add": [lines.adding, lines.memory],
    "lq-uploads": [lines.uploads],
    "lq-work": [lines.worker],
    "sqlock": [locks.sqlock],
}


def install(home, python):
    places = {f"PIPX_{name}": f"{home}/{name}" for name in ("HOME", "BIN_DIR", "MAN_DIR")}
    checkout = Path(__file__).resolve().parent.parent
    # uv would reuse a wheel that it built before the source was edited.
    variables = os.environ | places | {"UV_REINSTALL_PACKAGE": "runutils"}
    output_of("pipx", "install", "--python", python, f"{checkout}[redis]", env=variables)
    os.environ["PATH"] = f"{places['PIPX_BIN_DIR']}:{os.environ['PATH']}"


def describe_machine():
    facts = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    model = next((value.strip() for key, _, value in facts if "model name" in key), "unknown")
    python = output_of(wrappers.interpreter(), "-V").strip()
    return f"{os.cpu_count()} cores of {model}, Linux {platform.release()}, {python}"


def main():
    parser = argparse.ArgumentParser(prog="just bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install on")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown group: {unknown.pop()}")
    missed = 0
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home, chdir(home):
        install(home, arguments.python)
        os.environ["XDG_RUNTIME_DIR"] = home
        print(f"{describe_machine()}\n")
        print("| Work | Ours | Beside | Ratio | Target |\n|---|---|---|---|---|")
        for group in arguments.groups or GROUPS:
            for row in (row for rows in GROUPS[group] for row in rows()):
                missed += not row.holds
                print(f"| {' | '.join(row[:-1])}{'' if row.holds else ': MISSED'} |", flush=True)
    return 1 if missed else 0


sys.exit(main())

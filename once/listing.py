"""once --list: the locks that are held. It takes none, so it turns no caller away."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

from common.cli import durations, exits, table
from common.cli.options import Arguments
from common.process import processes
from common.state import directories, holders, keys
from common.state.census import Census
from common.streams import output
from once import holder
from once.slot import Directory, LockFile

_SLOT_FILE = re.compile(r"([0-9a-f]{64}(?:\.[0-9]+)?)(?:\.holder)?")


class Held(NamedTuple):
    label: str | None
    command: list[str] | None
    pid: int | None
    seconds: float | None
    key: str
    slot: int


def _describe(file: LockFile, name: str, census: Census) -> Held | None:
    record = holder.recorded(file.path)
    # The mark on the directory outlasts a deleted lock file.
    pid = census.taker(file.path) or file.marked_by()
    if pid is None and record and not processes.has_proc() and processes.find(record[0]):
        pid = record[0]
    if pid is None:
        return None
    job, seconds = [], None
    if record:
        job, seconds = holder.job_of(file.path, record[0]), round(record[1], 3)
    candidates = holders.live_holder(record[0] if record else pid, file.path), pid
    pid = next(filter(processes.find, candidates), None)
    key, _, slot = name.partition(".")
    label = job[0] if job else ""
    return Held(label or None, job[1:] or None, pid, seconds, key, int(slot or 0))


def _held_in(directory: Directory, census: Census) -> Iterator[Held]:
    directory.renew()
    matches = map(_SLOT_FILE.fullmatch, os.listdir(directory.path))
    for name in sorted({match[1] for match in matches if match}):
        if held := _describe(LockFile(directory, name), name, census):
            yield held


def _table(locks: list[Held]) -> str:
    rows: list[tuple[object, ...]] = [("LABEL", "PID", "HELD", "COMMAND")]
    for held in locks:
        age = None if held.seconds is None else durations.show(held.seconds)
        rows.append((held.label, held.pid or None, age, shlex.join(held.command or ["-"])))
    return table.as_text(rows)


def show(arguments: Arguments, find_directories: Callable[[str], list[Directory]]) -> int:
    if arguments.operands:
        raise exits.Failure(f"--list takes no command: '{arguments.operands[0]}'")
    chosen, label = arguments.text("--dir"), arguments.text("--label")
    is_missing = chosen and not os.path.lexists(directories.typed_path(chosen))
    census = Census()
    # A login shell's run holds its slot in two directories.
    found = {
        (held.key, held.slot, held.pid): held
        for directory in ([] if is_missing else find_directories(chosen))
        for held in _held_in(directory, census)
    }
    locks = sorted(found.values(), key=lambda held: -(held.seconds or 0))
    if label:
        locks = [held._replace(label=label) for held in locks if held.key == keys.of_label(label)]
    if arguments.has("--json"):
        output.write(1, json.dumps([held._asdict() for held in locks]).encode() + b"\n")
    elif locks:
        output.write(1, _table(locks).encode())
    return 0

"""once --list: the locks that are held."""

import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from typing import NamedTuple

from runutils.common.cli import durations, exits, table
from runutils.common.cli.options import Arguments
from runutils.common.state import directories, holders, keys
from runutils.common.streams import output
from runutils.common.system.locks import listed_flocks
from runutils.once.slot import JOB_SUFFIX, find_directories

_SLOT_FILE = re.compile(r"([0-9a-f]{64}(?:\.[0-9]+)?)(?:\.holder)?")


class Held(NamedTuple):
    label: str | None
    command: list[str] | None
    pid: int | None
    seconds: float | None
    key: str
    slot: int


def _job_of(lock: str, holder: holders.Holder) -> list[str]:
    """The holder's label and command; empty if it left none that we may read."""
    try:
        with holders.open_to_read(lock + JOB_SUFFIX) as file:
            pid, *job = os.fsdecode(file.read() or b"").split("\0")
    except OSError:
        return []
    return job[:-1] if pid == holder.text.strip() else []


def _held_in(directory: str) -> Iterator[Held]:
    flocks = listed_flocks()
    files = (entry.name for entry in os.scandir(directory) if entry.is_file(follow_symlinks=False))
    for name in sorted({match[1] for match in map(_SLOT_FILE.fullmatch, files) if match}):
        try:
            holder = holders.find(lock := f"{directory}/{name}", flocks)
        except PermissionError:
            continue  # Another user's, and not in the kernel's list.
        if holder:
            label, *command = _job_of(lock, holder) or [""]
            age = None if holder.since is None else round(max(time.time() - holder.since, 0), 3)
            key, _, slot = name.partition(".")
            yield Held(label or None, command or None, holder.pid or None, age, key, int(slot or 0))


def show(arguments: Arguments) -> int:
    if arguments.operands:
        raise exits.Failure(f"--list takes no command: '{arguments.operands[0]}'")
    chosen, label = arguments.text("--dir"), arguments.text("--label")
    is_missing = chosen and not os.path.lexists(directories.typed_path(chosen))
    # A login shell's run holds its slot in two directories.
    found = {
        (held.key, held.slot, held.pid): held
        for directory in ([] if is_missing else find_directories(chosen))
        for held in _held_in(directory.path)
    }
    locks = sorted(found.values(), key=lambda held: -(held.seconds or 0))
    if label:
        locks = [held._replace(label=label) for held in locks if held.key == keys.of_label(label)]
    if arguments.has("--json"):
        output.write(1, json.dumps([held._asdict() for held in locks]).encode() + b"\n")
    elif locks:
        rows: list[tuple[object, ...]] = [("LABEL", "PID", "HELD", "COMMAND")]
        for held in locks:
            age = None if held.seconds is None else durations.show(held.seconds)
            rows.append((held.label, held.pid, age, shlex.join(held.command or ["-"])))
        output.write(1, table.render(rows).encode())
    return 0

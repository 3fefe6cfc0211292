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

# A slot's lock file or its holder file. The latter remains if the former is deleted.
_SLOT_FILE = re.compile(r"([0-9a-f]{64}(?:\.[0-9]+)?)(?:\.holder)?")


class Held(NamedTuple):
    """A slot that is held, with the fields of --json. What is unknown is None."""

    label: str | None
    command: list[str] | None
    pid: int | None
    seconds: float | None
    key: str
    slot: int


class Description(NamedTuple):
    label: str | None = None
    command: list[str] | None = None


def _description_of(lock: str, holder: holders.Holder) -> Description:
    """What the holder wrote in KEY.command, if we may read that and no earlier holder left it."""
    try:
        with holders.open_to_read(lock + JOB_SUFFIX) as file:
            *fields, _unfinished = os.fsdecode(file.read() or b"").split("\0")
    except OSError:
        return Description()
    if len(fields) < 2:
        return Description()
    pid, label, *command = fields
    if pid != holder.text.strip():
        return Description()
    return Description(label or None, command or None)


def _held_in(directory: str) -> Iterator[Held]:
    flocks = listed_flocks()
    files = (entry.name for entry in os.scandir(directory) if entry.is_file(follow_symlinks=False))
    for name in sorted({match[1] for match in map(_SLOT_FILE.fullmatch, files) if match}):
        lock = f"{directory}/{name}"
        try:
            holder = holders.find(lock, flocks)
        except PermissionError:
            continue  # Another user's, and not in the kernel's list.
        if holder:
            job = _description_of(lock, holder)
            age = None if holder.since is None else round(max(time.time() - holder.since, 0), 3)
            key, _, slot = name.partition(".")
            yield Held(job.label, job.command, holder.pid, age, key, int(slot or 0))


def _all_held(chosen: str) -> list[Held]:
    """The slots that are held, oldest first. `chosen` is from --dir, and is not created."""
    if chosen and not os.path.lexists(directories.typed_path(chosen)):
        return []
    # A login shell's run holds its slot in two directories, and must be listed once.
    found = {
        (held.key, held.slot, held.pid): held
        for directory in find_directories(chosen)
        for held in _held_in(directory.path)
    }
    return sorted(found.values(), key=lambda held: held.seconds or 0, reverse=True)


def show(arguments: Arguments) -> int:
    if arguments.operands:
        raise exits.Failure(f"--list takes no command: '{arguments.operands[0]}'")
    locks = _all_held(arguments.text("--dir"))
    if label := arguments.text("--label"):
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

"""Which files are flocked, found without a lock call that could turn another caller away."""

import os
from functools import cached_property

from common.process import processes


def _name(file: os.stat_result) -> bytes:
    return b"%02x:%02x:%d" % (os.major(file.st_dev), os.minor(file.st_dev), file.st_ino)


class Census:
    """The flocks that Linux shows us, each source read once and only if needed. Elsewhere: none."""

    def taker(self, path: str) -> int | None:
        """The pid that took the file's lock, or one that inherited it; None if it is free."""
        try:
            name = _name(os.lstat(path))
        except FileNotFoundError:
            return None
        # The table hides a dead taker's lock inside a container, and misnames devices on btrfs.
        return self._table[name] if name in self._table else self._descriptors.get(name)

    @cached_property
    def _table(self) -> dict[bytes, int]:
        try:
            with open("/proc/locks", "rb") as table:
                rows = [line.split() for line in table]
        except OSError:
            return {}
        return {row[5]: int(row[4]) for row in rows if row[1] == b"FLOCK"}

    @cached_property
    def _descriptors(self) -> dict[bytes, int]:
        """This reads every descriptor of every process, which takes seconds on a crowded host."""
        takers: dict[bytes, int] = {}
        for process in processes.living() if processes.has_proc() else []:
            for file in _locked_by(process.pid):
                takers.setdefault(_name(file), process.pid)
        return takers


def _locked_by(pid: int) -> list[os.stat_result]:
    try:
        return [
            os.stat(f"/proc/{pid}/fd/{number}")
            for number in os.listdir(f"/proc/{pid}/fdinfo")
            if b"FLOCK" in processes.read_proc(pid, f"fdinfo/{number}")
        ]
    except OSError:
        return []

"""Which files are flocked, found without a lock call that could turn another caller away."""

import os

from common.process import processes


def _name(file: os.stat_result) -> bytes:
    return b"%02x:%02x:%d" % (os.major(file.st_dev), os.minor(file.st_dev), file.st_ino)


class Census:
    """The flocks that Linux shows us at one moment. Elsewhere it is empty."""

    def __init__(self) -> None:
        try:
            with open("/proc/locks", "rb") as table:
                rows = [line.split() for line in table]
        except OSError:
            rows = []
        self._takers = {row[5]: int(row[4]) for row in rows if row[1] == b"FLOCK"}
        # The table hides a dead taker's lock inside a container, and misnames devices on btrfs.
        for process in processes.living() if processes.has_proc() else []:
            for file in _locked_by(process.pid):
                self._takers.setdefault(_name(file), process.pid)

    def taker(self, path: str) -> int | None:
        """The pid that took the file's lock, or one that inherited it; None if it is free."""
        try:
            return self._takers.get(_name(os.lstat(path)))
        except FileNotFoundError:
            return None


def _locked_by(pid: int) -> list[os.stat_result]:
    try:
        return [
            os.stat(f"/proc/{pid}/fd/{number}")
            for number in os.listdir(f"/proc/{pid}/fdinfo")
            if b"FLOCK" in processes.read_proc(pid, f"fdinfo/{number}")
        ]
    except OSError:
        return []

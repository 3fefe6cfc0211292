"""Finding out which process holds a flock. Only Linux tells; elsewhere every answer is no."""

import os

from common.process import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def held_by_ancestor(descriptor: int) -> bool:
    """Whether we or an ancestor hold this file's lock, so that waiting would deadlock."""
    file = os.fstat(descriptor)
    return any(holds(pid, file) for pid in (os.getpid(), *processes.ancestors(os.getpid())))


def holds(pid: int, file: os.stat_result) -> bool:
    """Whether that process has the file open and locked through that very descriptor."""
    return any(os.path.samestat(locked, file) for locked in locked_by(pid))


def locked_by(pid: int) -> "Iterator[os.stat_result]":
    """The files that this process has open and locked."""
    try:
        numbers = os.listdir(f"/proc/{pid}/fdinfo")
    except OSError:
        return
    for number in numbers:
        if b"FLOCK" in processes.read_proc(pid, f"fdinfo/{number}"):
            try:
                yield os.stat(f"/proc/{pid}/fd/{number}")
            except OSError:
                continue


def listed_name(file: os.stat_result) -> bytes:
    """How /proc/locks names the file."""
    return b"%02x:%02x:%d" % (os.major(file.st_dev), os.minor(file.st_dev), file.st_ino)


def listed_flocks() -> list[tuple[bytes, int]]:
    """The file and the taker of each flock in /proc/locks."""
    try:
        with open("/proc/locks", "rb") as table:
            rows = [line.split() for line in table]
    except OSError:
        return []
    return [(row[5], int(row[4])) for row in rows if row[1] == b"FLOCK"]


def live_holder(taker: int, path: str) -> int:
    """The process that took the lock or, if that has died, one that inherited it."""
    if processes.find(taker):
        return taker
    try:
        file = os.lstat(path)
    except OSError:
        return taker
    heirs = [each for each in processes.living() if holds(each.pid, file)]
    # The command, which leads a group, tells the user more than a guard or a grandchild would.
    heirs.sort(key=lambda each: each.group != each.pid)
    return heirs[0].pid if heirs else taker


def taken_by_other_than(pid: int, path: str) -> bool:
    """Whether /proc/locks says that some other process took the lock on that file.

    It names nobody if the process that took the lock has died and a child of it holds on.
    """
    try:
        name = listed_name(os.lstat(path))
    except OSError:
        return False
    takers = [taker for file, taker in listed_flocks() if file == name]
    return any(taker > 0 and pid not in _pids_of(taker) for taker in takers)


def _pids_of(pid: int) -> list[int]:
    """Its pid here and in each nested pid namespace, such as a container's."""
    line = processes.read_proc(pid, "status").partition(b"\nNSpid:")[2].partition(b"\n")[0]
    return [pid, *map(int, line.split())]

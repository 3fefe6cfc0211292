"""Who holds a file's flock. Only Linux tells; elsewhere the answer is nobody that we know."""

import os

from common import processes


def held_by_ancestor(descriptor: int) -> bool:
    """Whether waiting for this lock would be waiting for ourselves."""
    file = os.fstat(descriptor)
    return any(holds(pid, file) for pid in (os.getpid(), *processes.ancestors(os.getpid())))


def holds(pid: int, file: os.stat_result) -> bool:
    """Whether that process has the file open and locked through that very descriptor."""
    try:
        numbers = os.listdir(f"/proc/{pid}/fdinfo")
    except OSError:
        return False
    for number in numbers:
        if b"FLOCK" in processes.read_proc(pid, f"fdinfo/{number}"):
            try:
                if os.path.samestat(os.stat(f"/proc/{pid}/fd/{number}"), file):
                    return True
            except OSError:
                continue
    return False

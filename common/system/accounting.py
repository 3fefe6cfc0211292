"""What a process has read and written, and where it waits. Only Linux keeps account of these."""

import os
from collections import Counter

from runutils.common.system import proc


def io_of(pid: int) -> Counter[str]:
    """Its bytes `written`, bytes `read` and `calls` to read; empty if we may not see them.

    They include its threads that have ended, and the children that it has reaped.
    """
    return _counts(pid, "io")


def io_of_live_threads(pid: int) -> Counter[str] | None:
    """The same without those two kinds, or None if they cannot be told apart."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return None
    return sum((_counts(pid, f"task/{thread}/io") for thread in threads), Counter())


def _counts(pid: int, name: str) -> Counter[str]:
    words = proc.read(pid, name).decode().split()
    field = Counter(dict(zip(words[::2], map(int, words[1::2]), strict=True)))
    if not field:
        return Counter()
    # Only the disk's counters see a mapped file, or a walk through directories.
    written = field["wchar:"] + field["write_bytes:"]
    read = field["rchar:"] + field["char:"] + field["read_bytes:"]  # gVisor drops the r.
    return Counter(written=written, read=read, calls=field["syscr:"])


def is_kept() -> bool:
    """Whether this system counts reads and writes. We have read much by now ourselves."""
    return io_of(os.getpid())["read"] > 0


def wait_channel(pid: int) -> str | None:
    """The function of the kernel in which it sleeps."""
    return proc.read(pid, "wchan").decode().removeprefix("0") or None

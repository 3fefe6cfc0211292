"""Whether a lock file is held and since when, found without taking it."""

import os
import socket
import time
from pathlib import Path

from common.process import processes
from common.state.census import Census
from sqlock import shared_files
from sqlock.backend import Holding

# The mtime and the text of the holder's record.
Record = tuple[float, str] | None


def holding(lock: Path, record: Record) -> Holding | None:
    here = socket.gethostname()
    taker = Census().taker(str(lock))
    if _is_stranger(taker):
        return Holding(here)
    host = record[1].rpartition(" (pid ")[0] if record else ""
    # Only its record tells of a holder in another container.
    is_believed = host not in ("", here) and not _is_on_nfs(lock)
    if taker is None and not is_believed and not _server_says_held(lock):
        return None
    return Holding(host, record[0] if record else None, time.time())


def age(lock: Path, record: Record) -> float | None:
    """Of a lock known to be held. A new file tells the file server's time."""
    if not record or _is_stranger(Census().taker(str(lock))):
        return None
    clock = lock.with_suffix(f".{os.urandom(8).hex()}.now")
    try:
        shared_files.create(clock)
        now = clock.stat().st_mtime
        clock.unlink()
    except OSError:
        now = time.time()
    return now - record[0]


def _is_stranger(taker: int | None) -> bool:
    """Whether it is a program such as flock(1), so that any record is left over."""
    return bool(taker and processes.read_proc(taker, "comm").strip() not in (b"", b"lock-keeper"))


def _server_says_held(lock: Path) -> bool:
    """On NFS, and on the BSDs, a test for record locks sees a flock too."""
    try:
        descriptor = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except (PermissionError, BlockingIOError):
        return True
    finally:
        os.close(descriptor)
    return False


def _is_on_nfs(lock: Path) -> bool:
    device = lock.parent.stat().st_dev
    name = b"%d:%d" % (os.major(device), os.minor(device))
    mounts = processes.read_proc(os.getpid(), "mountinfo").splitlines()
    return any(mount.split()[2] == name and b" - nfs" in mount for mount in mounts)

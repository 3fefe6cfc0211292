"""Finding out who holds a lock, and POSIX locks on one byte.

Linux keeps flocks and POSIX locks in separate tables, except on NFS, and shows both in /proc.
macOS and the BSDs keep one table, so that the two kinds conflict. gVisor shows neither.
"""

import fcntl
import os
import sys

from runutils.common.system import proc

# Whether a POSIX lock in a directory leaves a flock on that directory free.
DIRECTORIES_TAKE_BOTH_KINDS = sys.platform == "linux"
# Whether a pid that a process of this host wrote down means the same process to us.
PIDS_ARE_HOST_WIDE = sys.platform != "linux"
# Bytes from here on are locked only for an instant, each by the process of that number.
_PROBED_BYTES = 2**30
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


def lock_byte(descriptor: int, byte: int, mode: int) -> None:
    """Set or clear a POSIX lock if we can. Closing any descriptor of the file clears it too."""
    try:
        fcntl.lockf(descriptor, mode, 1, byte)
    except (OSError, ValueError):
        return


def owner_of_byte(descriptor: int, byte: int) -> int | None:
    """Another process that has a POSIX lock there: its pid, 0 if that is unknown, or None."""
    try:
        if sys.platform == "linux" and sys.maxsize > 2**32:
            # struct flock is type and whence, start, length, pid. Importing struct is too slow.
            query = bytearray(32)
            view = memoryview(query)
            shorts, ints, longs = view.cast("h"), view.cast("i"), view.cast("q")
            shorts[0], longs[1], longs[2] = fcntl.F_WRLCK, byte, 1
            query[:] = fcntl.fcntl(descriptor, fcntl.F_GETLK, bytes(query))
            return None if shorts[0] == fcntl.F_UNLCK else max(ints[6], 0)
        os.lseek(descriptor, byte, os.SEEK_SET)
        os.lockf(descriptor, os.F_TEST, 1)
    except OSError as error:
        return 0 if isinstance(error, (PermissionError, BlockingIOError)) else None
    return None


def flock_blocks_records(descriptor: int) -> bool:
    """Whether the file has a flock that keeps POSIX locks out, as where the two share a table.

    Such a lock covers the whole file, and Linux names no process for it. POSIX cannot tell it from
    any other lock on the whole file. Neither way moves the descriptor's offset.
    """
    byte = _PROBED_BYTES + os.getpid()
    if sys.platform == "linux" and sys.maxsize > 2**32:
        return owner_of_byte(descriptor, byte) == 0
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except OSError:
        return True
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)
    return False


def listed_flocks() -> dict[tuple[int, int], int]:
    """Linux's list of flocks: for each device and inode, the pid that took the lock."""
    flocks = {}
    for row in map(bytes.split, proc.read(".", "locks").splitlines()):
        if row[1] == b"FLOCK" and row[5].count(b":") == 2:
            major, minor, inode = row[5].split(b":")
            flocks[os.makedev(int(major, 16), int(minor, 16)), int(inode)] = int(row[4])
    return flocks


def lists_every_flock() -> bool:
    """Whether `listed_flocks` is whole. It leaves out the processes that a container cannot see."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        return False
    return namespace == _INITIAL_PID_NAMESPACE and os.access("/proc/locks", os.R_OK)


def holds(pid: int, file: os.stat_result) -> bool:
    """Whether that process is seen to have the file open and locked. Only Linux shows that."""
    return any(b"FLOCK" in facts or b"OFDLCK" in facts for facts in _openings(pid, file))


def writes_to(pid: int, file: os.stat_result) -> bool:
    """Whether that process is seen to have the file open for writing, which gVisor shows too."""
    flags = (facts.partition(b"flags:")[2].split() for facts in _openings(pid, file))
    return any(int(words[0], 8) & (os.O_WRONLY | os.O_RDWR) for words in flags if words)


def _openings(pid: int, file: os.stat_result) -> list[bytes]:
    """What /proc says of each descriptor by which that process has the file open."""
    try:
        numbers = os.listdir(f"/proc/{pid}/fdinfo")
    except OSError:
        return []
    # The inode comes first, as a stat of some other file would hang if its server is away.
    facts = {number: proc.read(pid, f"fdinfo/{number}") for number in numbers}
    return [
        text
        for number, text in facts.items()
        if _may_be(text, file) and leads_to(f"/proc/{pid}/fd/{number}", file)
    ]


def _may_be(facts: bytes, file: os.stat_result) -> bool:
    """Whether a descriptor is locked, or has that inode, or the kernel names none."""
    return b"lock:" in facts or b"ino:" not in facts or b"ino:\t%d\n" % file.st_ino in facts


def leads_to(path: str, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), file)
    except OSError:
        return False

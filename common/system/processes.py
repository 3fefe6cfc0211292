"""The process table: from /proc on Linux, and elsewhere from ps."""

import os
import select
import time

from runutils.common.system import proc

_POLL_INTERVAL = 0.05
_SESSION_SCANS = 4
_MOST_FORKS_A_SECOND = 50_000
# Trying more pids than this costs more than listing /proc.
_LONGEST_RANGE = 256
_KILL_BIT = 1 << 8


class Process:
    def __init__(self, pid: int, parent: int, group: int, session: int, state: str, born: str):
        self.pid = pid
        self.parent = parent
        self.group = group
        self.session = session
        self.state = state
        # Tells this process from a later one with the same pid.
        self.identity = (pid, born)

    def is_alive(self) -> bool:
        return (now := find(self.pid)) is not None and now.identity == self.identity

    def describe(self) -> str:
        name = proc.name_of(self.pid)
        return f"pid {self.pid} ({name})" if name else f"pid {self.pid}"

    def was_killed(self) -> bool:
        """Whether it has been sent KILL, and has yet to die of it."""
        pending = proc.read(self.pid, "status").partition(b"\nShdPnd:")[2].split()[:1]
        return any(int(mask, 16) & _KILL_BIT for mask in pending)


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _from_proc(pid: int) -> Process | None:
    fields = [field.decode() for field in proc.stat_fields(pid)]
    # A process whose first thread has exited looks like a zombie.
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[1]), int(fields[2]), int(fields[3]), fields[0], fields[19])


def _from_ps() -> list[Process]:
    import subprocess

    columns = ["-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="]
    listing = subprocess.run(["ps", "-A", *columns], capture_output=True, text=True, check=True)
    found = []
    for pid, parent, group, state in map(str.split, listing.stdout.splitlines()):
        if state[0] != "Z" and (session := _session_of(int(pid))) is not None:
            found.append(Process(int(pid), int(parent), int(group), session, state[0], ""))
    return found


def living() -> list[Process]:
    """Every process but the zombies."""
    if not proc.is_mounted():
        return _from_ps()
    return [process for process in map(_from_proc, sorted(_pids())) if process]


def in_session(session: int, since: float = 0) -> list[int]:
    """Live members of a session: at least one if there is any. Far cheaper than `living`.

    `since` is when its leader was started, if that is known, by the wall clock.
    """
    if not proc.is_mounted():
        return [process.pid for process in _from_ps() if process.session == session]
    seen: set[int] = set()
    # A member may fork and exit behind our back, so look at the newcomers too.
    for _ in range(_SESSION_SCANS):
        newcomers = _pids_from(session, since) - seen
        members = [pid for pid in newcomers if _session_of(pid) == session and _from_proc(pid)]
        if members or not newcomers:
            break
        seen |= newcomers
    return members


def _pids_from(first: int, since: float) -> set[int]:
    """Pids are given out in turn, so unless they have come round, newer ones are higher."""
    try:
        last, highest = (int(proc.read("sys/kernel", name)) for name in ("ns_last_pid", "pid_max"))
    except ValueError:
        return _pids()
    if not (first <= last and abs(time.time() - since) * _MOST_FORKS_A_SECOND < highest):
        return _pids()
    if last - first > _LONGEST_RANGE:
        return {pid for pid in _pids() if pid >= first}
    return set(range(first, last + 1))


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def find(pid: int) -> Process | None:
    if proc.is_mounted():
        return _from_proc(pid)
    return next((process for process in _from_ps() if process.pid == pid), None)


def wait_for_exit(pid: int, timeout: float | None = None) -> None:
    """Wait for any process to end. Without pidfds this returns early, so check afterwards."""
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return
    except (AttributeError, OSError):
        time.sleep(_POLL_INTERVAL if timeout is None else min(timeout, _POLL_INTERVAL))
        return
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    poller.poll(None if timeout is None else min(timeout, 86400) * 1000)
    os.close(descriptor)

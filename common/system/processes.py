"""The process table: from /proc on Linux, and elsewhere from ps."""

import os
import select
import sys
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


class Leader:
    """A child of ours that leads a session, which may go on after it.

    Linux lets us see its end and reap it later, which keeps its pid from being reused until then.
    The POSIX way reaps it at once, and its pid stays reserved only while its session has members.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._status: int | None = None

    def has_ended(self, waits: bool = False) -> bool:
        options = 0 if waits else os.WNOHANG
        if self._status is not None:
            return True
        # Without /proc, `in_session` might take the zombie for a member.
        if sys.platform == "linux" and proc.is_mounted():
            try:
                return bool(os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT | options))
            except OSError:
                pass
        pid, status = os.waitpid(self._pid, options)
        if pid:
            self._status = status
        return bool(pid)

    def reap(self) -> int:
        """Once it has ended: its exit status, or -N if signal N killed it."""
        if self._status is None:
            self._status = os.waitpid(self._pid, 0)[1]
        return os.waitstatus_to_exitcode(self._status)


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _from_proc(pid: int) -> Process | None:
    fields = [field.decode() for field in proc.stat_fields(pid)]
    # A process whose first thread has exited looks like a zombie.
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[1]), int(fields[2]), int(fields[3]), fields[0], fields[19])


def _ps(*arguments: str) -> list[list[str]]:
    """The words of each row. An OSError if there is no ps that works, or no room for a process."""
    import subprocess

    answer = subprocess.run(["ps", *arguments], capture_output=True, check=False)
    if not answer.stdout and (answer.stderr or "-A" in arguments):
        raise OSError("cannot list processes: there is no /proc, and ps fails")
    return [row.split() for row in os.fsdecode(answer.stdout).splitlines()]


def _from_ps() -> list[Process]:
    found = []
    columns = ["-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="]
    for pid, parent, group, state in _ps("-A", *columns):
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
        try:
            return [process.pid for process in _from_ps() if process.session == session]
        except OSError:
            return [session] if _exists(-session) else []  # Only its first group can be seen.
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


def _exists(target: int) -> bool:
    """Whether there is such a process, or such a group if negative. A zombie counts."""
    try:
        os.kill(target, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def find(pid: int) -> Process | None:
    if proc.is_mounted():
        return _from_proc(pid)
    try:
        return next((process for process in _from_ps() if process.pid == pid), None)
    except OSError:
        session = _session_of(pid)
        return None if session is None else Process(pid, 0, pid, session, "?", "")


def start_times() -> dict[int, float]:
    """When each process started, by ps: on the wall clock, and to within a second."""
    now = time.time()
    rows = _ps("-A", "-o", "pid=", "-o", "etime=")
    times = {}
    for pid, elapsed in (row for row in rows if len(row) == 2):
        # [[DAYS-]HOURS:]MINUTES:SECONDS, or a dash if it is unknown
        parts = elapsed.replace("-", ":").split(":")[::-1]
        if all(map(str.isdecimal, parts)):
            units = zip(parts, (1, 60, 3600, 86400), strict=False)
            times[int(pid)] = now - sum(int(part) * unit for part, unit in units)
    return times


def shows_variable(pid: int, name: str, value: str) -> bool:
    """Whether ps shows that the process was started with this in its environment."""
    return any(f"{name}={value}" in row for row in _ps("eww", "-o", "command=", "-p", str(pid)))


def scope_of_pids() -> list[str]:
    """What tells our pids from others under the same host name: Linux's boot and namespace."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        return []
    return [proc.read("sys/kernel", "random/boot_id").decode(), namespace]


def resident_memory() -> int | None:
    """Our own, in bytes. POSIX knows only the peak: None."""
    pages = proc.read("self", "statm").split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else None


def wait_for_exit(pid: int, timeout: float | None = None) -> None:
    """Wait for any process to end. Without pidfds this returns early, so check afterwards."""
    if sys.platform == "linux":
        try:
            descriptor = os.pidfd_open(pid)
        except ProcessLookupError:
            return
        except (AttributeError, OSError):
            pass  # This Python or this kernel is without them.
        else:
            poller = select.poll()
            poller.register(descriptor, select.POLLIN)
            poller.poll(None if timeout is None else min(timeout, 86400) * 1000)
            os.close(descriptor)
            return
    time.sleep(_POLL_INTERVAL if timeout is None else min(timeout, _POLL_INTERVAL))

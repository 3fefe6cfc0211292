"""How the wrappers of a stack tell the one that records the run what they did.

The recorder keeps a file in memory at one fixed descriptor, closed on exec. A wrapper that finds
that file in its parent (`program` looks) opens it, keeps it at the same descriptor, and appends a
line `PID TIME EVENT` for each `exits.report`. So a report passes through any program that only
execs, never through a script's shell, and the command itself inherits nothing.

The events are `start CHILD IS_CERTAIN` just before a command's exec, `join` when that command turns
out to be a wrapper, and the name of an outcome, such as `skipped`.
"""

import fcntl
import os
import time

from common.cli import exits
from common.process import signals
from common.process.descriptors import REPORTS, REPORTS_NAME

_joined: int | None = None


def join(path: str, link: str) -> None:
    """Report to the recorder whose file our parent has at that path."""
    global _joined
    try:
        _joined = _report_to(os.open(path, os.O_WRONLY | os.O_APPEND), _recorder_of(link))
    except OSError:
        return
    exits.report("join")


def _recorder_of(link: str) -> int:
    return int(link.rpartition(f"{REPORTS_NAME}:")[2].split()[0])


def _report_to(opened: int, recorder: int) -> int:
    try:
        descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, REPORTS)
        os.close(opened)
    except OSError:
        descriptor = opened  # The limit on open files is too low, so our children cannot join.
    pid = os.getpid()

    def report(event: str) -> None:
        try:
            os.write(descriptor, f"{pid} {time.monotonic()} {event}\n".encode())
        except OSError:
            return
        signals.send(recorder, signals.signal.SIGCHLD)  # It only wakes the recorder's loop.

    exits.report_to(report)
    return descriptor


def _nameless_file(name: str) -> int:
    """/proc still shows the name. Not every build of Python has memfd_create, even on Linux."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    for directory in "/dev/shm", os.environ.get("TMPDIR") or "/tmp":
        path = f"{directory}/{os.urandom(8).hex()}-{name}"
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError:
            continue
        os.unlink(path)
        return descriptor
    return os.open(os.devnull, os.O_RDWR)  # The job runs all the same, and its status decides.


class Summary:
    """What the stack did."""

    # The starts of the command itself, and the time of the first.
    attempts = 0
    first_start = 0.0
    # Whether that first start may yet turn out to be a wrapper's.
    is_doubtful = False
    # What a wrapper said of the last attempt, if anything.
    outcome = ""


class Recorder:
    def __init__(self) -> None:
        """Have our own reports, and those of the wrappers that we start, come to us."""
        self._outer = None
        if exits.is_reporting() and _joined is not None:
            self._outer = os.dup(_joined)
            os.close(_joined)
        opened = _nameless_file(f"{REPORTS_NAME}:{os.getpid()}")
        fcntl.fcntl(opened, fcntl.F_SETFL, os.O_APPEND)
        self._descriptor = _report_to(opened, os.getpid())

    def _read(self) -> bytes:
        return os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)

    def pass_outwards(self) -> None:
        """Give all the reports to the recorder around us, if there is one."""
        if self._outer is not None:
            os.write(self._outer, self._read())

    def summary(self) -> Summary:
        summary = Summary()
        # Only what a wrapper started as its command counts, and not its hooks.
        stack = {str(os.getpid())}
        starts: list[tuple[float, bool]] = []
        for pid, moment, event, *details in map(str.split, self._read().decode().split("\n")[:-1]):
            if pid not in stack:
                continue
            if event == "start":
                stack.add(details[0])
                starts.append((float(moment), details[1] == "0"))
                summary.outcome = ""
            elif event == "join":
                del starts[-1:]
            elif event != "killed" or not summary.outcome:
                summary.outcome = event
        summary.attempts = len(starts)
        if starts:
            summary.first_start, summary.is_doubtful = starts[0]
        return summary

"""How the wrappers of a stack tell the one that records the run what they did.

The recorder keeps a file in memory at one fixed descriptor, closed on exec. A wrapper that finds
the file in an ancestor (`program` looks) keeps it at the same descriptor, and appends a line
`PID TIME TOOL EVENT` for each `messages.report`. A program that stands before a wrapper inherits
the file, as it may change the user; the job itself does not. Nested recorders share one file.

The events are `record COMMAND_LINE` from a recorder, `start CHILD IS_CERTAIN` just before a
command's exec, `join IS_LISTED` from a wrapper, which may be listed in such a command line, and the
name of an outcome, such as `skipped`.
"""

import fcntl
import os
import sys

from runutils.common.cli import messages
from runutils.common.system.descriptors import REPORTS, REPORTS_NAME, open_unlinked

_NOT_RUN = ("skipped", "refused", "timeout")


def _command_line() -> str:
    """Ours, in a form that ends the same as that of any wrapper around us."""
    return ascii([os.path.basename(sys.argv[0]), *sys.argv[1:]])[2:]


def join(path: str, distance: int) -> None:
    """Report to the file at that path, which a process that many generations above us holds."""
    try:
        opened = os.open(path, os.O_RDWR | os.O_APPEND) if distance else os.dup(REPORTS)
    except OSError:
        return
    if not distance:
        os.close(REPORTS)
    is_listed = f"{_command_line()}\n".encode() in _read(opened, 0)
    if is_listed or distance <= 1:
        _report_to(opened)
        messages.report(f"join {is_listed:d}")
    else:
        os.close(opened)  # We are a part of the job's script.


def _read(descriptor: int, offset: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, offset)


def _report_to(opened: int) -> None:
    try:
        messages.report_to(fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, REPORTS))
        os.close(opened)
    except OSError:
        messages.report_to(opened)  # The limit on open files is too low for others to join.


def _file_in_memory() -> int:
    if hasattr(os, "memfd_create"):  # Not every build of Python has it, even on Linux.
        return os.memfd_create(REPORTS_NAME)
    for directory in "/dev/shm", os.environ.get("TMPDIR") or "/tmp":
        try:
            return open_unlinked(directory, REPORTS_NAME)
        except OSError:
            continue
    return os.open(os.devnull, os.O_RDWR)  # The job runs all the same, and its status decides.


class Summary:
    """What the stack did."""

    # The starts of the command itself, and the time of the first.
    attempts = 0
    first_start = 0.0
    # Whether that first start may yet turn out to be a wrapper's.
    may_be_wrapper = False
    # What a wrapper said of the last attempt, if anything, and which tool that was.
    outcome = tool = ""


class Recorder:
    def __init__(self) -> None:
        """Have our own reports, and those of the wrappers that we start, come to us."""
        if not messages.report_file():
            opened = _file_in_memory()
            fcntl.fcntl(opened, fcntl.F_SETFL, os.O_APPEND)
            _report_to(opened)
        self._file = messages.report_file() or 0
        self._offset = os.fstat(self._file).st_size
        messages.report(f"record {_command_line()}")

    def summary(self) -> Summary:
        summary = Summary()
        # Only what a wrapper started as its command counts, and not its hooks.
        stack = {str(os.getpid())}
        starts: list[tuple[float, bool]] = []
        for line in _read(self._file, self._offset).decode().split("\n")[:-1]:
            pid, moment, tool, event, *details = line.split()
            # After a hit, such a wrapper is renewing the cache in the background.
            is_listed = details == ["1"] and summary.outcome != "cached"
            if event == "join" and (pid in stack or is_listed):
                stack.add(pid)
                del starts[-1:]
            elif pid not in stack or event == "record":
                continue
            elif event == "start":
                stack.add(details[0])
                starts.append((float(moment), details[1] == "0"))
                summary.outcome = ""
            elif event == "ok":  # A status was forgiven, but a gate's refusal is still no run.
                summary.outcome = summary.outcome if summary.outcome in _NOT_RUN else ""
            elif event != "killed" or not summary.outcome:
                summary.outcome, summary.tool = event, tool
        summary.attempts = len(starts)
        if starts:
            summary.first_start, summary.may_be_wrapper = starts[0]
        return summary

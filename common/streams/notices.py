"""Who gets a line that reports no fault, such as that we sleep, or that we hold output.

A person who follows a terminal or a runner's log wants it. cron would mail it, and `$(... 2>&1)`
would take it for output. Import this module only when such a line is due.
"""

import os
import stat

from runutils.common.process import runners, stack
from runutils.common.system import proc


def is_stderr_watched() -> bool:
    """Whether our stderr leads to a terminal, or to the log of a CI runner or a pod."""
    if stack.kind_given(2) is None and os.isatty(2):
        return True
    if (end := _end_of_stderr()) is None:
        return False
    return proc.is_terminal(*end) or runners.is_log(*end)


def may_tell_of_holding() -> bool:
    """That notice also goes to a container's stderr, as its log would otherwise just be empty."""
    if is_stderr_watched():
        return True
    if (end := _end_of_stderr()) is None or (file := proc.open_file(*end)) is None:
        return False
    return stat.S_ISFIFO(file.st_mode) and runners.has_open(1, 2, file)


def _end_of_stderr() -> tuple[int, int] | None:
    """The process and the stream by which our stderr leaves the wrappers around us.

    There is none if one of them stores it, or if we cannot see that far.
    """
    pid, stream = proc.own_pid(), 2
    while pid and (file := proc.open_file(pid, stream)):
        kind = stack.kind_marked(proc.descriptor_path(pid, stream))
        if kind is None:
            return pid, stream
        if kind == stack.KEPT:
            return None
        command = runners.outermost_writer(pid, file)
        pid, stream = proc.parent_of(command), 1 if runners.has_open(command, 1, file) else 2
    return None

"""Hearing of changes in a directory."""

import fcntl
import sys


def signal_on_change(directory: int, number: int, writes: bool) -> bool:
    """Have that signal sent to us when the open directory, or a file in it, is touched.

    With `writes`, also for each new file and each write. False if the caller must poll instead.
    """
    if sys.platform == "linux":
        events = fcntl.DN_ATTRIB | fcntl.DN_MULTISHOT
        if writes:
            events |= fcntl.DN_MODIFY | fcntl.DN_CREATE
        try:
            fcntl.fcntl(directory, fcntl.F_SETSIG, number)
            fcntl.fcntl(directory, fcntl.F_NOTIFY, events)
        except OSError:
            return False
        return True
    return False

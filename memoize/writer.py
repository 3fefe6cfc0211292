"""Waiting for another run that is writing the same entry.

That run holds the lock on the draft. Once its command starts, it also keeps a note in the file for
the next details: its pid, followed by ` miss` unless it is a refresh. The note tells a waiter whom
it waits for. Only a caller that finds the lock taken imports this module.
"""

import fcntl
import os

from runutils.common.cli import messages
from runutils.common.process import loop
from runutils.common.state import holders, locks
from runutils.common.system import proc
from runutils.memoize.cache import NEXT_DETAILS, PARTIAL, beside

# How long a caller waits for another run before it says so.
_SILENT_WAIT = 1.0


class _Note:
    """What the run that is writing an entry says of itself."""

    def __init__(self, pid: int, is_refresh: bool) -> None:
        self.pid = pid
        self.is_refresh = is_refresh


def _read_note(entry_path: str) -> _Note | None:
    """None if the writer has not begun, is committing, or was cancelled."""
    try:
        with open(beside(entry_path, NEXT_DETAILS), "rb") as file:
            pid, _, role = file.read(32).partition(b" ")
    except OSError:
        return None
    return _Note(int(pid), is_refresh=role != b"miss") if pid.isdigit() else None


def is_ancestor(entry_path: str, draft: int) -> bool:
    """Whether the writer is a parent of ours, so that each would wait for the other for ever."""
    if holders.held_by_ancestor(draft):
        return True
    # Where the kernel does not show who holds a lock, the writer's own note does.
    note = _read_note(entry_path)
    return note is not None and note.pid in proc.ancestors(os.getpid())


def wait_for_lock(entry_path: str, draft: int) -> None:
    """Take the lock on the draft's descriptor, once the writer lets go of it."""
    messages.log("waiting for another run of this command")
    task = loop.Task(fcntl.flock, draft, fcntl.LOCK_EX)
    if not loop.wait(lambda: task.done, _SILENT_WAIT):
        _explain_wait(entry_path, draft)
    loop.wait(lambda: task.done)
    task.check()


def _explain_wait(entry_path: str, draft: int) -> None:
    """Behind an ordinary miss a script waits in silence, as it would for the command."""
    note = _read_note(entry_path)
    if note and note.is_refresh:
        messages.say(f"waiting for a refresh of this entry by pid {note.pid}")
    elif _was_cancelled(entry_path, draft) or os.isatty(2):
        messages.say("waiting for an earlier run of this command to end")


def _was_cancelled(entry_path: str, draft: int) -> bool:
    """Whether --forget or --clear took the writer's note. One that has ended has no draft left."""
    has_note = os.path.lexists(beside(entry_path, NEXT_DETAILS))
    return not has_note and locks.is_at(draft, beside(entry_path, PARTIAL))

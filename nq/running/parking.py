"""Parking: waiting for a lock as flock(1), which takes a tenth of an idle interpreter's memory.

1. `park` execs flock(1). The pid, children, descriptors and environment survive that.
2. flock gets the lock and execs a new interpreter, which calls `nq.park.wake`.
3. `wake` calls `unpark`, and goes on as the job or the supervisor.

A list's runner uses the same way back, without flock, to be rid of its submitter's memory.
"""

import os
import sys

from runutils.common.cli.options import ROOT
from runutils.common.process import programs
from runutils.common.system import descriptors, proc

# The first word of what is passed on. A release that passes something else must change it.
FORMAT = "format-3"
# Its first argument is the directory in which `runutils` is installed.
WAKE_SCRIPT = (
    "import sys; sys.argv[0] = 'nq'; sys.path.append(sys.argv.pop(1));"
    " from runutils.nq.park import wake; wake()"
)
_OPTIONS = ["--no-fork", "--shared"]


def find_flock(locked: int) -> str | None:
    """The path of a flock(1) that can park, if any. BusyBox's would say no only once exec'd.

    It must see the lock that we hold on the open file `locked`, or it would never wait.
    """
    if not proc.is_mounted():
        return None  # Only with /proc does opening /dev/fd/N give an open file of its own.
    actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, locked, 0)]
    actions += [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    try:
        path = programs.find("flock")
        trial = ["flock", *_OPTIONS, "--nonblock", "--conflict-exit-code=42", "/dev/fd/0", "true"]
        status = os.waitpid(os.posix_spawn(path, trial, os.environ, file_actions=actions), 0)[1]
    except (programs.CannotStart, OSError):
        return None
    return path if os.waitstatus_to_exitcode(status) == 42 else None


def park(flock: str, awaited: int, role: str, job_id: str, kept: list[int]) -> None:
    """Become flock(1) until the file open as `awaited` is unlocked. Returns only if we cannot."""
    # flock would recreate a log that has been moved, were it given the log's name.
    path = f"/dev/fd/{awaited}"
    # flock opens the path with O_CREAT, which Linux may refuse on another user's file.
    if os.fstat(awaited).st_uid != os.geteuid() or not os.access(path, os.R_OK):
        return
    _exec([flock, *_OPTIONS, path], role, job_id, kept, [awaited])


def restart(role: str, job_id: str, kept: list[int]) -> None:
    """Wake at once in a new interpreter. Returns only if we cannot."""
    _exec([], role, job_id, kept, [])


def _exec(waiter: list[str], role: str, job_id: str, kept: list[int], lent: list[int]) -> None:
    """Exec the words of `waiter` and then those that wake us. `lent` is for the waiter alone."""
    inherited = filter(os.get_inheritable, descriptors.all_open())
    # In any other locale than C, flock would keep the locale's files in memory while it waits.
    locale = f"={os.environ['LC_ALL']}" if "LC_ALL" in os.environ else ""
    state = [FORMAT, role, job_id, " ".join(map(str, kept)), " ".join(map(str, inherited)), locale]
    wake = [sys.executable, "-I", "-S", "-c", WAKE_SCRIPT, os.path.dirname(ROOT), *state]
    words = [*waiter, *wake]
    _set_inheritable([*lent, *kept], True)
    try:
        os.execve(words[0], words, os.environ | {"LC_ALL": "C"})
    except OSError:
        _set_inheritable([*lent, *kept], False)


def unpark(words: list[str]) -> tuple[str, str, list[int]]:
    """Put descriptors and environment back. Returns the role, the id and the kept descriptors."""
    _, role, job_id, own, inherited, locale = words
    kept = list(map(int, own.split()))
    for descriptor in set(descriptors.all_open()).difference(kept, map(int, inherited.split())):
        os.close(descriptor)  # The file that we waited for, and flock's own copy of it.
    _set_inheritable(kept, False)
    if locale:
        os.environ["LC_ALL"] = locale[1:]
    else:
        del os.environ["LC_ALL"]
    return role, job_id, kept


def _set_inheritable(numbers: list[int], inheritable: bool) -> None:
    for descriptor in numbers:
        os.set_inheritable(descriptor, inheritable)

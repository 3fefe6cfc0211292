"""Parking: waiting for a lock as flock(1), which takes a tenth of an idle interpreter's memory.

1. `park` execs flock(1), with the process's state as arguments (state.py).
2. flock gets the lock and execs a new interpreter, which calls `nq.park.wake`.
3. `wake` reads the state, calls `unpark`, and goes on as the job or the supervisor.
"""

import os
import sys

from common.cli.tool import ROOT
from common.process import descriptors, executable
from nq.state import Job, Parked, Supervisor

# Its first argument is the directory in which nq is installed.
WAKE_SCRIPT = (
    "import sys; sys.argv[0] = 'nq'; sys.path.append(sys.argv.pop(1));"
    " from nq.park import wake; wake()"
)


def park(waiter: Job | Supervisor, awaited: int) -> None:
    """Become flock(1) until the file open as `awaited` is unlocked. Returns only if we cannot."""
    # flock would recreate a log that has been moved, were it given the log's name.
    path = f"/dev/fd/{awaited}"
    # flock opens the path with O_CREAT, which Linux may refuse on another user's file.
    if os.fstat(awaited).st_uid != os.geteuid() or not os.access(path, os.R_OK):
        return
    if not (flock := _find_flock()):
        return
    inherited = list(filter(os.get_inheritable, descriptors.all_open()))
    parked = Parked(waiter, inherited, os.environ.get("LC_ALL"))
    wake = [sys.executable, "-I", "-S", "-c", WAKE_SCRIPT, ROOT, *parked.to_arguments()]
    for descriptor in (awaited, *waiter.descriptors()):
        os.set_inheritable(descriptor, True)
    # In any other locale, flock would keep the locale's files in memory while it waits.
    os.environ["LC_ALL"] = "C"
    try:
        os.execv(flock, ["flock", "--no-fork", "--shared", path, *wake])
    except OSError:
        os.set_inheritable(awaited, False)
        _restore(parked)


def unpark(parked: Parked) -> None:
    """Put the descriptors and the environment back as they were before `park`."""
    keep = {*parked.inherited, *parked.waiter.descriptors()}
    for descriptor in descriptors.all_open():
        if descriptor not in keep:
            os.close(descriptor)  # The file that we waited for, and flock's own copy of it.
    _restore(parked)


def _restore(parked: Parked) -> None:
    for descriptor in parked.waiter.descriptors():
        os.set_inheritable(descriptor, False)
    if parked.lc_all is None:
        del os.environ["LC_ALL"]
    else:
        os.environ["LC_ALL"] = parked.lc_all


def _find_flock() -> str | None:
    """The path of flock(1), if it has --no-fork.

    BusyBox's lacks that option, and would say so only once it had replaced this process.
    """
    try:
        path = executable.find("flock")
        with open(path, "rb", buffering=0) as file:
            return path if b"no-fork" in file.read(1024 * 1024) else None
    except (executable.CannotStart, OSError):
        return None

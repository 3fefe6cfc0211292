"""Waiting for a lock as flock(1), which takes a tenth of an idle interpreter's memory.

exec keeps the pid, the children and the descriptors. A queue may be parked across an upgrade, so
the arguments that `wake` is given must stay readable by later releases.
"""

import os
import sys

from common import program
from common.cli.tool import ROOT, Tool
from common.process import descriptors, executable

_WAKE = (
    "import sys; sys.argv[0] = 'nq'; sys.path.append(sys.argv.pop(1));"
    " from nq.park import wake; wake()"
)


def _flock() -> str | None:
    """util-linux's. BusyBox's cannot exec the command, and would fail only when it is too late."""
    try:
        path = executable.find("flock")
        with open(path, "rb", buffering=0) as file:
            return path if b"no-fork" in file.read(1024 * 1024) else None
    except (executable.CannotStart, OSError):
        return None


def until_unlocked(awaited: int, ours: list[int], role: str, state: list[str]) -> None:
    """Start afresh in that role once `awaited` is unlocked. Returns only if we cannot park."""
    # By descriptor, or flock would recreate a log that was moved away.
    path = f"/dev/fd/{awaited}"
    # It opens with O_CREAT, which Linux may refuse on another user's file.
    if os.fstat(awaited).st_uid != os.geteuid() or not os.access(path, os.R_OK):
        return
    if not (flock := _flock()):
        return
    callers = list(filter(os.get_inheritable, descriptors.all_open()))
    lists = [",".join(map(str, numbers)) for numbers in (callers, ours)]
    locale = f"={os.environ['LC_ALL']}" if "LC_ALL" in os.environ else ""
    python = [sys.executable, "-I", "-S", "-c", _WAKE, ROOT, role, *lists, locale, *state]
    for descriptor in (awaited, *ours):
        os.set_inheritable(descriptor, True)
    # In any other locale, flock would map its files for as long as it waits.
    os.environ["LC_ALL"] = "C"
    try:
        os.execv(flock, ["flock", "--no-fork", "--shared", path, *python])
    except OSError:
        _restore_locale(locale)
        for descriptor in (awaited, *ours):
            os.set_inheritable(descriptor, False)


def _restore_locale(saved: str) -> None:
    """`saved` is "=" and the caller's LC_ALL, or empty if there was none."""
    if saved:
        os.environ["LC_ALL"] = saved[1:]
    else:
        del os.environ["LC_ALL"]


def wake() -> None:
    program.run(Tool("nq", (), lambda arguments: _resume(*arguments.operands)))


def _resume(role: str, callers: str, ours: str, locale: str, *state: str) -> int:
    _restore_locale(locale)
    for descriptor in descriptors.all_open():
        if str(descriptor) in ours.split(","):
            os.set_inheritable(descriptor, False)
        elif str(descriptor) not in callers.split(","):
            os.close(descriptor)  # The lock that we waited for, and flock's own copy of it.
    if role == "job":
        from nq import job

        job.resume(list(state))
    from nq import supervisor

    return supervisor.resume(list(state))

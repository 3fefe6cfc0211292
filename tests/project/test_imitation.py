"""The imitation of other systems has the effects that it claims, and gVisor is really gVisor."""

import shutil
from pathlib import Path

import pytest

from tests.support import imitation
from tests.support.gvisor import in_gvisor
from tests.support.helpers import outcome, run

PRELUDE = """
import _thread, fcntl, os, select, sys
AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB
def fails(function, *arguments):
    try:
        function(*arguments)
    except (OSError, RuntimeError):
        return True
    return False
"""
# Each prints whether the system that it belongs to is being imitated.
PROBES = [
    ("bsd", "print(sys.platform != 'linux')"),
    ("bsd", "print(not hasattr(os, 'waitid'))"),
    ("bsd", "print(fails(open, '/proc/self/stat'))"),
    ("bsd", "print(fails(os.listdir, '/proc'))"),
    ("bsd", "print(fails(os.fchmod, os.pipe()[0], 0o700))"),
    (
        "bsd",
        "r, w = os.pipe(); os.close(r); p = select.poll(); p.register(w, 0); print(not p.poll(0))",
    ),
    (
        "nfs",
        "f = open('f', 'w'); fcntl.flock(f, fcntl.LOCK_EX); print(fails(fcntl.lockf, f, AT_ONCE))",
    ),
    ("full", "open('full', 'w'); print(fails(_thread.start_new_thread, int, ()))"),
]


@pytest.mark.parametrize("systems", [["bsd"], ["nfs"], ["full"], ["bsd", "nfs", "full"]], ids=str)
def test_each_system_has_its_own_effects_only(systems):
    python = Path(imitation.launchers(systems)).parent / "bin/python"
    result = run(python, "-c", "\n".join([PRELUDE, *(probe for _, probe in PROBES)]))
    assert result.stdout.split() == [str(system in systems) for system, _ in PROBES]


def test_an_interpreter_that_is_started_as_nq_wakes_a_job_imitates_too():
    python = Path(imitation.launchers(["bsd"])).parent / "bin/python"
    wake = "[sys.executable, '-I', '-S', '-c', 'import sys; print(sys.platform)']"
    result = run(python, "-c", f"import os, sys; os.execve(sys.executable, {wake}, os.environ)")
    assert result.stdout == "freebsd14\n"


def test_the_fixture_changes_the_tools_but_not_their_commands(imitate):
    imitate("bsd")
    imitate("nfs")
    assert shutil.which("spew") == f"{imitation.launchers(['bsd', 'nfs'])}/spew"
    result = run("once", "python", "-c", "import sys; print(sys.platform)")
    assert outcome(result) == (0, "linux\n", "")


def test_gvisor_has_its_own_kernel_and_passes_on_the_outcome():
    Path("seen").write_text("hello\n")
    result = in_gvisor(
        "dmesg | grep -o -m1 gVisor; cat seen; echo $WORD >&2; exit 3", env={"WORD": "a"}
    )
    assert outcome(result) == (3, "gVisor\nhello\n", "a\n")

"""Running a script under gVisor, whose kernel is not Linux's and has only part of its features."""

import functools
import os
import tempfile

from tests.support.helpers import give_up, need, run


def in_gvisor(script, **options):
    """Run a bash script as `sh` would, in a sandbox with no network but its own loopback.

    It sees our files and environment. What it writes to files is gone when it ends, so have it
    print what the test checks.
    """
    need("runsc")
    if reason := _why_it_cannot_start():
        give_up(f"runsc cannot start: {reason}")
    return _run(script, **options)


@functools.cache
def _why_it_cannot_start():
    trial = _run("true")
    return None if trial.returncode == 0 else trial.stderr or f"status {trial.returncode}"


def _run(script, **options):
    # runsc fails to start with a TMPDIR other than /tmp, so only the script gets ours.
    with tempfile.TemporaryDirectory(dir="/tmp") as state:
        flags = [f"--root={state}", "--network=none", "--ignore-cgroups"]
        if os.geteuid() != 0:
            flags.append("--rootless")
        inside = ["env", f"TMPDIR={os.environ['TMPDIR']}", "bash", "-c", script]
        return run("env", "TMPDIR=/tmp", "runsc", *flags, "do", *inside, **options)

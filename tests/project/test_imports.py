"""Start-up is the speed that users feel, so the ordinary path imports only what is free."""

import sys

import pytest

from tests.support.commands import FUSING_WRAPPERS
from tests.support.helpers import need, run

FREE = {"errno", "fcntl", "select", "gc", "pwd", "stat", "time", "_sha256", "_sha2"}
EVERYDAY_OPTIONS = {
    "memoize": ["-t", "5m"],
    "retry": ["-n", "3", "-b", "2", "-j", "0.2", "-t", "1h"],
    "prefix": ["-p", "%T %n"],
    "once": ["-l", "job"],
    "ratelimit": ["-s", "-i", "6h"],
    "watchdog": ["-i", "1h"],
}


def imported(*arguments):
    result = run(sys.executable, "-E", "-X", "importtime", *arguments)
    assert result.returncode == 0, result.stderr
    return {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize("tool", [*FUSING_WRAPPERS, "nq"])
def test_the_ordinary_path_imports_nothing_dear(tool):
    arguments = [*EVERYDAY_OPTIONS.get(tool, []), "echo", "hi"]
    modules = imported(need(tool), *arguments) - imported("-c", "pass")
    assert modules - FREE == {"runutils"}


def test_waiting_for_jobs_imports_nothing_dear():
    run("nq", "true")
    modules = imported(need("nq"), "-w") - imported("-c", "pass")
    assert modules - FREE <= {"runutils", "resource"}

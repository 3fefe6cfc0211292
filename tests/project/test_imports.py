"""Start-up is the speed that users feel, so the ordinary path imports only what is free."""

import sys

import pytest

from tests.support.helpers import need, run

FREE = {"errno", "fcntl", "select", "gc", "stat", "time", "_sha256", "_sha2"}
ORDINARY_RUNS = {
    "spew": ["spew", "echo", "hi"],
    "memoize": ["memoize", "-t", "5m", "echo", "hi"],
    "retry": ["retry", "-n", "3", "-b", "2", "-j", "0.2", "-t", "1h", "echo", "hi"],
    "prefix": ["prefix", "-p", "%T %n", "echo", "hi"],
    "once": ["once", "-l", "job", "echo", "hi"],
    "ratelimit": ["ratelimit", "-s", "-i", "6h", "echo", "hi"],
    "nq": ["nq", "true"],
    "watchdog": ["watchdog", "-i", "1h", "echo", "hi"],
}


def imported(*arguments):
    result = run(sys.executable, "-E", "-X", "importtime", *arguments)
    assert result.returncode == 0, result.stderr
    return {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize("tool", ORDINARY_RUNS)
def test_the_ordinary_path_imports_nothing_dear(tool):
    name, *arguments = ORDINARY_RUNS[tool]
    modules = imported(need(name), *arguments) - imported("-c", "pass")
    assert modules - FREE == {"common", tool}


def test_waiting_for_jobs_imports_nothing_dear():
    run("nq", "true")
    modules = imported(need("nq"), "-w") - imported("-c", "pass")
    assert modules - FREE == {"common", "nq", "resource"}

"""What tests share. conftest.py gives each a fresh directory and environment."""

import hashlib
import os
import shutil
import socket
import subprocess
import time
from itertools import groupby
from pathlib import Path

import pytest

from tests.support.sandbox import TRACEBACK

CHECKOUT = Path(__file__).parents[2]
# Seconds. Only a failing test waits this long, so it can suit a busy machine.
TIMEOUT = 45


def give_up(reason):
    """Skip the test, or fail it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(program):
    """Return the program's path. Without it, skip the test, or fail it in CI."""
    path = shutil.which(program)
    if path is None:
        give_up(f"{program} is not installed")
    return path


def wait_until(predicate, timeout=TIMEOUT):
    """Return the predicate's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"not true after {timeout}s: {predicate}"
        time.sleep(0.01)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*argv, env=None, **options):
    """Popen in a new session, with env added to ours. Tests use `spawn`."""
    defaults = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "start_new_session": True,
    }
    return subprocess.Popen(argv, env={**os.environ, **(env or {})}, **defaults | options)


def finish(process, input=None, timeout=TIMEOUT):  # noqa: A002
    """Wait for a process and collect the rest of its output; refuse a traceback.

    Output is decoded as file names are, so os.fsencode returns the exact bytes.
    """
    try:
        streams = process.communicate(input and os.fsencode(input), timeout)
    except BaseException:
        process.kill()
        raise
    stdout, stderr = (os.fsdecode(data or b"") for data in streams)
    assert TRACEBACK not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*argv, input=None, timeout=TIMEOUT, **options):  # noqa: A002
    """Run a command to its end. Death by signal N is returncode -N."""
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with start(*argv, **options) as process:
        return finish(process, input, timeout)


def sh(script, *args, **options):
    """Run a bash script, with args as $1 and so on."""
    return run("bash", "-c", script, "bash", *args, **options)


def outcome(result):
    return result.returncode, result.stdout, result.stderr


def assert_complaint(result, tool, fragment="", status=125):
    """The tool explained itself in exactly one line, and exited with status."""
    assert result.returncode == status, result.stderr
    assert result.stderr.startswith(f"{tool}: "), result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    assert fragment in result.stderr


def await_file(name):
    """Shell code that blocks until the test creates this file."""
    return f"until [ -e {name} ]; do sleep 0.02; done"


def wait_for_file(name):
    wait_until(lambda: os.path.exists(name))


def touch(name):
    open(name, "a").close()


def times_run():
    """How many times commands have done `echo >>runs`."""
    with open("runs") as runs:
        return len(runs.readlines())


def seq(last):
    """What seq(1) prints."""
    return "".join(f"{number}\n" for number in range(1, last + 1))


def digest(data):
    """Stand in for large output, to spare pytest a diff of megabytes."""
    data = os.fsencode(data)
    return len(data), hashlib.sha256(data).hexdigest()


def blocks(lines):
    """Each run of equal lines with its length, sorted: a torn block shows as two."""
    return sorted((line, len(list(same))) for line, same in groupby(lines))

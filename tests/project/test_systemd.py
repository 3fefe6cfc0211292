"""The manual's systemd units: systemd accepts them, and their commands do as the page says."""

import os
import re
import shlex
import shutil
from pathlib import Path
from string import Template

import pytest

from manual.pages import ROOT
from runutils.common.cli import durations
from tests.support.helpers import (
    await_file,
    finish,
    need,
    outcome,
    run,
    touch,
    wait_for_file,
)
from tests.support.lq_server import Server

PAGE = (ROOT / "docs/lq.md").read_text()
UNITS = dict(re.findall(r"^```ini\n# \S+/(\S+)\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL))


def settings(name):
    return dict(re.findall(r"^(\w+)=(.*)", UNITS[name].replace("\\\n", " "), re.MULTILINE))


def arguments(name):
    """Those of ExecStart, with the test's directory for each that systemd would provide."""
    directories = dict.fromkeys(["STATE_DIRECTORY", "CREDENTIALS_DIRECTORY"], os.getcwd())
    _, *words = shlex.split(settings(name)["ExecStart"])
    return [Template(word).substitute(directories) for word in words]


@pytest.mark.parametrize("name", ["lq.service", "lq-work.service"])
def test_systemd_finds_no_fault(name):
    Path(name).write_text(UNITS[name].replace("/usr/local/bin/lq", shutil.which("lq")))
    result = run(need("systemd-analyze"), "verify", f"./{name}")
    assert result.returncode == 0, result.stderr
    # A misspelt setting is only a warning, and the machine's own units may have some too.
    assert name not in result.stdout + result.stderr


def test_systemd_leaves_the_worker_its_grace():
    unit, words = settings("lq-work.service"), arguments("lq-work.service")
    grace = durations.parse(words[words.index("--grace") + 1])
    assert unit["KillMode"] == "mixed"
    assert durations.parse(unit["TimeoutStopSec"]) > grace + 5


def test_a_stopped_worker_finishes_its_line_and_the_server_keeps_it(spawn):
    Path("token").write_text("secret\n")
    Path("job.sh").write_text(f"#!/bin/sh\ntouch started; {await_file('go')}\n")
    os.chmod("job.sh", 0o755)
    *options, _port = arguments("lq.service")
    server = Server(spawn, *options)
    os.environ["LQ_URL"] = server.url
    assert outcome(run("lq", "add", "--token-file", "token", "jobs", "one")) == (0, "1\n", "")

    worker = spawn("lq", *arguments("lq-work.service"))
    wait_for_file("started")
    worker.terminate()
    touch("go")
    assert finish(worker).returncode == int(settings("lq-work.service")["SuccessExitStatus"])

    server.restart()
    assert outcome(run("lq", "list", "--token-file", "token", "jobs.done")) == (0, "one\n", "")

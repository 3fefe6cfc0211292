"""A list that cannot work is refused before any line is queued."""

import os
import shlex
from pathlib import Path

import pytest

from tests.support.helpers import run, touch
from tests.support.nq_jobs import nq, rows


@pytest.mark.parametrize(
    ("command", "status", "cure"),
    [
        ("no-such-program", 127, "command not found"),
        ("'gzip -9'", 127, "sh -c"),
        ("'echo {} | cat'", 127, "sh -c"),
        ("'/bin/echo {}'", 127, "sh -c"),
        ("--csv no-such-program {name}", 127, "command not found"),
        ("sh -c 'echo {} >out{#}'", 125, "$NQJOBID"),
        ("--csv echo {name} {%}", 125, "$NQSLOT"),
        ("find {} -name x -exec echo {} ;", 125, "-I @"),
        ("-I {} nice find {} -execdir echo {} +", 125, "-I @"),
        ("sh -c 'cd {} && find . -exec echo \"{}\" \\;'", 125, "-I @"),
        ("find . -exec sh -c 'echo {}' ;", 125, "-I @"),
        ("--csv echo {name} {model.rl}", 125, "model.lr"),
    ],
)
def test_refused(command, status, cure):
    result = run("nq", "--each", *shlex.split(command), input="name,model.lr\na,1\n")
    assert (result.returncode, cure in result.stderr, rows()) == (status, True, [])


@pytest.mark.parametrize(
    "command",
    [
        "{}",
        "'./my tools/{}'",
        "sh -c 'echo ${#} {}'",
        "-I @ echo {#} {%} @",
        "-I @ find @ -exec echo {} +",
        "find . -exec true ; -name {}",
        "sh -c 'find . -exec true \\; ; echo {}'",
        "echo -exec {}",
    ],
)
def test_accepted(command):
    os.mkdir("my tools")
    os.symlink("/usr/bin/env", "my tools/true")
    touch("true")
    nq("--each", *shlex.split(command), input="true\n")
    assert run("nq", "-w", "--status").returncode == 0


def test_an_unfinished_job_may_yet_make_the_command():
    nq("--pause")
    nq("sh", "-c", "echo 'echo $1 >out' >made; chmod +x made")
    nq("--each", "./made", input="a\n")
    nq("--resume")
    nq("-w", "--status")
    assert Path("out").read_text() == "a\n"

"""The jobs and the entrypoint of docs/ci.md, run under a stand-in runner on a small C project."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.helpers import CHECKOUT, await_file, finish, need, run, times_run, touch
from tests.support.runner import GITHUB, RUNNER

PAGE = (CHECKOUT / "docs/ci.md").read_text()
# Each target goes on only once the test has seen its first line in the log.
MAKEFILE = f"""\
announce = @echo "started $@"; {await_file("seen-$@")}
.PHONY: deps build test
deps:
\t$(announce)
\tmkdir -p vendor && cp ../answer.h vendor
build:
\t$(announce)
\techo >>../runs
\tmkdir -p build && cc -Ivendor -o build/answer src/answer.c
test:
\t$(announce)
\ttest "$$(build/answer)" = 42
"""
SOURCE = '#include <stdio.h>\n#include "answer.h"\nint main(void) { puts(ANSWER); }\n'


def block_under(heading):
    return re.search(rf"^#+ {heading}\n.*?^```\w+\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]


def check_out(name):
    Path(name, "src").mkdir(parents=True)
    Path(name, "src/answer.c").write_text(SOURCE)
    Path(name, "Makefile").write_text(MAKEFILE)
    return Path(name)


def run_job(spawn, job, checkout):
    """Run its steps, but for the installation of runutils itself."""
    variables = dict(re.findall(r"(MEMOIZE_\w+): (.+)", job))
    steps = re.findall(r"- (?:run: )?((?:retry|memoize|watchdog) .+)", job)
    assert len(steps) == 4
    for step in steps:
        if "runs-on" in job:
            (checkout / "step").write_text(step)
            words = (*GITHUB, "bash", "-e", "step")
        else:
            words = (*RUNNER, "bash", "-ec", ': | eval "export CI_JOB_ID=1; $0"; exit 0', step)
        runner = spawn(*words, cwd=checkout, env=variables)
        for line in runner.stdout:
            if line.startswith(b"started "):
                touch(checkout / f"seen-{line.split()[1].decode()}")
            assert not line.startswith((b"retry:", b"memoize:")), line
        assert finish(runner).returncode == 0, step


@pytest.mark.parametrize("heading", ["GitHub Actions", "GitLab"])
def test_a_job_is_live_and_its_build_comes_back_in_a_fresh_checkout(spawn, heading):
    need("make")
    need("cc")
    job = block_under(heading)
    saved = re.search(r"paths?:\s+(?:- )?(.+)", job)[1]
    Path("answer.h").write_text('#define ANSWER "42"\n')
    first, second = check_out("first"), check_out("second")
    run_job(spawn, job, first)
    shutil.copytree(first / saved, second / saved)
    shutil.rmtree(first)
    run_job(spawn, job, second)
    assert times_run() == 1
    assert run(second / "build/answer").stdout == "42\n"


def test_the_entrypoint_is_live_and_ends_on_term(spawn):
    programs = {
        "entrypoint": block_under("A container's entrypoint"),
        "migrate": "echo migrated",
        "serve": "echo listening; exec sleep 600",
    }
    for name, text in programs.items():
        Path(name).write_text(text)
        os.chmod(name, 0o700)
    container = spawn("./entrypoint")
    assert [container.stdout.readline() for _ in range(2)] == [b"migrated\n", b"listening\n"]
    container.terminate()
    assert finish(container).returncode == 143


def test_the_first_example():
    command, _, output = block_under("CI and containers").removeprefix("$ ").partition("\n")
    assert run(*GITHUB, "bash", "-c", f"{command}; exit").stdout == output

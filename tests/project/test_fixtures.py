"""The cases under fixtures/, and the runner's own verdicts."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.commands import GROUPS
from tests.support.helpers import outcome, run
from tests.support.sandbox import TRACEBACK, read_proc

TESTS = Path(__file__).parents[1]
CASES = {f"{case.parent.name}/{case.name}": case for case in sorted(TESTS.glob("fixtures/*/*"))}
SHELL = "#!/bin/sh\n"


def run_case(*arguments, **env):
    # Through a file, as a report may quote a traceback, which `run` refuses.
    with open("report", "w+") as report:
        result = run(sys.executable, TESTS / "run_fixture.py", *arguments, stderr=report, env=env)
        report.seek(0)
        result.stderr = report.read()
    return result


def make_case(tool, files):
    directory = Path(tool, "case")
    directory.mkdir(parents=True)
    for name, text in files.items():
        (directory / name).write_text(text)
        if text.startswith(SHELL):
            (directory / name).chmod(0o755)
    return directory


@pytest.mark.fixture
@pytest.mark.parametrize(
    "case",
    CASES,
)
def test_case(case):
    result = run_case(CASES[case])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("tool", "files"),
    [
        ("cat", {"stdin": "a\r\nb", "expected-stdout": "a\r\nb"}),
        ("printf", {"args": "[%s]\na b\n\n", "expected-stdout": "[a b][]"}),
        ("echo", {"run": SHELL + '"$BIN" a b', "expected-stdout-contains": "b\na\n"}),
        ("sh", {"args": "-c\nkill $$\n", "expected-exit": "143\n"}),
        ("sh", {"args": '-c\nls -A; ls -A "$XDG_RUNTIME_DIR"\n', "expected-stdout": ""}),
        ("printenv", {"args": "RETRY_MAX\n", "expected-exit": "1\n"}),
        ("stack", {"args": "echo\nhi\n", "expected-stdout": "hi\n"}),
    ],
)
def test_runner_passes_in_silence_and_tidies_up(tool, files):
    assert outcome(run_case(make_case(tool, files), RETRY_MAX="1")) == (0, "", "")
    assert os.listdir(os.environ["TMPDIR"]) == []


@pytest.mark.parametrize(
    ("tool", "files", "reason"),
    [
        ("true", {"expected-stduot": ""}, "unknown file: expected-stduot"),
        ("false", {}, "exit status 1, expected 0"),
        ("true", {"expected-exit": "one"}, "not a number"),
        ("echo", {"expected-stdout": ""}, "stdout differs"),
        ("echo", {"args": "a\n", "expected-stdout-contains": "a\nb\n"}, "stdout lacks 'b'"),
        ("echo", {"args": "a\n", "expected-stderr-contains": "a\n"}, "stderr lacks 'a'"),
        ("true", {"expected-stderr-contains": "\n"}, "is empty"),
        ("sh", {"args": f"-c\necho '{TRACEBACK}' >&2\n"}, "a traceback"),
        ("true", {"needs-linux": "\n"}, "needs-linux is empty"),
        ("true", {"run": "not executable"}, "Permission denied"),
        ("no-such-tool", {}, "not on PATH"),
        ("every-nothing", {}, "no commands in the group"),
        ("stack", {}, "needs args or run"),
        ("stack", {"run": SHELL + '[ -z "$RUNUTILS_FUSE" ]'}, "with RUNUTILS_FUSE=0"),
        ("stack", {"run": SHELL + '[ -n "$RUNUTILS_FUSE" ]'}, "exit status 1"),
    ],
)
def test_runner_refuses(tool, files, reason):
    result = run_case(make_case(tool, files))
    assert result.returncode == 1
    assert result.stderr.startswith(f"FAIL {tool}/case\n")
    assert reason in result.stderr


def test_a_case_runs_under_the_imitation_unless_it_needs_linux():
    case = make_case("spew", {"run": SHELL + 'head -n1 "$BIN"; exit 1'})
    assert "/bsd-nfs/bin/python" in run_case(case, FIXTURE_IMITATE="nfs,bsd").stderr
    assert "not 'beos'" in run_case(case, FIXTURE_IMITATE="beos").stderr
    (case / "needs-linux").write_text("It reads /proc.\n")
    assert outcome(run_case(case, FIXTURE_IMITATE="bsd")) == (0, "", "")
    assert run_case(case).returncode == 1


def test_a_shared_case_runs_for_its_whole_group_or_for_those_named():
    script = SHELL + 'echo {tool} {TOOL} "${BIN##*/}" {plain} . >>"$SEEN"; [ {tool} != once ]'
    case, seen = make_case("every-wrapper", {"run": script}), Path("seen").absolute()
    result = run_case(case, SEEN=str(seen))
    assert (result.returncode, result.stderr.count("\n  for ")) == (1, 1)
    assert "for once:" in result.stderr
    assert [line.split()[2] for line in seen.read_text().splitlines()] == GROUPS["every-wrapper"]

    seen.unlink()
    assert outcome(run_case(case, "retry", SEEN=str(seen))) == (0, "", "")
    assert seen.read_text() == "retry RETRY retry -n1 .\n"


@pytest.mark.parametrize(
    ("group", "members"),
    [
        ("every-command", {"lq", "nqterm", "spew"}),
        ("every-wrapper", {"spew", "sqlock"}),
        ("every-gate", {"once", "ratelimit", "sqlock"}),
        ("every-local-gate", {"once", "ratelimit"}),
        ("every-queue-tool", {"nq", "nqtail", "nqterm"}),
        ("every-submitter", {"nq", "nqterm"}),
    ],
)
def test_a_group_finds_its_commands(group, members):
    assert members <= set(GROUPS[group])


def test_runner_ends_a_case_that_hangs():
    result = run_case(make_case("sleep", {"args": "600\n"}), FIXTURE_TIME_LIMIT="1")
    assert result.returncode == 1
    assert "timed out" in result.stderr


def test_runner_ends_and_reports_a_process_left_behind(tmp_path):
    # A subshell, as a process in the middle of exec shows no environment.
    script = SHELL + 'mkfifo never; (read -r _ <never) & echo $! >"$PID_FILE"'
    case = make_case("true", {"run": script})
    result = run_case(case, FIXTURE_GRACE="0", PID_FILE=str(tmp_path / "pid"))
    pid = int(Path("pid").read_text())
    assert result.returncode == 1
    assert f"left a process behind: {pid}" in result.stderr
    assert read_proc(pid, "cmdline") == b""

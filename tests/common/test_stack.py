"""What the wrappers of a stack tell each other, with Linux's extras and without them."""

import json
from pathlib import Path

import pytest

from tests.support.gvisor import in_gvisor
from tests.support.helpers import outcome, sh

FLAKY = "retry -d 0 sh -c 'echo $RETRY_ATTEMPT; test $RETRY_ATTEMPT = 2'"
PREFIX = "prefix -p '' -d ''"
BUSY_GATE = "ratelimit -s -i 1h -l k"


@pytest.fixture(params=["0", "1"], ids=["apart", "fused"])
def on_a_bsd(request, imitate, monkeypatch):
    imitate("bsd")
    monkeypatch.setenv("RUNUTILS_FUSE", request.param)


@pytest.fixture
def yesterdays_file():
    Path("f").write_text("yesterday\n")
    assert sh(f"{BUSY_GATE} true").returncode == 0


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{PREFIX} {FLAKY}", "1\n2\n"),
        (f"{PREFIX} nice spew once {FLAKY}", "1\n2\n"),
        (f"memoize {PREFIX} {FLAKY}", "2\n"),
        (f"ulimit -n 64; {PREFIX} {FLAKY}", "1\n2\n"),
        (f"exec 237</dev/null 238</dev/null; {PREFIX} {FLAKY}", "1\n2\n"),
        (f"""{PREFIX} sh -c '"$@" | cat' sh {FLAKY}""", "2\n"),
    ],
)
def test_one_command_line_passes_on_the_kind_of_stdout(on_a_bsd, line, expected):
    assert outcome(sh(line))[:2] == (0, expected)


@pytest.mark.parametrize("gate", [BUSY_GATE, f"timeout 1h {BUSY_GATE}", f"prefix {BUSY_GATE}"])
def test_one_command_line_passes_on_a_skip(on_a_bsd, yesterdays_file, gate):
    assert outcome(sh(f"spew -o f {gate} echo today")) == (0, "", "")
    assert Path("f").read_text() == "yesterday\n"


def test_one_command_line_passes_on_what_runlog_records(on_a_bsd):
    result = sh(f"runlog -l job nice {FLAKY} >/dev/null; runlog --list --json")
    (run,) = json.loads(result.stdout)
    assert (run["outcome"], run["attempts"]) == ("ok", 2)


def test_one_command_line_passes_on_progress(imitate):
    imitate("bsd")
    counting = "sh -c 'for i in $(seq 40); do echo $i; sleep .15; done'"
    assert outcome(sh(f"watchdog -i 5s {PREFIX} spew {counting} | wc -l")) == (0, "40\n", "")


def test_a_busy_neighbour_hides_no_stall():
    Path("job").write_text('[ "$1" = busy ] || exec sleep 600; until [ -e over ]; do echo; done')
    Path("run").write_text('"$@"; echo $? >>statuses; : >over')
    sh("printf '%s\\n' busy idle | prefix xargs -n1 -P2 sh run watchdog -i 2s spew -q sh job")
    assert Path("statuses").read_text().split()[0] == "143"


def test_a_command_that_is_no_wrapper_inherits_nothing():
    result = sh("runlog watchdog spew -o f ls /proc/self/fd; cat f")
    assert result.stdout.split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    "script",
    [
        f"cd . && {BUSY_GATE} echo today; true",
        f"runlog {BUSY_GATE} echo today | cat",
        "ratelimit -f -i 1h -l k echo today 2>/dev/null; true",
    ],
)
def test_a_skip_inside_a_script_leaves_the_file_alone(yesterdays_file, script):
    result = sh('spew -o f sh -c "$1"', script)
    cause = "ratelimit did not run its command, and there is no output"
    assert outcome(result) == (0, "", f"spew: not replaced, as {cause}: 'f'\n")
    assert Path("f").read_text() == "yesterday\n"


@pytest.mark.parametrize(
    ("script", "expected"), [(f"{BUSY_GATE} true; echo today", "today\n"), ("once true; :", "")]
)
def test_any_other_result_of_a_script_replaces_the_file(yesterdays_file, script, expected):
    assert outcome(sh('spew -o f sh -c "$1"', script)) == (0, "", "")
    assert Path("f").read_text() == expected


def test_a_skip_inside_a_script_is_not_the_outcome_of_the_job(yesterdays_file):
    result = sh(f"runlog -l job sh -c '{BUSY_GATE} true; true'; runlog --list --json")
    assert [run["outcome"] for run in json.loads(result.stdout)] == ["ok"]


def test_gvisor_has_no_pipe_modes_and_still_passes_through_a_script():
    Path("script").write_text('"$@"; exit')
    result = in_gvisor(f"memoize sh script {PREFIX} {FLAKY}; {PREFIX} sh script {FLAKY}")
    assert outcome(result) == (0, "2\n1\n2\n", "1\n")

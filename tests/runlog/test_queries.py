"""--check, --list, --show and --forget."""

import json
import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from runutils.common.state import keys
from tests.support.helpers import assert_complaint, outcome, run, sh, wait_for_file, wait_until
from tests.support.runlog_history import JOB, records

ELSEWHERE = "skipped sqlock"


@pytest.fixture(autouse=True)
def history(isolation):
    os.environ["RUNLOG_DIR"] = "history"
    return Path("history")


def write_history(label, *runs, every=None):
    """Each run is its age in hours, and its outcome; that of a skip is followed by its gate."""
    run("runlog", "-l", label, *(["--every", every] if every else []), "true")
    path = Path("history", keys.of_label(label), "history.jsonl")
    template = json.loads(path.read_text())
    with path.open("w") as file:
        for hours, words in runs:
            started = datetime.now(UTC) - timedelta(hours=hours)
            fields = dict(zip(("outcome", "gate"), words.split(), strict=False))
            fields |= {"started": started.isoformat(), "id": f"{started.timestamp() * 1e9:.0f}-1"}
            print(json.dumps(template | fields, separators=(",", ":")), file=file)
    return path


def overdue(*options):
    result = run("runlog", "--check", *options)
    assert result.returncode == bool(result.stdout), result.stderr
    return [line.partition(":")[0] for line in result.stdout.splitlines()]


def test_each_job_is_judged_by_its_own_deadline():
    write_history("weekly", (100, "ok"), (1, "failed"), every="1w")
    write_history("minutely", (20, "ok"), every="1m")
    write_history("a little late", (10.9, "ok"), every="10h")
    write_history("late", (11.1, "ok"), (1, "skipped once"), every="10h")
    write_history("by hand", (900, "failed"), (800, "ok"))
    write_history("by hand, failed", (2, "ok"), (1, "failed"), (0, "skipped once"))
    assert overdue() == ["by hand, failed", "late", "minutely", "weekly"]
    assert overdue("25h") == ["by hand", "weekly"]
    assert overdue("-l", "late", "-l", "typo", "-l", "weekly") == ["late", "typo", "weekly"]


def test_a_deadline_stays_until_it_is_changed():
    run(*JOB, "--every", "1ns", "true")
    run(*JOB, "true")
    assert overdue() == ["job"]
    run(*JOB, "--every", "0", "true")
    assert overdue() == []


def test_an_empty_history_is_overdue_and_stays_unmade():
    assert overdue("-d", "typo") == overdue("1h", "-d", "typo") == ["typo"]
    assert not os.path.exists("typo")


def test_a_job_without_a_label_is_named_by_its_command():
    sh("ln -s /bin/false job; runlog ./job x; runlog true")
    assert overdue("./job", "x") == overdue() == [f"{os.getcwd()}/job x"]
    assert outcome(run("runlog", "--forget", "./job", "x")) == (0, "", "")
    assert overdue() == []


def test_a_skip_by_sqlock_means_that_another_host_has_the_job():
    write_history("elsewhere", (50, "failed"), (2, ELSEWHERE))
    write_history("failed here", (20, "failed"), (2, ELSEWHERE))
    write_history("long ago", (26, ELSEWHERE))
    assert overdue("25h") == ["failed here", "long ago"]


def test_but_not_while_this_hosts_own_run_goes_on(spawn):
    job = 'runlog -l job sqlock --connect-timeout 5m -u "file://$PWD/locks" -s -l k'
    holder = spawn("sh", "-c", f"exec {job} sh -c ': >up; exec sleep 600'")
    wait_for_file("up")
    sh(f"{job} true; RUNLOG_DIR=other; {job} true")
    assert (overdue("25h"), overdue("25h", "-d", "other")) == (["job"], [])
    holder.terminate()
    holder.wait()


def test_a_first_run_has_until_its_deadline(spawn):
    first = spawn(*JOB, "--every", "1h", "sh", "-c", ": >up; exec sleep 600")
    wait_for_file("up")
    assert overdue() == []
    first.terminate()
    first.wait()
    assert overdue() == ["job"]


def test_forgetting():
    sh("runlog -l a false; runlog -l b false; runlog -l c false")
    assert_complaint(run("runlog", "--forget"), "runlog", "needs a job")
    result = run("runlog", "--forget", "-l", "a", "-l", "typo", "-l", "b")
    assert_complaint(result, "runlog", "'typo'", status=1)
    assert overdue() == ["c"]


def test_failures_are_listed_and_counted():
    write_history("a", (30, "failed"), (9, "stalled"), (8, "failed"), *[(1, "ok")] * 25)
    write_history("b", (8.5, "lost"), (7, "skipped once"), (6, "cached"))
    _, *rows = map(str.split, run("runlog", "--list", "--failed").stdout.splitlines())
    assert [f"{row[0]} {row[3]}" for row in rows] == ["a failed", "a stalled", "b lost", "a failed"]
    _, *rows = map(str.split, run("runlog", "--list").stdout.splitlines())
    assert [row[-2:] for row in rows] == [["2", "." * 20], ["1", "X-c"]]


def test_a_hung_run_can_be_shown_behind_a_refusal(spawn):
    hung = spawn(*JOB, "once", "-l", "k", "sh", "-c", "echo so far >&2; exec sleep 600")
    wait_until(lambda: run("runlog", "--show").stdout.endswith("\nso far\n"))
    run(*JOB, "once", "-f", "-l", "k", "true")
    hung.terminate()
    hung.wait()
    run(*JOB, "true")
    first = run("runlog", "--list", "-l", "job").stdout.splitlines()[1].split()[-1]
    assert run("runlog", "--show", "--run", first).stdout.endswith("\nso far\n")
    assert_complaint(run("runlog", "--show", "--run", "1-1"), "runlog", "no such run", status=1)


@pytest.mark.parametrize(
    "damage", ['{"lab3l":1}', "\0\0", "[]", {"command": 7}, {"seconds": "x"}, {"label": 1}]
)
def test_damage_is_named_and_passed_over(damage, history):
    path = write_history("job", (1, "ok"))
    line = json.dumps(records()[0] | damage) if isinstance(damage, dict) else damage
    path.write_text(f"{path.read_text()}{line}\n")
    (history / ("0" * 64)).touch()
    for mode in "--check", "--list", "--show":
        result = run("runlog", mode)
        unreadable, damaged = result.stderr.splitlines()
        assert (result.returncode, "0" * 64 in unreadable) == (int(mode == "--check"), True)
        assert damaged == f"runlog: line 2 is damaged: '{path}'"


@pytest.mark.parametrize("mode", ["--check", "--list", "--show"])
def test_many_jobs_take_no_more_memory_than_one(mode, history):
    lines = write_history("job", *[(1, "ok")] * 1000).read_bytes()
    for number in range(200):
        (history / f"{number:064}").mkdir()
        (history / f"{number:064}/history.jsonl").write_bytes(lines)
    limit = f"ulimit -d {40 * 1024}"
    assert sh(f'{limit}; "$1" "$(type -p runlog)" {mode}', sys.executable).returncode == 0

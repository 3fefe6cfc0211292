"""What runlog learns from the wrappers inside it, and how it keeps that."""

import json
import os
import shutil
import signal
import stat
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.helpers import (
    CHECKOUT,
    assert_complaint,
    await_file,
    finish,
    need,
    outcome,
    run,
    seq,
    sh,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.runlog_history import JOB, outcomes, records

SQLOCK = 'sqlock --connect-timeout 5m --hold 0 -u "file://$PWD/locks"'
BUSY = "ratelimit -i 1h -l busy"
# It closes the descriptors that it does not know, as sudo does.
FORKS = "python -c 'import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))'"
THIRD = "sh -c 'test $RETRY_ATTEMPT = 3'"


@pytest.fixture(autouse=True)
def history(isolation):
    os.environ["RUNLOG_DIR"] = "history"
    return Path("history")


@pytest.mark.parametrize("fuse", "10")
@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ("true", ("ok", 0, 1)),
        ("prefix sh -c 'exit 137'", ("failed", 137, 1)),
        ("prefix sh -c 'kill -9 $$'", ("killed", 137, 1)),
        ("retry prefix no-such-command", ("failed", 127, 0)),
        (f"{BUSY} -s -E 9 true", ("skipped", 9, 0)),
        (
            f"nice env -i PATH=$PATH XDG_RUNTIME_DIR=$XDG_RUNTIME_DIR {BUSY} -s true",
            ("skipped", 0, 0),
        ),
        (f"spew {BUSY} -f true", ("refused", 125, 0)),
        (f"{BUSY} -t 0 true", ("timeout", 124, 0)),
        (f"sh -c '{BUSY} -s true; exit 0'", ("ok", 0, 1)),
        (f"timeout 1h {BUSY} -s true", ("skipped", 0, 0)),
        (f"retry -n1 flock lock nice {FORKS} {BUSY} -s true", ("skipped", 0, 0)),
        (f"timeout 1h retry -d0 timeout 1h prefix {THIRD}", ("ok", 0, 3)),
        (f"timeout 1h sh -c '{BUSY} -s true; exit 0' once", ("ok", 0, 1)),
        (f"once {SQLOCK} retry -d0 nice prefix {THIRD}", ("ok", 0, 3)),
        (f"runlog -l inner retry -d0 {THIRD}", ("ok", 0, 3)),
        ("retry -d0 -n2 ratelimit -s -i 1h false", ("failed", 0, 1)),
        ("retry -n1 -t 50ms sleep 600", ("timeout", 143, 1)),
        ("retry -d 1h -T 50ms false", ("timeout", 124, 1)),
        (f"watchdog -i 50ms --on-stall 'exec {BUSY} -s true' sleep 600", ("stalled", 143, 1)),
        ("memoize echo primed", ("cached", 0, 0)),
    ],
)
def test_the_outcome(stack, expected, fuse):
    assert sh(f"{BUSY} true && memoize echo primed").returncode == 0
    result = sh(f"runlog -l job {stack}", env={"RUNUTILS_FUSE": fuse})
    (record,) = records()
    assert (record["outcome"], record["status"], record["attempts"]) == expected
    assert result.returncode == record["status"]


def test_sqlock_says_that_it_skipped_and_that_it_lost_the_lock(spawn):
    holder = spawn("sh", "-c", f"runlog -l job {SQLOCK} -l k sh -c ': >up; exec sleep 600'")
    wait_for_file("up")
    sh(f"runlog -l job {SQLOCK} -s -l k true")
    assert outcomes() == ["running", "skipped"]
    for path in Path("locks").iterdir():
        path.unlink()
    assert finish(holder).returncode == 125
    assert outcomes() == ["lock-lost", "skipped"]


def test_a_wait_at_a_gate_is_part_of_the_run():
    run(*JOB, "ratelimit", "-i", "0", "true")
    assert sh("runlog -l job retry -n2 -d 300ms false").returncode == 1
    record = records()[-1]
    assert 0 < record["waited"] <= record["seconds"] - 0.299


def test_a_record_is_plain_json_whatever_the_text(history):
    label, word = 'a "b"\\\n\udcff', '"outcome":"ok" \x01é'
    assert run("runlog", "-l", label, "false", word, umask=0).returncode == 1
    (path,) = history.glob("*/history.jsonl")
    record = json.loads(path.read_text())
    assert records(label) == [record]
    assert (record["label"], record["command"]) == (label, ["false", word])
    assert (record["host"], record["user"]) == (
        os.uname().nodename,
        run("id", "-un").stdout.strip(),
    )
    assert datetime.fromisoformat(record["started"]).tzinfo
    assert run(need("jq"), "-r", ".outcome", path).stdout == "failed\n"
    assert {stat.S_IMODE(each.stat().st_mode) for each in history.rglob("*")} == {0o600, 0o700}


def test_the_sample_of_the_first_format_opens():
    os.environ["RUNLOG_DIR"] = f"{CHECKOUT}/tests/data/runlog-format-1"
    assert outcomes("backup") == ["ok", "ok", "failed", "skipped", "ok"]
    assert run("runlog", "--show", "--failed", "-l", "backup").stdout.endswith("\ndisk full\n")


def test_the_listing_of_the_first_sample():
    env = {"RUNLOG_DIR": f"{CHECKOUT}/tests/data/runlog-format-1", "TZ": "UTC"}
    shown = """\
LABEL   LAST RUN             OUTCOME  LAST SUCCESS         DURATION  FAILED IN 24H  RECENT
backup  2026-03-06 03:00:00  ok       2026-03-06 03:00:00  12m34s    0              ..X-.
import  2026-03-06 04:30:00  stalled  2026-03-05 04:30:00  10m2s     0              .X
"""
    assert outcome(run("runlog", "--list", env=env)) == (0, shown, "")


def test_the_sample_with_a_deadline_an_alert_and_a_gate_opens(history):
    shutil.copytree(f"{CHECKOUT}/tests/data/runlog-format-2", history)
    assert [each.get("gate") for each in records()] == [None, "sqlock", None]
    assert run(*JOB, "--alert", "echo $RUNLOG_STATE", "true").stderr == "recovered\n"
    assert run("runlog", "--check").returncode == 1


def test_the_end_of_the_output_is_shown_as_it_was():
    result = run(*JOB, "sh", "-c", r"seq 20000; printf '\377\r\0' >&2; exit 3", stderr=-2)
    assert result.stdout == seq(20000) + "\udcff\r\0"
    run(*JOB, "--no-output", "echo", "hidden")
    assert run("runlog", "--show", "--failed").stdout.endswith("\n\n" + result.stdout[-16384:])
    assert "\nhidden" not in run("runlog", "--show", "-l", "job").stdout


def test_a_terminal_is_left_alone():
    _, terminal = os.openpty()
    assert (
        run(*JOB, "sh", "-c", "test -t 1 && test -p /dev/stderr", stdout=terminal).returncode == 0
    )


def test_a_killed_run_is_lost_and_keeps_its_output(spawn, history):
    running = spawn(*JOB, "sh", "-c", "echo so far >&2; exec sleep 600")
    wait_until(lambda: run("runlog", "--show").stdout.endswith("\nso far\n"))
    assert outcomes() == ["running"]
    running.kill()
    running.wait()
    assert outcomes() == ["lost"]
    run(*JOB, "true")
    assert (outcomes(), list(history.glob("*/*.running.json"))) == (["lost", "ok"], [])
    assert run("runlog", "--show", "--failed").stdout.endswith("\nso far\n")


def test_an_interrupted_run_is_recorded_before_runlog_dies_of_it(spawn):
    running = spawn(*JOB, "sh", "-c", ": >up; exec sleep 600")
    wait_for_file("up")
    running.send_signal(signal.SIGINT)
    assert (finish(running).returncode, outcomes()) == (-signal.SIGINT, ["killed"])


def test_skips_push_out_neither_the_last_success_nor_the_last_failure(history):
    for command in "echo old", "echo good", "echo bad; false":
        run(*JOB, "--keep-stdout", "sh", "-c", command)
    sh(f"{BUSY} true; for _ in 1 2 3 4 5; do runlog -l job --keep 4 {BUSY} -s true; done")
    assert outcomes() == ["ok", "failed", "skipped", "skipped"]
    assert run("runlog", "--show", "-l", "job").stdout.endswith("\nbad\n")
    assert len(list(history.glob("*/*.output.json"))) == 2


def test_parallel_runs_are_all_recorded_and_outputs_are_bounded(history):
    assert sh("seq 45 | xargs -P15 -n1 runlog -l job echo >/dev/null").stderr == ""
    assert sorted(int(record["command"][1]) for record in records()) == list(range(1, 46))
    assert len(list(history.glob("*/*.output.json"))) <= 40


def test_a_line_that_was_cut_short_spoils_no_other(history):
    run(*JOB, "true")
    with next(history.glob("*/history.jsonl")).open("a") as file:
        file.write('{"label":"jo')
    run(*JOB, "false")
    assert outcomes() == ["ok", "failed"]


def test_a_history_that_is_removed_under_a_run_is_made_again(spawn):
    running = spawn(*JOB, "sh", "-c", f": >up; {await_file('go')}")
    wait_for_file("up")
    run("rm", "-r", "history")
    touch("go")
    assert (outcome(finish(running)), outcomes()) == ((0, "", ""), ["ok"])


def test_a_full_disk_stops_no_job():
    result = run(need("prlimit"), "--fsize=10", *JOB, "sh", "-c", "echo ran; exit 3")
    assert_complaint(result, "runlog", "cannot record the run", status=3)
    assert result.stdout == "ran\n"


def test_a_run_that_ends_on_a_full_disk_is_not_lost():
    sh("for _ in 1 2 3; do runlog -l job true; done")
    result = run(need("prlimit"), "--fsize=500", *JOB, "false")
    assert_complaint(result, "runlog", "cannot record the run", status=1)
    assert outcomes() == ["ok"] * 3 + ["failed"]
    run(*JOB, "true")
    assert outcomes() == ["ok"] * 3 + ["failed", "ok"]


def test_a_term_before_the_command_starts_is_not_lost(spawn, history):
    run(*JOB, "--every", "1h", "true")
    (deadline,) = history.glob("*/every")
    deadline.unlink()
    os.mkfifo(deadline)  # Holds runlog up once the run is on record.
    running = spawn(*JOB, "--every", "1h", "sleep", "600")
    with deadline.open("w"):
        running.terminate()
    assert (finish(running).returncode, outcomes()) == (143, ["ok", "killed"])


@pytest.mark.parametrize(
    ("redirection", "options", "kept"),
    [
        (">file", "", "err\n"),
        ("| cat >file", "", "err\n"),
        (">file", "--keep-stdout", "row\n"),
        (">file 2>&1", "", "row\nerr\n"),
        (">/dev/null", "", "row\n"),
    ],
)
def test_a_result_is_kept_nowhere_unless_asked_for(redirection, options, kept):
    Path("rows").write_text("row\n")
    job = "sh -c 'cat rows; echo err >&2; exit 2'"
    sh(f"runlog -l job {options} --on-failure 'cat >mail' {job} {redirection}")
    for text in Path("mail").read_text(), run("runlog", "--show").stdout.partition("\n\n")[2]:
        assert kept in text
        assert ("row" in text) == ("row" in kept)


def test_the_result_of_an_attempt_that_is_retried_is_kept_nowhere_either(history):
    Path("rows").write_text("secret\n")
    result = sh("runlog -l job retry -n2 -d0 sh -c 'cat rows; exit 2' >file")
    assert (Path("file").read_text(), "secret" in result.stderr) == ("secret\n", False)
    assert run("grep", "-r", "secret", history).returncode == 1


def test_kept_output_starts_at_a_character():
    Path("text").write_text("€" * 6000)
    sh("runlog -l job cat text >/dev/null")
    assert run("runlog", "--show").stdout.endswith("\n\n" + "€" * (16384 // 3))


def test_a_password_is_in_no_record_listing_or_message(history):
    url = "postgres://me:s3cret@db/x"
    heard = sh(f"runlog -v sh -c 'echo $0 >&2; false' {url} 2>&1 | grep ^runlog").stdout
    heard += sh(f"runlog --list; runlog --show; runlog --check; runlog --list x {url} 2>&1").stdout
    assert heard.count("postgres://me:***@db/x") == 7
    assert "s3cret" not in heard
    assert run("grep", "-r", "s3cret", history).returncode == 1


@pytest.mark.parametrize("fuse", "10")
def test_secrets_are_blanked_in_ps(fuse):
    stack = "spew runlog --ping nowhere://s3cret retry --between ': mysql://me:s3cret@db'"
    job = "sh -c 'p=$PPID; for _ in 1 2 3; do ps -ww -o args= $p; p=$(ps -o ppid= $p); done'"
    lines = sh(f"{stack} {job}", env={"RUNUTILS_FUSE": fuse}).stdout.splitlines()
    assert [("me:***@db" in line, "s3cret" in line) for line in lines] == [(True, False)] * 3


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_roots_run_in_a_users_history_leaves_files_that_are_the_users(history):
    history.mkdir()
    os.chown(history, 65534, 65534)
    for _ in range(3):
        sh("runlog -l job --keep 1 --every 1h --alert true sh -c 'echo x >&2; false'")
    assert {"alert", "every", "history.jsonl"} < {each.name for each in history.glob("*/*")}
    assert {each.stat().st_uid for each in history.rglob("*")} == {65534}


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_a_report_passes_a_change_of_user():
    other = "setpriv --reuid 65534 --inh-caps +dac_override --ambient-caps +dac_override"
    sh(f"{BUSY} -d stamps true; runlog -l job timeout 1h {other} {BUSY} -d stamps -s true")
    assert outcomes() == ["skipped"]


def test_output_that_comes_after_a_silent_commands_end_is_kept():
    late = "(while kill -0 $$ 2>/dev/null; do sleep .1; done; sleep .2; echo late >&2) &"
    assert run("runlog", "sh", "-c", late, env={"RUNUTILS_LINGER": "1h"}).stderr == "late\n"
    assert run("runlog", "--show").stdout.endswith("\nlate\n")

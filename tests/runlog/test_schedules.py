"""The crontab as the monitor's configuration, and the rest of what --check reports."""

import json
import os
import shutil
from pathlib import Path

import pytest

from runutils.runlog import crontab
from runutils.runlog.main import TOOL
from tests.support.helpers import (
    CHECKOUT,
    assert_complaint,
    need,
    outcome,
    run,
    sh,
    wait_for_file,
)
from tests.support.runlog_history import JOB, outcomes, records

HANGING = ("sh", "-c", ": >up; exec sleep 600")


@pytest.fixture(autouse=True)
def as_under_cron(isolation):
    del os.environ["XDG_STATE_HOME"]
    os.mkdir("bin")
    os.environ["PATH"] = f"{Path('bin').resolve()}:{os.environ['PATH']}"
    crontab_is(None)


def crontab_is(text):
    Path("bin/table").write_text(f"{text}\n")
    script = "echo no crontab for you >&2; exit 1" if text is None else 'cat "${0%/*}/table"'
    Path("bin/crontab").write_text(f"#!/bin/sh\n{script}\n")
    Path("bin/crontab").chmod(0o755)


def at(moment, *arguments, zone="UTC", env=None):
    """runlog with the clock at that time, on a system of that zone."""
    if run("unshare", "-rm", "true").returncode:
        pytest.skip("this user cannot have mounts of its own")
    script = 'mount --bind "/usr/share/zoneinfo/$0" /etc/localtime; exec "$@"'
    clock = {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "NO_FAKE_STAT": "1", **(env or {})}
    command = (need("faketime"), moment, "runlog", *arguments)
    return run("unshare", "-rm", "sh", "-c", script, zone, *command, env=clock)


def reported(moment, *arguments, **options):
    result = at(moment, "--check", *arguments, **options)
    assert (result.returncode, result.stderr) == (int(bool(result.stdout)), "")
    return [line.partition(":")[0] for line in result.stdout.splitlines()]


def read(text):
    home = os.path.realpath(os.environ["HOME"])
    lines = crontab.lines_of(text, TOOL.all_options)
    return [(line.schedule, line.label, line.history.replace(home, "~")) for line in lines]


@pytest.mark.parametrize(
    "command",
    [
        "runlog -l job true",
        "/usr/local/bin/runlog --label=job -- ./a.sh >/dev/null 2>&1 # nightly",
        "$HOME/.local/bin/runlog\t-vl 'job' sh -c 'a; b' | logger",
        'cd "/srv/my app" && A=1 B="x y" runlog -l "job" ./a && echo done',
        "cd $APP 2>/dev/null && env -u X A=$(date +\\%F) nice -n 5 runlog -ljob true",
        "ionice -c 3 nice -10 timeout -k 5 --foreground 1h runlog -l j\\ob true",
        'runlog --ping "$(cat url)" --alert \'mail -s "$RUNLOG_LABEL" me\' -l job true',
        "runlog -l job tar -cf /backup/$(date +\\%F).tar . %input for tar",
        "runlog -d ~/.local/state/runlog -l job true",
        "cd .local && runlog --dir=state/runlog -l job true",
        'RUNLOG_DIR="${HOME}/.local/state/runlog" runlog -l job true',
    ],
)
def test_a_line_as_people_write_it(command):
    assert read(f" 0\t3 * * mon-FRI  {command}\r") == [
        ("0 3 * * mon-FRI", "job", "~/.local/state/runlog")
    ]


@pytest.mark.parametrize(
    "line",
    [
        "# 0 3 * * * runlog -l job true",
        "0 3 * * * [ -e flag ] && runlog -l job true",
        "0 3 * * * sqlock -s runlog -l job true",
        "0 3 * * * cd /srv || runlog -l job true",
        "0 3 * * * cd /srv && make && runlog -l job true",
        "0 3 * * * runlog true -l job",
        "0 3 * * * runlog -l job-$(hostname) true",
        '0 3 * * * runlog -l "$NAME" true',
        "0 3 * * * runlog --check -l job",
        "0 3 * * * runlog --nonesuch -l job true",
        "0 3 * * * runlog -d $UNKNOWN -l job true",
        "0 3 * * * cd $(pwd) && runlog -d here -l job true",
        "0 3 * * * echo runlog -l job true",
        "0 3 * * * A=% runlog -l job true",
        "0 3 * * * runlog -l 'job true",
        "CRON_TZ=Asia/Tokyo\n0 3 * * * runlog -l job true",
    ],
)
def test_a_line_that_is_passed_over(line):
    assert read(line) == []


def test_variables_shorthands_and_escapes():
    text = "RUNLOG_DIR = '/var/jobs'\n@daily runlog -l '100\\% $a' true\nRUNLOG_DIR=\n"
    assert read(f"{text}XDG_STATE_HOME=/state\n@weekly runlog -l b true") == [
        ("0 0 * * *", "100% $a", "/var/jobs"),
        ("0 0 * * 0", "b", "/state/runlog"),
    ]


def test_a_weekday_job_is_due_on_monday_once_its_minute_is_over():
    crontab_is(
        "0 3 * * 1-5 runlog -l job true\n@reboot runlog -l up true\n61 * * * * runlog -l x y"
    )
    at("2027-01-08 03:00:01", *JOB[1:], "true")
    times = "2027-01-08 09:00", "2027-01-10 09:00", "2027-01-11 03:00:30", "2027-01-11 03:01:01"
    assert [reported(moment) for moment in times] == [[], [], [], ["job"]]
    assert "ok, overdue" in at("2027-01-11 09:00", "--list").stdout
    assert "last success 3d" in at("2027-01-11 09:00", "--check").stdout


def test_a_line_is_due_from_when_it_was_first_seen_until_it_is_removed():
    line = "0 3 * * * cd /typo && runlog -l job true"
    at("2027-01-01 00:00", "-l", "other", "true")
    crontab_is(line)
    assert [reported(f"2027-01-0{day} 09:00") for day in (5, 6)] == [[], ["job"]]
    assert at("2027-01-06 09:00", "--list").stdout.split("\n")[1].split()[:3] == [
        *("job", "never", "overdue")
    ]
    assert reported("2027-01-06 09:00", "-l", "other") == []
    crontab_is(None)
    assert reported("2027-01-07 09:00") == []
    crontab_is(line)
    assert reported("2027-01-08 09:00") == []


def test_a_skip_is_a_start_and_a_deadline_replaces_the_schedule():
    crontab_is("@daily runlog -l job true\n@daily runlog -l weekly true")
    at("2027-01-01 12:00", "-l", "weekly", "--every", "1w", "true")
    assert reported("2027-01-01 12:00") == []
    at("2027-01-01 12:00", *JOB[1:], "ratelimit", "-s", "-i", "9w", "true")
    at("2027-01-02 00:00:01", *JOB[1:], "ratelimit", "-s", "-i", "9w", "true")
    assert outcomes() == ["ok", "skipped"]
    assert [reported(f"2027-01-0{day} 09:00") for day in (2, 3)] == [[], ["job"]]
    assert reported("2027-01-03 09:00", "1w") == []


def test_the_systems_zone_counts_and_not_the_callers():
    crontab_is("0 3 * * * runlog -l job true")
    where = {"zone": "Asia/Tokyo", "env": {"TZ": "UTC0"}}
    times = "2027-01-01 12:00", "2027-01-01 17:59", "2027-01-01 18:02"
    assert [reported(moment, **where) for moment in times] == [[], [], ["job"]]


def test_daylight_saving_time_is_as_in_debians_cron():
    crontab_is("30 2 * * * runlog -l job true")
    where = {"zone": "Europe/Berlin", "env": {"TZ": "UTC0"}}
    # 02:30 does not come on this night, so the job is due at 03:00, which is 01:00 UTC.
    times = "2027-03-27 12:00", "2027-03-28 00:59", "2027-03-28 01:02"
    assert [reported(moment, **where) for moment in times] == [[], [], ["job"]]
    # It comes twice on this one, and the job runs only the first time.
    at("2027-10-31 00:30:01", *JOB[1:], "true", **where)
    assert reported("2027-10-31 09:00", **where) == []


def test_a_crontab_that_can_no_longer_be_read_fails_the_check():
    crontab_is("@yearly runlog -l job true")
    assert outcome(run("runlog", "--check")) == (0, "", "")
    Path("bin/crontab").write_text("#!/bin/sh\necho not allowed >&2; exit 1\n")
    result = sh("runlog -l job true; runlog --check")
    assert_complaint(result, "runlog", "crontab -l failed: not allowed", 1)


def test_failures_in_a_row_count_within_the_deadline():
    def after(*command):
        run(*JOB, "--every", "1d", "--alert-after", "2", *command)
        return run("runlog", "--check").returncode

    assert [after(word) for word in ("true", "false", "false", "true")] == [0, 0, 1, 0]
    gate = "sqlock", "--connect-timeout=5m", "--hold=0", "-u", f"file://{os.getcwd()}/l", "-si1d"
    assert [after(*each) for each in ([*gate, "true"], ["false"], ["false"])] == [0, 0, 1]
    assert (after(*gate, "true"), outcomes()[-1]) == (0, "skipped")


def test_a_run_that_is_still_going_is_reported_whatever_later_runs_did(spawn):
    hung = spawn(*JOB, "--every", "1h", *HANGING)
    wait_for_file("up")
    at("2 hours", *JOB[1:], "true")
    assert "a run has been going for 2h" in at("2 hours", "--check").stdout
    hung.terminate()
    hung.wait()


@pytest.mark.parametrize("damage", ["echo junk >history.jsonl", "rm hist*; mkdir history.jsonl"])
def test_a_history_that_cannot_be_read_fails_the_check(damage):
    sh(f"runlog -d h -l a true; cd h/*; {damage}; cd ../..; runlog -d h -l b true")
    assert_complaint(run("runlog", "-d", "h", "--check"), "runlog", "history.jsonl", 1)


def test_a_check_under_runlog_leaves_out_its_own_job_and_alerts_once():
    os.environ["RUNLOG_ALERT"] = "echo $RUNLOG_LABEL $RUNLOG_STATE >>alerts"
    morning = "runlog -l morning sh -c 'runlog --check; exit'"
    sh(f"RUNLOG_ALERT= runlog -l job false; {morning}; {morning}")
    assert outcome(sh(f"RUNLOG_ALERT= runlog -l job true; {morning}")) == (0, "", "")
    assert Path("alerts").read_text() == "morning failing\nmorning recovered\n"
    assert run(*JOB, "printenv", "RUNLOG_ALERT").stdout == ""


def test_a_failure_that_cannot_be_counted_alerts_at_once_and_names_no_arguments():
    sh(": >file; runlog -d file/h --alert-after 3 --alert 'cat >alert' sh -c false secret")
    assert Path("alert").read_text().startswith(f"sh in {os.getcwd()} on ")
    assert "secret" not in Path("alert").read_text()


@pytest.mark.parametrize("command", ["sh job", "/bin/sh job", "nice sh ./job"])
def test_one_projects_success_does_not_hide_anothers_failure(command):
    sh(f"for p in false true; do mkdir $p; echo $p >$p/job; (cd $p; runlog {command}); done")
    assert run("runlog", "--check").stdout.startswith(f"{command} (in {os.getcwd()}/false): ")
    assert run("runlog", "--check", "--", *command.split(), cwd="true").returncode == 0


@pytest.mark.parametrize("command", ["sh job", "nice $OLDPWD/own daily", "ls -d /", "/bin/true"])
def test_a_link_to_each_release_is_one_job_and_so_is_a_command_that_names_its_place(command):
    place = "current" if command == "sh job" else "$n"
    release = f"mkdir $n; : >$n/job; ln -sfn $n current; (cd {place}; runlog {command})"
    sh(f"cp /bin/true own; for n in 1 2; do {release}; done")
    assert len(json.loads(run("runlog", "--list", "--json").stdout)) == 1


def test_the_first_directory_inherits_a_history_with_its_deadline():
    from runutils.common.state import keys

    (sample,) = (CHECKOUT / "tests/data/runlog-format-2").iterdir()
    shutil.copytree(sample, f"h/{keys.of_fields(['make', '-v'])}")
    sh("mkdir a b; for d in a b; do (cd $d; runlog -d ../h make -v); done")

    def count(directory):
        listing = run("runlog", "-d", "../h", "--list", "--json", "make", "-v", cwd=directory)
        return len(json.loads(listing.stdout))

    assert (count("a"), count("b")) == (4, 1)
    assert [path.read_text() for path in Path("h").glob("*/every")] == [
        (sample / "every").read_text()
    ]


def test_a_file_that_spew_cannot_write_is_a_failure_and_no_kill():
    sh("runlog -l job sh -c 'ulimit -f 8; exec spew -o f yes'")
    assert [(each["outcome"], each["status"]) for each in records()] == [("failed", 125)]


def test_forgetting_removes_the_metrics():
    sh("mkdir m; for job in a b; do runlog -l $job --metrics m true; done")
    assert outcome(run("runlog", "--forget", "-l", "a", cwd="/")) == (0, "", "")
    assert ['label="b"' in path.read_text() for path in Path("m").iterdir()] == [True]


def test_the_sample_with_a_schedule_a_directory_and_metrics_opens():
    shutil.copytree(CHECKOUT / "tests/data/runlog-format-3", "h")
    (seen,) = Path("h").glob("crontab-*")
    seen.rename(f"h/crontab-0-{os.uname().nodename}.json")  # As root of our own mounts.
    crontab_is(f"0 3 * * * runlog -d {os.getcwd()}/h -l job true")
    assert reported("2027-01-01 12:00", "-d", "h") == []
    assert reported("2027-01-02 12:00", "-d", "h") == ["job"]
    listed = json.loads(run("runlog", "-d", "h", "--list", "--json").stdout)
    assert [(each.get("alert_after"), each.get("directory")) for each in listed] == [
        (2, None),
        (None, "/tmp"),
    ]


def test_verbose_names_a_line_that_records_in_another_history():
    crontab_is("0 3 * * * runlog -l report true")
    result = run("runlog", "--check", "-v", env={"XDG_STATE_HOME": os.path.abspath("state")})
    history = os.path.realpath(Path.home() / ".local/state/runlog")
    assert f"passing over report, whose history is '{history}'" in result.stderr

"""Where ratelimit and runlog keep a job's state, under which key, and what they take over."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from runutils.common.state import keys
from tests.support.helpers import CHECKOUT, outcome, run, sh
from tests.wrappers.test_shared_state import USER, in_namespace

# The accounts' homes are in the namespace's own /tmp. `page WHO WORD` prints WORD if it may run.
ACCOUNTS = f"""
mkdir roots; export HOME=$PWD/home; unset XDG_STATE_HOME
printf '%s\\n' "root:x:0:0::$PWD/roots:/bin/sh" "me:x:{USER}:{USER}::$HOME:/bin/sh" >passwd
mount --bind passwd /etc/passwd
page() {{ $1 ratelimit -s -i 1d -n ${{n:-1}} -l k echo $2; }}
plant() {{ user mkdir -pm 700 $1; user touch -d "$3" $1/$2; }}
"""
OLD_PLACES = (f"/run/user/{USER}/ratelimit", f"/tmp/ratelimit-{USER}")
LIMIT = ("ratelimit", "-s", "-i", "1d")


def with_accounts(script):
    return in_namespace(ACCOUNTS + script)


def test_one_limit_holds_for_cron_logins_and_after_a_reboot():
    assert with_accounts(f"""
        page cron first; XDG_STATE_HOME=$HOME/other page login login
        rm -rf /run/user/{USER} /tmp/ratelimit-*; page login rebooted
        page 'user env -u HOME' homeless
        ls home/.local/state/ratelimit/$(uname -n) | grep -c $key; ls -A home
    """) == ["first", "1", ".local"]


def test_hosts_that_share_a_home_have_a_limit_each():
    assert with_accounts("""
        export -f user cron page
        for host in a b a b; do unshare -u bash -c "hostname $host; page cron $host"; done
    """) == ["a", "b"]


def test_another_users_home_is_left_alone():
    assert with_accounts("""
        page env sudo; HOME=$PWD/roots page env root
        XDG_STATE_HOME=$HOME/state runlog true; ls -A home roots/.local/state
        HOME=$PWD/roots page user su; page cron again
    """) == ["sudo", "home:", "roots/.local/state:", "ratelimit", "runlog", "su"]


def test_a_history_that_root_began_in_another_home_goes_on():
    assert with_accounts("""
        mkdir -p home/.local/state/runlog; runlog -l k true
        ls home/.local/state/runlog | grep -c $key; ls -A roots
    """) == ["1"]


@pytest.mark.parametrize(
    "spoil",
    [
        "chmod 500 home",
        "rmdir home",
        "user touch home/.local",
        "user ratelimit true; mount --bind -o ro home home",
        "rmdir home; : >passwd",
    ],
)
def test_tmp_serves_with_no_writable_home(spoil):
    assert with_accounts(f"""
        {spoil}; page login first; page cron second; ls /tmp/ratelimit-{USER} | grep -c $key
    """) == ["first", "1"]


@pytest.mark.parametrize("who", ["cron", "login"])
@pytest.mark.parametrize("place", OLD_PLACES)
def test_a_stamp_in_an_old_place_is_taken_over_with_its_age(place, who):
    assert with_accounts(f"""
        plant {place} $key '5 hours ago'; page {who} first; rm -r {place}; page {who} second
        {who} ratelimit -f -i 4h -l k echo due
    """) == ["due"]


def test_a_crowd_counts_the_starts_in_both_old_places_once():
    assert (
        with_accounts(f"""
        plant {OLD_PLACES[0]} $key.4 '1 hour ago'; plant {OLD_PLACES[0]} $key.3 '2 days ago'
        plant {OLD_PLACES[1]} $key.4 '2 hours ago'
        for who in cron login cron login cron login cron login; do n=5 page $who ran & done; wait
    """)
        == ["ran"] * 3
    )


def test_an_old_stamp_from_the_future_costs_one_interval():
    assert with_accounts(f"""
        plant {OLD_PLACES[1]} $key tomorrow; cron ratelimit -i 100ms -l k echo ran
    """) == ["ran"]


def test_a_strangers_stamp_in_tmp_does_not_count():
    assert with_accounts(f"""
        mkdir {OLD_PLACES[1]}; : >{OLD_PLACES[1]}/$key; page cron ran
    """) == ["ran"]


@pytest.fixture
def projects():
    for name in "ab":
        script = Path(name, "backup")
        script.parent.mkdir()
        script.write_text(f"#!/bin/sh\necho {name}\n")
        script.chmod(0o755)
    os.environ.update(RATELIMIT_DIR=os.path.abspath("stamps"), RUNLOG_DIR=os.path.abspath("runs"))


def listed(*command, cwd="."):
    return json.loads(run("runlog", "--list", "--json", *command, cwd=cwd).stdout)


@pytest.mark.parametrize("before", [(), ("nice", "retry", "-n", "1")])
def test_each_projects_program_is_a_job_however_it_is_spelled(projects, before):
    a, b = (os.path.abspath(f"{name}/backup") for name in "ab")
    calls = [
        ("a", "./backup"),
        ("b", "./backup"),
        (".", "a/backup"),
        ("b", "../a/backup"),
        (".", a),
    ]
    for tool, expected in (LIMIT, "a\nb\n"), (("runlog",), "a\nb\na\na\na\n"):
        outputs = [run(*tool, *before, path, cwd=cwd).stdout for cwd, path in calls]
        assert "".join(outputs) == expected
    rows = run("runlog", "--list").stdout.splitlines()[1:]
    assert [row.split()[len(before)] for row in rows] == [a, b]
    assert [len(listed(*before, "./backup", cwd=name)) for name in "ab"] == [4, 1]


@pytest.mark.parametrize("words", [("-l", "job", "./backup"), ("echo", "./data", "./", "backup")])
def test_a_label_or_a_mere_argument_is_the_same_everywhere(projects, words):
    Path("a/data").touch()
    assert [bool(run(*LIMIT, *words, cwd=name).stdout) for name in "ab"] == [True, False]


def test_a_program_that_has_gone_fails_in_its_own_history(projects):
    run("runlog", "./backup", cwd="a")
    os.unlink("a/backup")
    run("runlog", "./backup", cwd="a")
    assert [each["status"] for each in listed("a/backup")] == [0, 127]


@pytest.mark.parametrize("tool", ["ratelimit", "runlog"])
def test_a_removed_working_directory_stops_no_job(projects, tool):
    result = sh(f"mkdir gone; cd gone; rmdir ../gone; {tool} ../a/backup")
    assert (result.returncode, result.stdout) == (0, "a\n")


def test_one_project_takes_over_the_stamps_of_the_old_key(projects):
    os.mkdir("stamps")
    old = Path("stamps", f"{keys.of_fields(['./backup'])}.1")
    old.touch()
    os.utime(old, (time.time() - 60,) * 2)
    outputs = [run(*LIMIT, "-n2", "./backup", cwd=name).stdout for name in "aabbb"]
    assert outputs == ["a\n", "", "b\n", "b\n", ""]


@pytest.fixture
def old_history(projects):
    """Five runs, one with its output, under the key of `./backup` as typed."""
    path = Path("runs", keys.of_fields(["./backup"]))
    shutil.copytree(Path(CHECKOUT, "tests/data/runlog-format-1", keys.of_label("backup")), path)
    return path


def test_an_old_history_is_read_and_then_joins_that_of_the_absolute_path(old_history):
    with open(old_history / "history.jsonl", "a") as history:
        history.write('{"label":"cut sho')
    run("runlog", os.path.abspath("a/backup"))
    before = listed("./backup", cwd="a")
    assert len(before) == 5
    assert outcome(run("runlog", "./backup", cwd="a")) == (0, "a\n", "")
    assert listed("a/backup")[:-2] == before
    assert run("runlog", "--show", "--failed", "a/backup").stdout.endswith("\ndisk full\n")
    assert len(listed()) == 1


def test_a_crowd_takes_over_an_old_history_once(old_history):
    result = sh("for name in a b a b a b; do (cd $name; runlog ./backup) & done; wait")
    assert result.stderr == ""
    assert sorted(len(listed(f"{name}/backup")) for name in "ab") == [3, 8]
    assert not old_history.exists()


def test_a_takeover_that_was_cut_short_is_finished(old_history):
    new = Path("runs", keys.of_fields([os.path.abspath("a/backup")]))
    new.mkdir()
    shutil.copy(old_history / "history.jsonl", new)
    old_history.rename(new / "taken")
    assert outcome(run("runlog", "./backup", cwd="a")) == (0, "a\n", "")
    assert len(listed("a/backup")) == 6
    assert not (new / "taken").exists()

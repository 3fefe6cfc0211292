"""Each line of docs/cron.md, and the README's, run as cron runs it."""

import os
import re
from pathlib import Path

import pytest

from tests.support.cron import PAGE, as_cron, stand_in
from tests.support.helpers import (
    CHECKOUT,
    await_file,
    finish,
    need,
    outcome,
    run,
    sh,
    times_run,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.sqlock_servers import DATABASE

pytest_plugins = ["tests.support.sqlock_plugin"]

LINE = re.compile(r"^[\d*].* runlog (?:-l |--)(\w+).*", re.MULTILINE)
LINES = {found[1]: found[0] for found in LINE.finditer(PAGE)}
SILENT_SUCCESS = (0, "", "")


@pytest.fixture(autouse=True)
def home(isolation):
    os.environ.update(XDG_STATE_HOME=f"{os.getcwd()}/.local/state")


def job(name, *variables):
    return as_cron(LINES[name], *variables)


def test_every_line_has_a_test():
    assert [name for name in LINES if f"test_{name}" not in globals()] == []


@pytest.mark.parametrize("lock_server", ["postgres"], indirect=True)
def test_dump(lock_server):
    dump = job("dump", "PGHOST", "PGPORT")
    lock_server.sql("CREATE TABLE sqlock_runs AS SELECT 'a-secret-row'")
    real = f"{lock_server.programs}/pg_dump -h {lock_server.directory} -p {lock_server.port}"
    stand_in(".local/bin/pg_dump", f"{real} -U admin {DATABASE} && [ ! -e broken ]")
    assert outcome(run(*dump)) == SILENT_SUCCESS
    good = Path("shop.sql").read_text()
    assert "a-secret-row" in good

    lock_server.sql("INSERT INTO sqlock_runs VALUES ('new')")
    touch("broken")
    failed = run(*dump)
    assert (failed.returncode, Path("shop.sql").read_text()) == (1, good)
    assert "a-secret-row" not in failed.stderr + sh("cat .local/state/runlog/*/*").stdout


def test_mirror():
    need("rsync")
    sh("mkdir files; echo one >files/a")
    os.environ["ONCE_DIR"] = "locks"
    assert outcome(run(*job("mirror", "ONCE_DIR"))) == SILENT_SUCCESS
    assert Path("mirror/a").read_text() == "one\n"
    stand_in(".local/bin/rsync", "echo >>runs; exit 24")
    assert (outcome(run(*job("mirror", "ONCE_DIR"))), times_run()) == (SILENT_SUCCESS, 1)


def test_restart():
    stand_in("restart.sh", f"({await_file('go')}; echo alive; : >done) &")
    assert outcome(run(*job("restart"))) == SILENT_SUCCESS
    touch("go")
    wait_for_file("done")
    assert Path("restart.log").read_text() == "alive\n"


def test_site():
    site = job("site")
    stand_in("probe.sh", "cat page")
    stand_in(".local/bin/mail", '{ echo "$2"; grep -c page; } >>mails; :')
    for is_up in 1, 0, 1, 0, 0, 0, 0, 0, 1, 1:
        sh("touch page" if is_up else "rm -f page")
        assert outcome(run(*site)) == (1 - is_up, "", "")
    assert Path("mails").read_text() == "site: failing\n1\nsite: recovered\n0\n"


@pytest.mark.parametrize("lock_server", ["postgres"], indirect=True)
def test_import(lock_server, spawn):
    def on_host(number, name):
        os.environ["RUNLOG_DIR"] = f"host{number}"
        return job(name, "SQLOCK_URL", "SQLOCK_CLIENT", "RUNLOG_DIR")

    def mornings():
        return [run(*on_host(number, "check")).returncode for number in range(5)]

    stand_in("import.sh", f"echo >>runs; {await_file('go')}")
    punctual = [spawn(*on_host(number, "import")) for number in range(4)]
    wait_until(lambda: sum(host.poll() is not None for host in punctual) >= 3)
    touch("go")
    assert [outcome(finish(host)) for host in punctual] == [SILENT_SUCCESS] * 4
    assert outcome(run(*on_host(4, "import"))) == SILENT_SUCCESS
    assert (times_run(), mornings()) == (1, [0] * 5)

    lock_server.sql(f"UPDATE sqlock_runs SET started_us = started_us - {86400 * 10**6}")
    stand_in("import.sh", "echo >>runs; exit 3")
    assert [run(*on_host(number, "import")).returncode for number in (4, 0)] == [3, 0]
    assert (times_run(), mornings()) == (2, [0, 0, 0, 0, 1])


def test_check():
    stand_in("restart.sh", "true")
    run(*job("restart"))
    assert outcome(run(*job("check"))) == SILENT_SUCCESS
    sh("runlog -l dump --every 1d sh -c 'echo refused >&2; exit 1'")
    assert run(*job("check")).stdout.startswith("dump: last success never; last run ")
    commands = re.findall(r"`(runlog --[^`]*)`", PAGE)
    run_id = run("runlog", "--list", "--failed").stdout.split()[-1]
    results = [sh(command.replace("ID", run_id)) for command in commands]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 5
    assert [result.stdout.endswith("\nrefused\n") for result in results[2:4]] == [True, True]


def test_the_lines_in_the_readme():
    os.environ["ONCE_DIR"] = "locks"
    lines = LINE.finditer(Path(CHECKOUT, "README.md").read_text())
    backup, check = (as_cron(found[0], "ONCE_DIR") for found in lines)
    assert run(*check).returncode == 1
    stand_in("backup.sh", "[ $RETRY_ATTEMPT = 2 ]")
    assert outcome(run(*backup)) == outcome(run(*check)) == SILENT_SUCCESS

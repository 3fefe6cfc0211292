"""Each line of docs/cron.md, and the README's, run as cron runs it."""

import gzip
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.cron import PAGE, as_cron, install_tools, setting, stand_in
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

LINE = re.compile(r"^[\d*].*? runlog (?:-l |--)(\w+).*", re.MULTILINE)
LINES = {found[1]: found[0] for found in LINE.finditer(PAGE)}
SILENT_SUCCESS = (0, "", "")


@pytest.fixture(autouse=True)
def home(isolation):
    os.environ.update(XDG_STATE_HOME=f"{os.getcwd()}/.local/state")
    os.environ.update(ONCE_DIR="locks", RUNLOG_ALERT=setting("RUNLOG_ALERT").partition("=")[2])
    install_tools()
    stand_in(".local/bin/mail", 'echo "$2" >>subjects; cat >>bodies')
    stand_in(".local/bin/crontab", "true")  # Not that of whoever runs the tests.


def job(name, *variables):
    return as_cron(LINES[name], "ONCE_DIR", "RUNLOG_ALERT", *variables)


def subjects():
    return Path("subjects").read_text().splitlines()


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


def test_report():
    for status in 0, 1, 1, 0:
        stand_in("report.sh", f"exit {status}")
        assert outcome(run(*job("report"))) == (status, "", "")
    assert subjects() == ["report: failing", "report: recovered"]


def test_archive():
    stand_in(".local/bin/pg_dump", "echo half; exit 1")
    assert run(*job("archive")).returncode == 1
    stand_in(".local/bin/pg_dump", "echo whole")
    assert outcome(run("once", "-l", "archive", *job("archive"))) == SILENT_SUCCESS
    assert list(Path().glob("*shop*")) == []
    assert outcome(run(*job("archive"))) == SILENT_SUCCESS
    (archive,) = Path().glob("shop-????-??-??.sql.gz")
    assert gzip.decompress(archive.read_bytes()) == b"whole\n"


def test_mirror():
    need("rsync")
    sh("mkdir files; echo one >files/a")
    assert outcome(run(*job("mirror"))) == SILENT_SUCCESS
    assert Path("mirror/a").read_text() == "one\n"
    stand_in(".local/bin/rsync", "echo >>runs; exit 24")
    assert (outcome(run(*job("mirror"))), times_run()) == (SILENT_SUCCESS, 1)


def test_restart():
    stand_in("restart.sh", f"({await_file('go')}; echo alive; : >done) &")
    assert outcome(run(*job("restart"))) == SILENT_SUCCESS
    touch("go")
    wait_for_file("done")
    assert Path("restart.log").read_text() == "alive\n"


def test_site():
    site = job("site")
    stand_in("probe.sh", "cat page")
    for is_up in 1, 0, 1, 0, 0, 0, 0, 0, 1, 1:
        sh("touch page" if is_up else "rm -f page")
        assert outcome(run(*site)) == (1 - is_up, "", "")
    assert subjects() == ["site: failing", "site: recovered"]
    assert Path("bodies").read_text().count("page") == 1


@pytest.mark.parametrize("lock_server", ["postgres"], indirect=True)
def test_import(lock_server, spawn):
    def on_host(number, name):
        os.environ["RUNLOG_DIR"] = f"host{number}"
        return job(name, "SQLOCK_URL", "SQLOCK_CLIENT", "RUNLOG_DIR")

    def mornings():
        return [run(*on_host(number, "morning")).returncode for number in range(5)]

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


def test_morning():
    stand_in("restart.sh", "true")
    run(*job("restart"))
    assert outcome(run(*job("morning"))) == SILENT_SUCCESS
    sh("RUNLOG_ALERT= runlog -l dump sh -c 'echo refused >&2; exit 1'")
    assert run(*job("morning")).stdout.startswith("dump: last success never; last run ")
    commands = re.findall(r"`(runlog --(?!check)[^`]*)`", PAGE)
    run_id = run("runlog", "--list", "--failed", "-l", "dump").stdout.split()[-1]
    results = [sh(command.replace("ID", run_id)) for command in commands]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 5
    assert [result.stdout.endswith("\nrefused\n") for result in results[2:4]] == [True, True]
    sh("RUNLOG_ALERT= runlog -l dump true")
    assert outcome(run(*job("morning"))) == SILENT_SUCCESS
    assert subjects() == ["morning: failing", "morning: recovered"]


def test_the_whole_page_under_a_real_cron():
    if os.geteuid() != 0:
        pytest.skip("cron runs only as root")
    for program in "cron", "faketime", "ip", "rsync", "unshare":
        need(program)
    sh("mkdir files; echo one >files/a; rm .local/bin/crontab")
    stand_in(".local/bin/pg_dump", "echo rows")
    for name in "report", "restart", "probe", "import":
        stand_in(f"{name}.sh", f"echo {name} >>runs")
    stand_in("report.sh", "echo no paper >&2; exit 3")
    blocks = "".join(re.findall(r"```crontab\n(.*?)```", PAGE, re.DOTALL))
    top = [
        *(setting("PATH"), setting("RUNLOG_ALERT"), f"HOME={Path.cwd()}", "ONCE_DIR=locks"),
        setting("RUNLOG_PING").replace("https://hc-ping.com", "http://127.0.0.1:8000"),
        f"SQLOCK_URL=file://{Path.cwd()}/shared",
    ]
    Path("crontab").write_text("\n".join([*top, *re.findall(r"^[\d*].*", blocks, re.M), ""]))

    # Sunday's jobs and its check. Then cron is down, but for Monday's report and check.
    sunday = [f"2027-01-10 {minute}" for minute in ("02:00", "02:30", "03:00", "04:00", "09:00")]
    monday = ["2027-01-11 06:00", "2027-01-11 09:00"]
    namespaces = "unshare", "--mount", "--net", "--pid", "--mount-proc", "--kill-child"
    daemon = sys.executable, CHECKOUT / "tests/support/cron_daemon.py"
    assert outcome(run(*namespaces, *daemon, *sunday, *monday, timeout=90)) == SILENT_SUCCESS

    assert Path("shop.sql").read_text() == "rows\n"
    assert gzip.decompress(Path("shop-2027-01-10.sql.gz").read_bytes()) == b"rows\n"
    assert Path("mirror/a").read_text() == "one\n"
    assert sorted(Path("runs").read_text().split()) == ["import", *["probe"] * 7, "restart"]
    successes = {f"/KEY/{name}" for name in LINES if name != "report"}
    assert set(Path("pings").read_text().split()) == {*successes, "/KEY/report/3", "/KEY/morning/1"}
    assert subjects() == ["report: failing", "morning: failing"]
    mails = Path("mails-from-cron").read_text()
    assert (mails.count("Subject: "), "no paper" in mails) == (2, True)
    # The probe is overdue too, unless its run of that minute came before the check.
    reported = set(re.findall(r"^([a-z]+): +last success", mails, re.MULTILINE))
    assert reported - {"site"} == {"archive", "dump", "import", "mirror", "report"}


def test_the_lines_in_the_readme():
    lines = LINE.finditer(Path(CHECKOUT, "README.md").read_text())
    backup, check = (as_cron(found[0], "ONCE_DIR") for found in lines)
    assert run(*check).returncode == 1
    stand_in("backup.sh", "[ $RETRY_ATTEMPT = 2 ]")
    assert outcome(run(*backup)) == outcome(run(*check)) == SILENT_SUCCESS

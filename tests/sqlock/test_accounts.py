"""Logging in: passwords, option files, privileges, and servers that will not have us."""

import os
from pathlib import Path

import pytest

from tests.support.helpers import outcome, sh
from tests.support.sandbox import read_proc
from tests.support.sqlock_holders import (
    SQLOCK,
    Holder,
    assert_broken,
    assert_busy,
    assert_runs,
    children_of,
    only,
    sqlock,
)
from tests.support.sqlock_servers import DATABASE, PASSWORD, USER

pytest_plugins = ["tests.support.sqlock_plugin"]

mysql_family = only("mariadb", "mysql")


def test_the_password_is_in_no_argument_or_message(lock_server, spawn):
    holder = Holder(spawn)
    (client,) = children_of(holder.keeper)
    for pid in holder.process.pid, holder.keeper, client, holder.command:
        assert b"s3cret" not in read_proc(pid, "cmdline")
    refusal = assert_busy()
    assert f"{USER}@127.0.0.1" in refusal
    holder.release()
    assert "s3cret" not in refusal + sqlock("-v", "true").stderr


def test_a_password_given_as_an_option_stays_out_of_the_environment(lock_server):
    result = sqlock("-u", os.environ.pop("SQLOCK_URL"), "env")
    assert result.returncode == 0
    assert "s3cret" not in result.stdout


def test_odd_passwords(lock_server):
    passwords = ['a"#b', "a'#b", "end\\", '"quoted"', " a\tb\nc ", "\\s\\b;", "x" * 200]
    for number, password in enumerate(passwords):
        lock_server.add_account(f"odd{number}", password)
        database = DATABASE if lock_server.scheme == "postgresql" else ""
        assert_runs("-u", lock_server.url(password, user=f"odd{number}", database=database))


def test_a_password_pasted_without_escapes(lock_server):
    lock_server.add_account("pasted", "p@ss:w/o?r#d")
    database = DATABASE if lock_server.scheme == "postgresql" else ""
    assert_runs("-u", lock_server.url(None, user="pasted:p@ss:w/o?r#d", database=database))


@pytest.mark.parametrize("password", ["s3cret-but-wrong", "", None])
def test_a_wrong_password(lock_server, password):
    assert_broken("password", "-u", lock_server.url(password))


def test_an_unknown_database(lock_server):
    assert_broken("nowhere", "-u", lock_server.url(database="nowhere"))


def test_a_server_that_is_down(lock_server, refusing_port):
    assert_broken("connect", "-u", lock_server.url(port=refusing_port))


def test_option_files_are_enough(lock_server, spawn):
    holder = Holder(spawn, "-i1h", "-u", lock_server.write_option_file())
    assert_busy()
    holder.release()


def test_the_url_beats_option_files(lock_server):
    assert_broken("password", "-u", lock_server.write_option_file("wrong"))
    assert_runs()


def test_a_socket_beats_the_default_host(lock_server):
    assert_runs("-u", lock_server.socket_url)


@mysql_family
def test_without_a_url_the_option_file_names_the_server(lock_server):
    lock_server.write_option_file()
    assert_runs(env={"SQLOCK_URL": ""})
    lock_server.write_option_file("wrong")
    assert_broken("try --url file://", env={"SQLOCK_URL": ""})


@mysql_family
def test_a_password_in_the_url_leaves_the_rest_to_option_files(lock_server):
    url = f"{lock_server.url().rpartition('@')[0]}@"
    lock_server.write_option_file("wrong", path="other file.cnf")
    assert_runs("-u", url, "--defaults-file", "other file.cnf")
    lock_server.write_option_file("wrong", more="password=wrong")
    assert_runs("-u", url)


@mysql_family
def test_defaults_file_replaces_the_usual_one_and_may_be_a_pipe(lock_server):
    lock_server.write_option_file("wrong")
    os.environ["SQLOCK_URL"] = lock_server.write_option_file(path="right.cnf")
    assert_runs("--defaults-file=right.cnf")
    # The second sits out the interval, and then connects again.
    script = 'for _ in 1 2; do "$@" -wi1s --defaults-file <(cat right.cnf) echo ran; done'
    assert outcome(sh(script, *SQLOCK)) == (0, "ran\nran\n", "")


@mysql_family
def test_the_client_is_found_on_path(lock_server):
    os.environ["PATH"] = f"{Path(os.environ.pop('SQLOCK_CLIENT')).parent}:{os.environ['PATH']}"
    assert_runs()


@only("mysql")
def test_mariadbs_client_on_a_mysql_server(lock_server):
    assert_runs(env={"SQLOCK_CLIENT": "mariadb"})


@mysql_family
@pytest.mark.parametrize(
    "settings",
    [
        "table\nvertical\nhtml\nxml\nforce\ndelimiter=//\ncolumn-names\nreconnect",
        "verbose\nverbose\nverbose",
        "safe-updates\nselect-limit=1\nshow-warnings\nraw\nquick\ncolumn-type-info\ncomments",
        "loose-binary-as-hex\nloose-auto-vertical-output\ndefault-character-set=binary",
        "named-commands\npager=false\ntee=transcript",
        "init-command=\"SET autocommit=0, sql_mode='ANSI', sql_select_limit=0\"",
    ],
    ids=["formats", "verbose", "limits", "binary", "commands", "session"],
)
def test_an_option_file_cannot_upset_the_dialogue(lock_server, spawn, settings):
    os.environ["SQLOCK_URL"] = lock_server.write_option_file(more=settings)
    holder = Holder(spawn, "-i1h")
    assert_busy()
    holder.release()
    assert "a successful run" in assert_busy("-i1h")
    with lock_server.as_replica():
        assert_broken("name the primary")


@mysql_family
def test_an_option_file_that_answers_for_the_server(lock_server):
    lock_server.write_option_file(more="execute=SELECT 1")
    assert_broken("`execute`")


@mysql_family
def test_an_option_file_that_makes_the_client_ignore_us(lock_server):
    lock_server.write_option_file(more="one-database")
    assert_broken("no answer", "--connect-timeout=500ms")


@only("postgres")
def test_psqlrc_cannot_upset_the_dialogue(lock_server, spawn):
    Path(".psqlrc").write_text("\\pset format html\n\\set ECHO all\nSELECT 't';\n\\quit\n")
    os.environ["PGOPTIONS"] = "-c default_transaction_isolation=serializable -c search_path=public"
    holder = Holder(spawn)
    assert_busy()
    holder.release()


@only("postgres")
def test_pg_variables_are_enough(lock_server):
    os.environ.update(
        PGPORT=str(lock_server.port), PGUSER=USER, PGPASSWORD=PASSWORD, PGDATABASE=DATABASE
    )
    assert_runs("-u", "postgres://")


def test_only_interval_creates_a_table(lock_server):
    tables = "SELECT COUNT(*) FROM information_schema.tables WHERE table_name = 'sqlock_runs'"
    assert_runs()
    assert lock_server.sql(tables) == "0"
    assert_runs("-i1h")
    assert lock_server.sql(tables) == "1"


def test_interval_needs_no_right_to_create_a_table_that_exists(lock_server):
    lock_server.add_account("modest", PASSWORD)
    url = lock_server.url(user="modest")
    assert_broken("denied", "-i1h", "-u", url)
    assert_runs("-i1h", "-l", "other")
    lock_server.sql("GRANT SELECT, INSERT, UPDATE ON sqlock_runs TO modest")
    assert_runs("-i1h", "-u", url)
    assert_busy("-i1h", "-u", url)


@mysql_family
def test_interval_needs_a_database(lock_server):
    assert_broken("end the URL in /NAME", "-i1h", "-u", lock_server.url(database=""))

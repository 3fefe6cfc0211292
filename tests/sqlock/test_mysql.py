"""What is particular to MySQL and MariaDB: switchovers, TLS and login files."""

import os
from pathlib import Path

import pytest

from tests.support.helpers import assert_complaint, finish
from tests.support.sqlock_holders import (
    Holder,
    assert_broken,
    assert_busy,
    assert_runs,
    only,
    start_waiter,
)
from tests.support.sqlock_servers import DATABASE, PASSWORD, USER, call

pytest_plugins = ["tests.support.sqlock_plugin"]

mysql_family = only("mariadb", "mysql")


@mysql_family
def test_a_server_that_turns_read_only_has_lost_the_lock(lock_server, spawn):
    holder = Holder(spawn)
    waiter = start_waiter(spawn, "echo", "ran")
    with lock_server.as_replica():
        holder.assert_lost("it is read-only")
        result = finish(waiter)
    assert_complaint(result, "sqlock", "it is read-only")
    assert result.stdout == ""


@only("mariadb")
def test_innodb_read_only_is_refused(lock_server):
    lock_server.sql("SHUTDOWN")  # It cannot recover from a crash while read-only.
    lock_server.process.wait()
    with lock_server.restarted("--innodb-read-only"):
        assert_broken("innodb_read_only is on")


@only("mysql")
def test_multi_primary_group_replication_is_refused(lock_server, spawn):
    group = "--group-replication-group-name=aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"
    plugin = "--plugin-load-add=group_replication.so", "--group-replication-start-on-boot=OFF"
    with lock_server.restarted(*plugin, group, "--performance-schema"):
        holder = Holder(spawn)
        lock_server.sql("SET GLOBAL group_replication_single_primary_mode = OFF")
        holder.assert_lost("it is in multi-primary")
        assert_broken("multi-primary")


@only("mariadb")
@pytest.mark.parametrize("mode", ["EMPTY_STRING_IS_NULL", "ORACLE"])
def test_the_servers_sql_mode_does_not_matter(lock_server, mode):
    with lock_server.changed(f"SET GLOBAL sql_mode = {mode}", "SET GLOBAL sql_mode = DEFAULT"):
        assert_runs("-i1h")
        assert "the next may start in" in assert_busy("-i1h")


@only("mysql")
@pytest.mark.parametrize("client", ["mysql", "mariadb"])
def test_ssl_mode_with_either_client(lock_server, client):
    if client == "mariadb":
        os.environ["SQLOCK_CLIENT"] = client
    url = f"{lock_server.url()}?ssl-mode="
    with lock_server.changed(f"ALTER USER {USER} REQUIRE SSL", f"ALTER USER {USER} REQUIRE NONE"):
        assert_runs("-i1h", "-u", f"{url}required")
        assert_runs("-u", f"{url}PREFERRED")
        assert_broken("denied", "-u", f"{url}DISABLED")
        assert_broken("SSL", "-u", f"{url}VERIFY_IDENTITY")
        Path(".my.cnf").write_text(f"[client]\nssl-ca={lock_server.data}/ca.pem\n")
        assert_broken("SSL", "-u", f"{url}VERIFY_IDENTITY")


@only("mariadb")
def test_ssl_mode_on_a_server_without_tls(lock_server):
    with lock_server.restarted("--skip-ssl"):
        for mode in "REQUIRED", "VERIFY_CA":
            assert_broken("SSL", "-u", f"{lock_server.url()}?ssl-mode={mode}")
        assert_runs("-u", f"{lock_server.url()}?ssl-mode=PREFERRED")


@only("mysql")
def test_the_urls_password_beats_the_login_file_whose_other_settings_count(lock_server):
    editor = Path(lock_server.client).with_name("mysql_config_editor")
    settings = f"--user={USER}", f"--port={lock_server.port}", "--host=127.0.0.1", "--password"
    hidden = "env", f"HOME={Path.cwd()}", editor
    call(*hidden, "set", *settings, input="wrong\n", start_new_session=True)
    assert_broken("denied", "-u", f"mysql:///{DATABASE}")
    credentials = lock_server.url(PASSWORD, user="").rpartition("@")[0]
    assert_runs("-u", f"{credentials}@/{DATABASE}")

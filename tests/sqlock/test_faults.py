"""When a server, a client or sqlock itself fails, the command does not run on without the lock."""

import os
import signal
import threading
from pathlib import Path

import pytest

from runutils.sqlock.main import TOOL
from runutils.sqlock.settings import Settings
from tests.support.helpers import assert_complaint, finish, free_port, run, wait_until
from tests.support.sqlock_holders import (
    Holder,
    assert_broken,
    assert_runs,
    children_of,
    only,
    read_pid,
    sqlock,
    start_waiter,
)
from tests.support.terminal import is_gone

pytest_plugins = ["tests.support.sqlock_plugin"]

GALERA = "/usr/lib/galera/libgalera_smm.so"


def settings_of(*words):
    return Settings(TOOL.parse(list(words))[1])


def assert_busy_for(duration):
    assert_complaint(sqlock("-t", duration, "true"), "sqlock", "Already locked", 124)


def test_a_killed_session_ends_the_whole_tree(lock_server, spawn):
    stubborn = "setsid sh -c 'trap \"\" TERM; echo $$ >stubborn; exec sleep 600' &"
    holder = Holder(spawn, "-g1s", first=f"{stubborn} trap ': >termed; exit' TERM")
    descendant = read_pid("stubborn")
    lock_server.kill_sessions()
    holder.assert_lost()
    assert Path("termed").exists()
    assert is_gone(descendant)


def test_the_kernel_tells_of_a_closed_session_with_no_heartbeat(lock_server):
    if b"Seccomp:\t0" not in Path("/proc/self/status").read_bytes():
        pytest.skip("pidfd_getfd is not tried under seccomp")
    backend = settings_of("true").connect(with_history=False)
    watcher = threading.Thread(target=backend.wait_for_hangup, daemon=True)
    watcher.start()
    assert backend.acquire(wait=False)
    watcher.join(0.2)
    assert watcher.is_alive()
    lock_server.kill_sessions()
    wait_until(lambda: not watcher.is_alive())
    backend.client.close()


@pytest.mark.parametrize(
    ("options", "graces"), [([], (1, 10)), (["-g5s"], (5, 5)), (["--lease=6s"], (1, 2))]
)
def test_the_grace_when_the_lock_is_gone_and_when_the_server_is_silent(options, graces):
    settings = settings_of(*options, "true")
    assert (settings.grace_if_gone, settings.grace_if_silent) == graces


@only("mariadb")
def test_a_silent_server_leaves_the_command_time_to_clean_up(lock_server, spawn):
    holder = Holder(spawn, "--lease=12s", first="trap 'sleep 1.5; : >cleaned; exit' TERM")
    with lock_server.frozen():
        holder.assert_lost("no answer from the server")
    assert Path("cleaned").exists()
    assert_runs("-w")


def test_a_lock_that_is_gone_leaves_it_little(lock_server, spawn):
    holder = Holder(spawn, first="trap 'sleep 8; : >cleaned; exit' TERM")
    lock_server.kill_sessions()
    holder.assert_lost()
    assert not Path("cleaned").exists()


def test_a_run_that_lost_the_lock_is_no_success(lock_server, spawn):
    holder = Holder(spawn, "-i1h", first="trap 'exit 0' TERM")
    lock_server.kill_sessions()
    holder.assert_lost()
    assert_runs("-i1h")


def test_a_restart_ends_the_holder_and_the_waiter(lock_server, spawn):
    holder = Holder(spawn)
    waiter = start_waiter(spawn, "echo", "ran")
    lock_server.restart()
    holder.assert_lost()
    assert_complaint(finish(waiter), "sqlock", "the lock: ")
    assert_runs()


def test_a_frozen_server_ends_the_holder_and_admits_nobody(lock_server, spawn):
    holder = Holder(spawn, "--lease=4s")
    with lock_server.frozen():
        assert_broken("no answer from the server in 300ms", "--connect-timeout=300ms")
        holder.assert_lost("no answer from the server")
    assert_runs("-w")


def test_a_killed_client_ends_the_command(lock_server, spawn):
    holder = Holder(spawn)
    (client,) = children_of(holder.keeper)
    os.kill(client, signal.SIGKILL)
    holder.assert_lost(f"{Path(lock_server.client).name} was killed by signal 9")
    assert_runs("-w")


def test_suspended_sqlock_keeps_the_lock_past_the_lease(lock_server, spawn):
    holder = Holder(spawn, "--lease=4s")
    holder.process.send_signal(signal.SIGSTOP)
    assert_busy_for("4.5s")
    holder.process.send_signal(signal.SIGCONT)
    holder.release()


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_lost_lock_ends_the_command_without_sqlock(lock_server, spawn, number):
    holder = Holder(spawn)
    holder.process.send_signal(number)
    lock_server.kill_sessions()
    wait_until(lambda: is_gone(holder.command))
    holder.process.send_signal(signal.SIGCONT)
    result = finish(holder.process)
    assert result.returncode == (125 if number == signal.SIGSTOP else -number)
    assert "lost the lock" in result.stderr


def test_short_timeouts_on_the_server_do_not_lose_the_lock(lock_server, spawn):
    with lock_server.impatient():
        holder = Holder(spawn)
        assert_busy_for("2.5s")
        holder.release()


def test_a_replica_is_refused(lock_server):
    with lock_server.as_replica():
        assert_broken("name the primary")
    assert_runs()


@only("mariadb")
@pytest.mark.skipif(not os.path.exists(GALERA), reason="Galera is not installed")
def test_a_galera_node_is_refused(lock_server):
    address = f"127.0.0.1:{free_port()}"
    with lock_server.restarted(
        "--wsrep-on",
        "--binlog-format=ROW",
        f"--wsrep-provider={GALERA}",
        "--wsrep-cluster-address=gcomm://",
        f"--wsrep-node-address={address}",
        f"--wsrep-provider-options=gmcast.listen_addr=tcp://{address};gcache.size=1M",
    ):
        assert_broken("Galera")


def test_a_removed_lock_file_ends_the_command(spawn):
    holder = Holder(spawn, "-u", f"file://{os.getcwd()}/locks")
    for path in Path("locks").iterdir():
        path.unlink()
    holder.assert_lost("it is no longer ours")


def test_a_client_that_starts_as_the_time_runs_out_is_not_left_behind():
    Path("client").write_text("#!/bin/sh\nexec sleep 600\n")
    Path("client").chmod(0o755)
    for microseconds in range(1, 3000, 300):
        options = f"--connect-timeout={microseconds}us", "-u", "mysql://db.invalid"
        assert_broken("no answer", *options, env={"SQLOCK_CLIENT": "./client"})


def test_the_heartbeat_is_no_progress_to_a_watchdog(lock_server):
    stack = "watchdog --io -i 2s sqlock --connect-timeout 5m sleep 600"
    assert "no output, reads or writes" in run(*stack.split()).stderr

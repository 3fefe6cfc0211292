"""What sqlock promises on every back end."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.helpers import (
    assert_complaint,
    finish,
    outcome,
    run,
    times_run,
    touch,
    wait_until,
)
from tests.support.sqlock_holders import (
    BUSY,
    SQLOCK,
    Holder,
    assert_busy,
    assert_runs,
    read_pid,
    sqlock,
    start_waiter,
)
from tests.support.terminal import is_gone

pytest_plugins = ["tests.support.sqlock_plugin"]
pytestmark = pytest.mark.usefixtures("every_back_end")


def test_streams_and_status_pass_through():
    result = sqlock("sh", "-c", "cat; echo err >&2; exit 7", input="in")
    assert outcome(result) == (7, "in", "err\n")


def test_the_lock_is_free_however_the_command_ends():
    assert sqlock("false").returncode == 1
    assert sqlock("sh", "-c", "kill -KILL $$").returncode == 137
    assert sqlock("no-such-command").returncode == 127
    assert_runs()


def test_waiting_inside_the_same_lock_is_refused():
    between = "retry", "-n1", "sh", "-c", '"$@"; exit', "sh"
    result = sqlock(*between, *SQLOCK, "-w", "-E9", "echo", "ran")
    assert (result.returncode, result.stdout) == (9, "")
    assert "an ancestor of this process: waiting would deadlock" in result.stderr


def test_the_same_label_elsewhere_is_no_ancestors_lock(spawn):
    holder = Holder(spawn)
    outer = *SQLOCK, "-u", f"file://{os.getcwd()}/other"
    waiter = spawn(*outer, *SQLOCK, "-wv", "echo", "ran", bufsize=0)
    assert waiter.stderr.readline().startswith(b"sqlock: waiting")
    holder.release()
    assert finish(waiter).stdout == "ran\n"


def test_count_failed_counts_a_failure():
    assert sqlock("-i1h", "--count-failed", "false").returncode == 1
    assert "ago; the next may start in " in assert_busy("-i1h", "--count-failed")
    assert_runs("-i1ms", "--count-failed")


def test_count_failed_counts_a_run_whose_host_dies(spawn):
    holder = Holder(spawn, "-i1h", "--count-failed")
    assert_busy()
    for pid in holder.keeper, holder.process.pid:
        os.kill(pid, signal.SIGKILL)
    touch("go")
    assert_runs("-w")
    assert "run that started" in assert_busy("-i1h")


def test_each_mode_when_busy(spawn):
    holder = Holder(spawn)
    assert "another session" not in assert_busy()
    assert outcome(sqlock("-s", "echo", "ran")) == (0, "", "")
    assert outcome(sqlock("-s", "-E9", "echo", "ran")) == (9, "", "")
    assert_complaint(sqlock("-E9", "true"), "sqlock", BUSY, 9)
    assert_complaint(sqlock("-t1.2s", "true"), "sqlock", "timed out after 1.2s", 124)
    waiter = start_waiter(spawn, "test", "-e", "go")
    holder.release()
    assert finish(waiter).returncode == 0


def test_labels_are_only_text_and_all_of_it_counts(spawn):
    label = 'o\'clock "é" \\ ; -- /../\n\udcff' + "x" * 300
    holder = Holder(spawn, "-l", label)
    assert_busy("-l", label)
    assert_runs("-l", label + "x")
    assert_runs("-l", label.replace("o", "O"))
    holder.release()


def test_thirty_that_wait_run_one_at_a_time(spawn):
    script = "mkdir inside && echo >>runs && sleep 0.01 && rmdir inside"
    argv = [*SQLOCK, "-w", "--connect-timeout=1m", "sh", "-c", script]
    contenders = [spawn(*argv) for _ in range(30)]
    assert {outcome(finish(contender)) for contender in contenders} == {(0, "", "")}
    assert times_run() == 30


def test_of_thirty_at_once_one_runs_in_an_interval(spawn):
    argv = [*SQLOCK, "-s", "-i1h", "--connect-timeout=1m", "sh", "-c", "echo >>runs"]
    contenders = [spawn(*argv) for _ in range(30)]
    assert {outcome(finish(contender)) for contender in contenders} == {(0, "", "")}
    assert times_run() == 1


def test_hold_outlasts_the_command_until_sqlock_is_told_to_end(spawn):
    holder = Holder(spawn, "--hold=1h")
    touch("go")
    wait_until(lambda: is_gone(holder.command))
    assert_busy()
    holder.process.terminate()
    finish(holder.process)
    assert_runs()


def test_interval_counts_only_a_success_of_the_same_key():
    assert sqlock("-i1h", "false").returncode == 1
    assert_runs("-i1h")
    assert "a successful run that started" in assert_busy("-i1h")
    assert_runs("-i1h", "-l", "other")
    assert_runs("-i1ms")
    assert_runs()


def test_waiting_sits_out_the_interval():
    before = time.monotonic()
    assert_runs("-i1s")
    assert_runs("-i1s", "-w")
    assert time.monotonic() - before > 0.95


@pytest.fixture
def date_last_run(request, database_servers):
    def date(start):
        kind = request.node.callspec.params["every_back_end"]
        if kind == "file":
            os.utime(next(Path("locks").glob("*.succeeded")), (start, start))
        else:
            database_servers(kind).sql(f"UPDATE sqlock_runs SET started_us = {int(start * 1e6)}")

    return date


def test_the_end_of_an_interval_is_waited_out_by_one_caller(date_last_run, spawn):
    assert_runs("-i1d")
    date_last_run(time.time() - 86400 + 60)
    assert outcome(sqlock("-s", "-i1d", "echo", "ran")) == (0, "", "")
    due = time.time() + 2
    date_last_run(due - 86400)
    callers = [spawn(*SQLOCK, "-s", "--stuck=1h", "-i1d", "date", "+%s.%N") for _ in range(3)]
    results = [finish(caller) for caller in callers]
    assert {(result.returncode, result.stderr) for result in results} == {(0, "")}
    (start,) = [float(result.stdout) for result in results if result.stdout]
    assert start >= due
    assert "a successful run that started" in assert_busy("-i1d")


def test_a_waiter_sees_the_success_that_it_waited_for(spawn):
    holder = Holder(spawn, "-i1h")
    waiter = start_waiter(spawn, "-i1h", "echo", "ran")
    holder.release()
    assert b"a successful run" in waiter.stderr.readline()
    waiter.terminate()
    assert finish(waiter).stdout == ""


def test_a_waiter_that_is_killed_never_runs(spawn):
    holder = Holder(spawn)
    waiter = start_waiter(spawn, "echo", "ran")
    waiter.kill()
    assert finish(waiter).stdout == ""
    holder.release()
    assert_runs("-w")


def test_a_daemon_survives_and_does_not_keep_the_lock():
    script = "sh -c 'echo $$ >daemon; exec sleep 600' >/dev/null 2>&1 &"
    assert outcome(sqlock("sh", "-c", script)) == (0, "", "")
    daemon = read_pid("daemon")
    assert_runs()
    assert not is_gone(daemon)
    os.kill(daemon, signal.SIGKILL)


def test_the_lock_is_kept_while_the_command_handles_a_signal(spawn):
    holder = Holder(spawn, first="trap 'echo $$ >trapped' INT")
    os.killpg(holder.process.pid, signal.SIGINT)
    read_pid("trapped")
    assert_busy()
    holder.release()


def test_the_command_gets_no_variable_of_ours():
    assert sorted(sqlock("env", "-0").stdout.split("\0")) == sorted(
        run("env", "-0").stdout.split("\0")
    )


def test_sqlock_killed_keeps_the_lock_as_long_as_the_command_runs(spawn):
    holder = Holder(spawn)
    holder.process.kill()
    holder.process.wait()
    assert_busy()
    assert not is_gone(holder.command)
    touch("go")
    assert_runs("-w")


def test_the_adopter_of_a_killed_sqlocks_keeper_is_not_its_holder(spawn):
    holder = Holder(spawn)
    holder.process.kill()
    holder.process.wait()
    waiter = start_waiter(spawn, "echo", "ran")
    touch("go")
    assert finish(waiter).stdout == "ran\n"


def test_the_keeper_killed_ends_the_command(spawn):
    holder = Holder(spawn)
    os.kill(holder.keeper, signal.SIGKILL)
    holder.assert_lost("its keeper process was killed")
    assert_runs("-w")


@pytest.mark.parametrize("options", [[], ["--foreground"]], ids=["group", "foreground"])
def test_both_killed_ends_the_command(spawn, options):
    holder = Holder(spawn, *options, first="trap '' TERM HUP")
    # Stopped first, so that it cannot be sqlock that ends the command.
    holder.process.send_signal(signal.SIGSTOP)
    os.kill(holder.keeper, signal.SIGKILL)
    holder.process.kill()
    wait_until(lambda: is_gone(holder.command))
    assert_runs("-w")

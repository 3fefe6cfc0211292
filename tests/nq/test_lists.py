"""A list is rows, and one process runs it."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import (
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
from tests.support.nq_jobs import held, hold, holders_of, nq, pid_of, rows, states
from tests.support.sandbox import read_proc

NOTE = "sh", "-c", 'echo "$0" >>order'
GATED = "sh", "-c", f'echo "$0" >>order; : >"$0.up"; {await_file("$0")}'


def order():
    return Path("order").read_text().split()


def runner():
    """Those who wait for the list open its record or its file in the queue, but not both."""

    def holders(pattern):
        return set(holders_of([str(path.resolve()) for path in Path().glob(pattern)]))

    (pid,) = wait_until(lambda: holders(".nq/*.list") & holders(",*.list"))
    return pid


@pytest.fixture
def open_list(spawn):
    """Queue a list whose input stays open."""

    def start(*arguments):
        return spawn("nq", "--each", *arguments, stdin=subprocess.PIPE, bufsize=0)

    return start


def test_a_long_list_waits_as_one_process_and_one_file():
    nq("--pause")
    nq("-q", "--each", "true", input=seq(20_000))
    assert [name[12:] for name in os.listdir() if name != ".nq"] == [".list"]
    assert runner()
    assert states() == ["queued"] * 20_000
    nq("-k", "--all")
    assert (run("nq", "-t").returncode, os.listdir()) == (0, [".nq"])
    assert run("nq", "-w", "--status").returncode == 143


def test_each_line_is_a_job_of_its_own():
    first, second, third = nq("--each", *GATED, input="a\nb\nc\n").split()
    wait_for_file("a.up")
    assert [run("nq", "-t", job).returncode for job in (first, third)] == [1, 1]
    nq("-k", second)
    nq("-k", first)
    wait_for_file("c.up")
    assert states() == ["killed", "killed", "running"]
    touch("c")
    nq("-w", "--status", third)
    assert run("nqtail", third).stdout.endswith(" c\n\n\n[exited with status 0.]\n")
    assert (order(), os.path.exists(second)) == (["a", "c"], False)


def test_a_waiter_for_one_line_does_not_wait_for_the_rest(spawn):
    _, second, _ = nq("--each", *GATED, input="a\nb\nc\n").split()
    waiter = spawn("nq", "-w", "--status", second)
    touch("a")
    touch("b")
    assert outcome(finish(waiter)) == (0, "", "")
    nq("-k", "--all")


def test_a_line_has_its_session_and_its_variables_and_holds_the_queue_by_its_children():
    script = (
        f"echo $NQJOBID $NQSLOT $$ $(ps -o sid= -p $$) >>order; ({await_file('go')}) >&- 2>&- &"
    )
    first, _ = nq("--each", "sh", "-c", script, input="a\nb\n").split()
    job, slot, pid, session = wait_until(lambda: os.path.exists("order") and order())
    assert (job, slot, pid, states()) == (first, "1", session, ["running", "queued"])
    touch("go")
    nq("-w", "--status")


def test_slow_lines_start_as_they_come_and_an_idle_list_holds_nobody_up(open_list):
    submitter = open_list(*NOTE)
    submitter.stdin.write(b"a\n")
    nq("-w", submitter.stdout.readline().decode())
    hold(then="echo single >>order")
    submitter.stdin.write(b"b\n")
    submitter.stdout.readline()
    assert states() == ["done", "queued", "running"]
    touch("go")
    assert finish(submitter).returncode == 0
    nq("-w", "--status")
    assert order() == ["a", "single", "b"]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_a_list_that_was_cut_short_is_no_success(open_list, number):
    submitter = open_list(*NOTE)
    submitter.stdin.write(b"a\nb\n")
    submitter.stdout.readline()
    submitter.send_signal(number)
    said = "" if number == signal.SIGKILL else "nq: interrupted (after queueing 2)\n"
    assert (submitter.wait(), submitter.stderr.read().decode()) == (-number, said)
    assert_complaint(run("nq", "-w", "--status"), "nq", "cut short after 2 lines")
    assert order() == ["a", "b"]
    assert run("nq", "-w", "--status", nq("--if-all-ok", "true")).returncode == 125
    nq("-q", "--clean", "--all")
    nq("-w", "--status")


def test_cancelling_everything_stops_a_list_that_is_being_queued(open_list):
    submitter = open_list(*GATED)
    submitter.stdin.write(b"a\n")
    wait_for_file("a.up")
    nq("-k", "--all")
    assert_complaint(finish(submitter, "b\n"), "nq", "(after queueing 1)")
    assert states() == ["killed"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_what_a_dead_runner_left_is_rerun_as_a_list(number):
    touch("a")
    nq("--each", *GATED, input="a\nb\nc\n")
    later = nq(*NOTE, "single")
    wait_until(lambda: os.path.exists("b.up") and states()[1] == "running")
    os.kill(runner(), number)
    nq("-w", later)
    assert states() == ["done", "lost" if number == signal.SIGKILL else "killed", "lost", "done"]
    touch("b")
    touch("c")
    assert [job[-5:] for job in nq("--rerun", "--failed").split()] == [".line"] * 2
    nq("-w", "--status")
    assert order() == ["a", "b", "single", "b", "c"]
    nq("--clean")
    assert not list(Path().glob(",*"))


def test_lists_and_single_jobs_share_the_order_and_the_slots():
    nq("-j2", "--each", *GATED, input="a\nb\nc\n")
    wait_until(lambda: states() == ["running", "running", "queued"])
    single = nq("-j2", "sh", "-c", "echo single$NQSLOT >>order")
    nq("-w", nq("-j9", "true"))
    nq("--first", "-j2", *NOTE, "urgent")
    touch("b")
    wait_for_file("c.up")
    touch("a")
    nq("-w", single)
    assert order()[2:] == ["urgent", "c", "single1"]
    touch("c")


@pytest.mark.parametrize("condition", ["--if-ok", "--if-all-ok"])
def test_each_line_has_the_condition(condition):
    hold()
    nq("-j9", condition, "--each", "sh", "-c", "exit $0", input="0\n3\n0\n")
    nq("-j9", condition, "true")
    assert states() == ["running"] + ["queued"] * 4
    touch("go")
    nq("-w")
    assert [row["status"] for row in rows()] == [0, 0, 3, 125, 125]


def test_c_nq_waits_for_the_whole_list():
    c_nq = os.path.join(os.path.dirname(need("fq")), "nq")
    nq("--each", *GATED, input="a\nb\n")
    theirs = pid_of(run(c_nq, *NOTE, "theirs").stdout)
    # In a pid namespace, /proc/locks hides a lock whose taker has exited, and its waiters.
    wait_until(lambda: b") S " in read_proc(theirs, "stat"))
    nq(*NOTE, "ours")
    touch("a")
    touch("b")
    nq("-w", "--status")
    assert order() == ["a", "b", "theirs", "ours"]


def test_lines_that_cannot_start_fail_alone():
    Path("plain").touch()
    nq("--each", "{}", input="no-such-command\n./plain\ntrue\n")
    nq("-w")
    assert [row["status"] for row in rows()] == [127, 126, 0]


def test_more_slots_than_descriptors():
    assert outcome(sh("ulimit -n 40; seq 50 | nq -q -j50 --each true; nq -w --status")) == (
        0,
        "",
        "",
    )
    assert states() == ["done"] * 50


def test_cancelling_signals_all_before_it_waits(spawn):
    script = f'trap ": >$0.term; {await_file("go")}; exit 1" TERM; : >$0.up; {await_file("never")}'
    nq("-j2", "--each", "sh", "-c", script, input="a\nb\n")
    nq("-j3", "sh", "-c", script, "c")
    wait_until(lambda: len(list(Path().glob("*.up"))) == 3)
    canceller = spawn("nq", "-k", "--all")
    wait_until(lambda: len(list(Path().glob("*.term"))) == 3)
    touch("go")
    assert outcome(finish(canceller)) == (0, "", "")
    assert states() == ["failed"] * 3


@pytest.mark.parametrize("options", [[], ["-p"]])
def test_nqtail_follows_a_list_as_it_grows(open_list, spawn, options):
    submitter = open_list(*held(then='echo "got $0"'))
    submitter.stdin.write(b"a\n")
    submitter.stdout.readline()
    follower = spawn("nqtail", *options)
    follower.stdout.peek()
    finish(submitter, "b\nc\n")
    touch("go")
    lines = follower.stdout.read().decode().splitlines()
    assert [line[-5:] for line in lines if line[-5:-1] == "got "] == ["got a", "got b", "got c"]


def test_lines_keep_the_limit_on_open_files_that_the_runner_raises():
    job = f"ulimit -Sn >>limits; {await_file('go')}"
    sh('ulimit -Sn 40; seq 12 | nq -q -j12 --each sh -c "$1"', job)
    wait_until(lambda: os.path.exists("limits") and len(Path("limits").read_text().split()) == 12)
    touch("go")
    nq("-w", "--status")
    assert set(Path("limits").read_text().split()) == {"40"}


def test_lists_far_from_their_turn_keep_their_order_and_can_be_cancelled():
    nq("--pause")
    firsts = [nq("--each", *NOTE, input=f"{name}1\n{name}2\n").split()[0] for name in "abcd"]
    cancelled = f"{firsts[2][:12]}.list"
    nq("-k", cancelled)
    assert not os.path.exists(cancelled)
    nq("--resume")
    nq("-w")
    assert order() == ["a1", "a2", "b1", "b2", "d1", "d2"]


def test_a_list_starts_beside_the_last_line_of_the_one_before():
    nq("--pause")
    nq("-j2", "--each", *GATED, input="a\n")
    nq("-j2", "--each", *NOTE, input="b\n")
    last = nq("-j2", "--each", *NOTE, input="c\n")
    nq("--resume")
    nq("-w", "--status", last)
    touch("a")
    nq("-w", "--status")


@pytest.mark.parametrize("locale", ["", "LC_ALL=POSIX", "LANG=C.UTF-8"])
def test_a_runner_that_starts_afresh_gives_its_lines_the_same_start(locale):
    job = "{ env | grep -v NQJOBID | sort; ls /dev/fd; grep ^Sig[BI] /proc/self/status; } >$0"
    for line, option in ("forked", ""), ("afresh", "--skip-done"):
        script = (
            f'unset LC_ALL LC_CTYPE LANG; echo {line} | {locale} nq -q {option} --each sh -c "$1"'
        )
        assert outcome(sh(f"{script} 7</dev/null; nq -w --status", job)) == (0, "", "")
    assert Path("afresh").read_text() == Path("forked").read_text()

"""What a queue knows is in ordinary files, and a rerun is the same job."""

import fcntl
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest

from runutils.common.jobs import records
from runutils.common.jobs.queuedir import Queue
from runutils.nq.running import retention
from tests.support.helpers import assert_complaint, need, outcome, run, sh, touch
from tests.support.nq_jobs import held, hold, nq, rows, states

DATA = Path(__file__).parents[1] / "data"
MENDABLE = "test", "-e", "fixed"


def status(*arguments):
    return run("nq", "-w", "--status", *arguments).returncode


def environments():
    return [
        path for path in Path(os.environ["XDG_STATE_HOME"], "nq").iterdir() if path.name != "salt"
    ]


@pytest.mark.parametrize("each", ["", "--each"])
def test_a_rerun_has_the_environment_umask_and_directory(each):
    job = 'test -e ../fixed && echo "$TARGET $(umask) ${PWD##*/}" >>../seen'
    os.environ["NQDIR"] = os.path.abspath("q")
    sh(f'mkdir a; cd a; umask 077; echo x | TARGET=staging nq {each} sh -c "$1"; nq -w', job)
    touch("fixed")
    rerun = nq("--rerun", "--failed", env={"TARGET": "production"})
    nq("-w")
    nq("--rerun", "--new-env", rerun, env={"TARGET": "production"})
    nq("-w", "--status")
    assert Path("seen").read_text() == "staging 0077 a\nproduction 0077 a\n"
    assert run("grep", "-r", "staging", "q").returncode == 1
    assert {path.stat().st_mode & 0o777 for path in environments()} == {0o600}


def test_an_environment_that_is_unused_for_thirty_days_is_dropped():
    nq("-w", nq(*MENDABLE, env={"SECRET": "1"}))
    (old,) = environments()
    os.utime(old, (0, time.time() - 31 * 86400))
    nq("-w", nq("true"))
    assert not old.exists()
    assert_complaint(run("nq", "--rerun", "--failed"), "nq", "--new-env")
    touch("fixed")
    nq("--rerun", "--failed", "--new-env")
    assert status() == 0


def test_a_file_on_stdin_is_opened_again_and_a_pipe_cannot_be_read():
    job = "sh -c 'cat >>seen && test -e fixed'"
    sh(f"seq 3 >in; {{ read -r _; nq {job}; }} <in; echo piped | nq {job}; nq -w; : >seen")
    touch("fixed")
    from_file, from_pipe = nq("--rerun", "--failed").split()
    assert (status(from_file), status(from_pipe), Path("seen").read_text()) == (0, 1, "2\n3\n")


def test_failed_leaves_out_what_was_cancelled_and_state_chooses():
    nq("--pause")
    nq("-k", nq("true"), nq("--each", "true", input="a\n"))
    nq("false")
    nq("--resume")
    nq("-w")
    assert len(nq("--rerun", "--failed").split()) == 1
    assert len(nq("--rerun", "--state", "killed").split()) == 2
    nq("-w")
    assert states() == ["killed", "killed", "failed", "failed", "done", "done"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_failed_leaves_out_the_job_of_another_user():
    job = nq("sh", "-c", "echo >>runs; false")
    nq("-w")
    for path in job, f".nq/{job}":
        os.chown(path, 65534, 65534)
    assert_complaint(run("nq", "--rerun", "--failed"), "nq", "another user's")
    assert states() == ["failed"]
    assert_complaint(run("nq", "--rerun", job), "nq", "so it runs in this one", status=0)


@pytest.mark.parametrize(
    ("old", "new", "state"),
    [("-j2", [], "running"), ("-j1", ["-j2"], "running"), ("-j2", ["-j1"], "queued")],
)
def test_a_rerun_keeps_its_j_unless_given_another(old, new, state):
    touch("again")
    job = nq(old, *held("again"))
    nq("-w")
    os.unlink("again")
    hold()
    nq("--rerun", *new, job)
    assert states() == ["done", "running", state]
    nq("-k", "--all")


def test_a_rerun_keeps_its_prerequisite_whatever_comes_between():
    nq(*MENDABLE)
    child = nq("--if-ok", "touch", "ran")
    nq("true")
    nq("-w")
    for _ in range(2):
        nq("--rerun", "--failed")
        nq("-w")
        nq("-q", "--clean")
    nq("true")
    nq("--rerun", child := rows("--state", "failed")[-1]["id"])
    assert (status(child), os.path.exists("ran")) == (125, False)
    touch("fixed")
    nq("--rerun", "--failed")
    assert (status(), os.path.exists("ran")) == (0, True)


def test_jobs_that_need_all_are_mended_in_one_rerun():
    nq(*MENDABLE)
    nq("--if-all-ok", "true")
    nq("--if-all-ok", "--each", "true", input="a\nb\n")
    nq("-w")
    touch("fixed")
    nq("--rerun", "--failed")
    assert status() == 0


def test_a_copy_knows_all_and_git_sees_none_of_it():
    os.environ["NQDIR"] = "q"
    nq("-w", nq(*MENDABLE))
    touch("fixed")
    nq("-w", nq("--rerun", "--failed"))
    nq("--pause")
    sh("cp -r q copy")
    assert (status("--dir", "copy"), nq("--dir", "copy", "--rerun", "--failed")) == (0, "")
    assert run("nq", "-l", "--dir", "copy").stderr == "nq: 1 done, 1 rerun; paused\n"
    assert ".nq" not in sh(f"{need('git')} init -q; git status --porcelain -uall").stdout


def test_output_cannot_pass_for_the_status_line():
    nq("sh", "-c", "printf '\\n[exited with status 0.]\\n'; kill -KILL $PPID")
    assert_complaint(run("nq", "-w", "--status"), "nq", "lost")


def test_a_failure_counts_wherever_its_log_went():
    job = nq("sh", "-c", "exit 3", env={"NQFAILDIR": "failed"})
    assert (status(), status(job)) == (3, 3)
    shutil.rmtree("failed")
    nq("-q", "--clean")
    assert (status(), states()) == (3, ["failed"])
    nq("-q", "--clean", "--all")
    assert (status(), states()) == (0, [])


def test_a_moved_failure_of_c_nq_counts_until_it_is_forgotten():
    os.mkdir("failed")
    os.environ["NQFAILDIR"] = "failed"
    Path("failed/,00000000001.1").write_text("exec nq false\n\n\n[exited with status 4.]\n")
    assert (status(), status()) == (4, 4)
    nq("-q", "--clean", "--all")
    assert status() == 0


def test_cleaning_does_not_bring_back_a_mended_line():
    first, _ = nq("--each", "test", "-e", input="a\nb\n").split()
    nq("-w")
    touch("a")
    nq("-w", nq("--rerun", first))
    nq("-q", "--clean")
    assert [row["command"][-1] for row in rows()] == ["b"]
    assert len(nq("--rerun", "--failed").split()) == 1
    nq("-w")


def test_cleaning_keeps_what_a_waiting_job_needs():
    hold()
    nq("-w", nq("-j2", "true"))
    waiter = nq("--if-ok", "true")
    nq("--clean")
    touch("go")
    assert status(waiter) == 0


def test_cleaning_spares_a_list_that_is_just_entering_the_queue():
    nq("--resume")
    with open(".nq/,00000000001.list", "wb") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        os.write(record.fileno(), records.encode([("jobs", "1"), ("argument", "true")]))
        nq("--clean")
        assert os.path.exists(record.name)
    nq("--clean")
    assert not os.path.exists(record.name)


def test_successes_whose_logs_are_gone_are_remembered_for_a_week():
    removed, kept, failed = nq("-c", "true"), nq("true"), nq("-c", "false")
    nq("-w")
    queue = Queue(os.open(".", os.O_RDONLY))
    retention.drop_old_successes(queue)
    assert status(removed) == 0
    with mock.patch.object(records, "now", return_value=records.now() + 8 * 86400_000):
        retention.drop_old_successes(queue)
    assert [status(job) for job in (removed, kept, failed)] == [125, 0, 1]


@pytest.mark.parametrize("mode", ["-w", "-t", "-k", "--rerun"])
def test_a_word_that_is_no_id_is_refused(mode):
    touch("x")
    assert_complaint(run("nq", mode, "x"), "nq", "not a job id: 'x'")


def test_a_field_that_was_cut_short_spoils_no_other():
    nq("--pause")
    first, _ = nq("--each", "true", input="a\nb\n").split()
    with open(f".nq/{first[:12]}.list", "ab") as record:
        record.write(b"\0line=rm -rf /tm")
    nq("-k", first)
    nq("--resume")
    nq("-w")
    assert states() == ["killed", "done"]


def unpack(name):
    options = "--xattrs", "--xattrs-include=user.*", "--no-same-owner"
    assert outcome(run(need("tar"), *options, "-xzf", DATA / name)) == (0, "", "")
    os.environ.update(NQDIR="queue", NQFAILDIR="failed")


def test_a_queue_of_release_1_1_opens_whole():
    unpack("nq-1.1.0-queue.tar.gz")
    listed = rows()
    assert [(row["state"], row["command"][0], row["directory"]) for row in listed] == [
        ("failed", "false", "/"),
        ("done", "echo", "/"),
        ("failed", "sh", "/"),
        ("failed", "test", "/"),
        ("done", "test", "/"),
    ]
    assert listed[3]["rerun"] == listed[4]["id"]
    assert all(row["started"] for row in listed)
    sh("cp -r queue copy")
    os.environ["NQDIR"] = "copy"
    assert rows() == listed
    assert run("nq", "-l").stderr == "nq: 2 done, 2 failed, 1 rerun; paused; 3 at a time\n"
    nq("--resume")
    assert status(nq("--if-ok", "true")) == 0
    result = run("nq", "--rerun", "--failed")
    assert (len(result.stdout.split()), result.stderr.count("environment")) == (2, 2)
    nq("-w")


def test_a_queue_of_format_4_opens_whole():
    unpack("nq-format-4.tar.gz")
    assert [(row["state"], row["command"]) for row in rows()] == [
        ("failed", ["false"]),
        ("done", ["test", "-e", "/"]),
        ("failed", ["test", "-e", "/no such file"]),
        ("failed", ["test", "-e", "/no such file"]),
        ("done", ["test", "-e", "/dev"]),
    ]
    assert run("nq", "-l").stderr == "nq: 2 done, 2 failed, 1 rerun\n"


def test_a_queue_of_format_3_opens_whole():
    unpack("nq-format-3.tar.gz")
    assert [(row["state"], row["command"]) for row in rows()] == [
        ("failed", ["sh", "-c", "echo one\nexit 3"]),
        ("done", ["test", "-e", "/"]),
        ("failed", ["test", "-e", "/no such file"]),
        ("killed", ["true"]),
        ("failed", ["test", "-e", "/no such file"]),
    ]
    assert (
        run("nq", "-l").stderr == "nq: 1 done, 2 failed, 1 killed, 1 rerun; paused; 2 at a time\n"
    )

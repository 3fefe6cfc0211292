"""Finding out what happened: lines and reasons in -l, the summary of -w, and pids for ids."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from runutils.common.jobs import records
from tests.support.helpers import assert_complaint, run, touch, wait_for_file, wait_until
from tests.support.nq_jobs import held, hold, nq, pid_of, rows, states
from tests.support.terminal import INTERACTIVE_BASH, Terminal


def on_terminal(line):
    """The rows that the command line leaves on a terminal of 80 columns."""
    with closing(Terminal(*INTERACTIVE_BASH)) as terminal:
        terminal.prompt()
        terminal.type(f"echo be''gin; {line}; echo e''nd")
        terminal.expect("begin\r\n")
        return terminal.expect("end\r\n").rpartition("\x1b[J")[2].splitlines()


def test_a_narrow_terminal_shows_the_whole_line_and_why_it_failed():
    long = "deep/" * 20 + "bad.gz"
    script = r"echo first; printf '10%%\r\033[31mno %s\033[0m\n\n' {/}; test {/} = good"
    nq("--each", "sh", "-c", script, input=f"good\nin/bad\n{long}\n")
    nq("-w")
    _, good, bad, reason, deep, *rest = on_terminal("nq -l")
    assert (good.split(" # ")[1], bad.split(" # ")[1], reason) == ("good", "in/bad", "  no bad")
    assert rest == [f"  # {long}", "  no bad.gz", "1 done, 2 failed"]
    assert max(map(len, (good, bad, deep))) == 80


def test_a_pipe_gets_one_row_for_each_job():
    nq("--each", "test", "{/}", "=", "a", input="in/a\nb\n")
    nq("sh", "-c", "echo 'one\ntwo \033[2J'; exit 3")
    nq("sh", "-c", "exit 4\n")
    nq("-w")
    assert [row.split(None, 6)[6] for row in run("nq", "-l").stdout.splitlines()[1:]] == [
        "test a = a # in/a",
        "test b = a",
        r"sh -c 'echo '\''one\ntwo \x1b[2J'\''; exit 3' # two \x1b[2J",
        r"sh -c 'exit 4\n'",
    ]


def test_the_reason_is_found_in_a_log_that_has_moved():
    nq("sh", "-c", "echo $((6 * 7)) >&2; false", env=os.environ | {"NQFAILDIR": "failed"})
    nq("-w")
    assert run("nq", "-l").stdout.endswith(" # 42\n")


def test_json_has_the_line_and_the_columns():
    nq("--pause")
    nq("true")
    nq("--each", "true", input="a b\n")
    nq("--each", "--csv", "echo", "{model}", "{lr}", input="Model,lr\nbig,0.1\n")
    single, line, row = rows()
    assert (single["line"], single["columns"]) == (None, None)
    assert (line["line"], line["columns"]) == ("a b", None)
    assert row["columns"] == {"Model": "big", "lr": "0.1"}
    assert " # Model=big lr=0.1\n" in run("nq", "-l").stdout
    nq("-k", "--all")


@pytest.mark.parametrize("wait", ["nq -w", "nq -w --status"])
def test_a_wait_leaves_a_summary_until_its_advice_is_followed(wait):
    touch("a")
    nq("--dir", "my q", "--each", "test", "-e", input="a\nb\nc\n")
    advice = "nq --rerun --dir 'my q' --failed"
    assert on_terminal(f"{wait} --dir 'my q'") == [
        f"nq: 1 done, 2 failed; to run them again: {advice}"
    ]
    assert on_terminal(f"{wait} -q --dir 'my q'") == []
    assert on_terminal(f"touch b c; {advice} -q; {wait} --dir 'my q'") == []


def test_the_summary_of_named_jobs_is_about_those_alone():
    good, bad, _ = nq("true"), nq("false"), nq("false")
    nq("-w")
    assert on_terminal(f"nq -w {good}") == []
    assert on_terminal(f"nq -w {good} {bad}") == [
        f"nq: 1 done, 1 failed; to run it again: nq --rerun {bad}"
    ]


def test_lost_jobs_are_summed_up_and_cancelled_ones_are_not():
    nq("-k", hold())
    assert on_terminal("nq -w") == []
    Path(",00000000001.1").write_text("exec nq make\n")
    assert on_terminal("nq -w") == ["nq: 1 killed, 1 lost; to run it again: nq --rerun --failed"]


@pytest.mark.parametrize("how", [(), ("--each",)])
def test_a_pid_names_its_job(how):
    job = nq(*how, "sh", "-c", f"echo $$ >pid; {held()[2]}", input="line\n")
    wait_for_file("go.ready")
    pid = Path("pid").read_text().strip()
    assert run("nq", "-t", pid).returncode == 1
    nq("-k", pid)
    nq("-w", pid)
    assert run("nq", "-w", "--status", pid).returncode == 143
    assert run("nqtail", pid).stdout.startswith(f"==> {job}\n")
    touch("go")
    nq("--rerun", pid)
    nq("-w", "--status", pid)
    assert states() == ["killed", "done"]


def test_a_reused_pid_names_the_job_that_had_it_last():
    os.mkdir(".nq")
    Path(",00000000002.77").write_text("exec nq a\n\n\n[exited with status 2.]\n")
    Path(",00000000003.77").write_text("exec nq b\n\n\n[exited with status 3.]\n")
    assert run("nq", "-w", "--status", "77").returncode == 3
    line = [("argument", "c"), ("line", "x"), ("start", "1 4"), ("pid", "1 4 77")]
    Path(".nq/,00000000001.list").write_bytes(records.encode([*line, ("end", "1 5 4 0")]))
    assert run("nq", "-w", "--status", "77").returncode == 4
    os.mkdir("done")
    Path("done/,00000000009.77").write_text("exec nq d\n\n\n[exited with status 0.]\n")
    nq("-w", "--status", "77", env=os.environ | {"NQDONEDIR": "done"})


@pytest.mark.parametrize("words", ["nq -w", "nq -t", "nq -k", "nq --rerun", "nqtail"])
def test_an_unknown_pid_is_refused(words):
    nq("--pause")
    unknown = pid_of(nq("true")) + 1
    nq("--each", "true", input="a\n")
    for typed in [str(unknown)], ["0"], ["--dir", "missing", str(unknown)]:
        assert_complaint(run(*words.split(), *typed), words.split()[0], "nor the pid of a job")
    assert states() == ["queued", "queued"]
    nq("-k", "--all")


def test_the_status_of_a_directory_that_was_never_a_queue_is_unknown():
    assert_complaint(run("nq", "-w", "--status"), "nq", "no job was ever queued here")
    Path(",00000000001.1").write_text("exec nq true\n\n\n[exited with status 0.]\n")
    nq("-w", "--status")
    nq("--clean")
    nq("-w", "--status")


@pytest.mark.parametrize(
    "script",
    [
        "nqtail",
        "nqtail -a",
        "nqtail -p",
        "nqtail -an",
        "nqtail --bare",
        "nqtail --state done,running,queued",
        "nqtail | cat",
        "env -u NQJOBID nqtail | cat",
        "env -u NQJOBID prefix -- nqtail",
    ],
)
def test_nqtail_in_a_job_waits_neither_for_that_nor_for_those_behind_it(script):
    nq("--pause")
    nq("sh", "-c", "echo $((6 * 7))")
    own = nq("sh", "-c", f"ulimit -f 100; {script}")
    nq("true")
    nq("--resume")
    nq("-w", "--status")
    log = Path(own).read_text()
    assert (log.count("42\n"), own in log) == (1, False)


def test_nqtail_in_a_job_follows_later_jobs_but_not_its_own():
    own = nq("sh", "-c", "ulimit -f 100; nqtail -f")
    nq("-j", "2", "sh", "-c", "echo $((6 * 7))")
    wait_until(lambda: "42\n" in Path(own).read_text())
    nq("-k", own)
    assert own not in Path(own).read_text()


def test_two_jobs_do_not_follow_each_other():
    nq("--pause")
    jobs = [nq("-j", "2", "sh", "-c", "ulimit -f 100; nqtail -p") for _ in range(2)]
    nq("--resume")
    nq("-w", "--status")
    assert max(len(Path(job).read_text()) for job in jobs) < 1000


def test_a_job_may_print_its_own_log_but_not_follow_it():
    job = nq("sh", "-c", 'ulimit -f 100; nqtail -n "$NQJOBID" >copy; nqtail "$NQJOBID"')
    assert run("nq", "-w", "--status").returncode == 125
    assert "a job cannot follow its own log" in Path(job).read_text()
    assert Path("copy").read_text().startswith(f"==> {job}\n")

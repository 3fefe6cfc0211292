"""nq --each --skip-done, and the other lines that --each passes over."""

import json
import os
import signal
import subprocess
import tarfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.helpers import (
    CHECKOUT,
    await_file,
    finish,
    run,
    seq,
    sh,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.nq_jobs import holders_of, nq, rows, states

NOTING = ("sh", "-c", 'echo {} >>ran; echo {}; test {} != bad -o -n "$TOKEN"')


@pytest.fixture(autouse=True)
def queue(isolation):
    os.environ["NQDIR"] = "q"


def give(lines, *options, command=NOTING, **more):
    """Give the list, wait for it, and return the lines that ran."""
    Path("ran").write_text("")
    nq("--each", "--skip-done", *options, *command, input=lines.replace(" ", "\n"), **more)
    nq("-w")
    return " ".join(Path("ran").read_text().split())


def status():
    return run("nq", "-w", "--status").returncode


def on_a_terminal(*arguments, lines=""):
    master, slave = os.openpty()
    assert run("nq", *arguments, input=lines, stderr=slave).returncode == 0
    os.write(slave, b".")
    said = b""
    while not said.endswith(b"."):
        said += os.read(master, 4096)
    os.close(master)
    os.close(slave)
    return said[:-1].decode().strip()


def test_only_what_is_left_runs_and_each_result_comes_once():
    assert (give("b bad d"), status()) == ("b bad d", 1)
    assert (give("d a bad b", env={"TOKEN": "mended"}), status()) == ("a bad", 0)
    assert run("nqtail", "--bare").stdout.split() == ["b", "bad", "d", "a"]
    assert give("a b bad d") == ""


def test_equal_lines_are_counted():
    assert [give("x"), give("x y x x"), give("x x x"), give("x x x x")] == ["x", "y x x", "", "x"]


def test_a_success_and_its_rerun_are_one_success():
    give("x")
    nq("-w", nq("--rerun", rows()[0]["id"]))
    assert give("x x") == "x"


def test_another_command_or_directory_is_other_work():
    give("a")
    assert give("a", command=("sh", "-c", "echo {}  >>ran")) == "a"
    os.mkdir("there")
    ids = nq("--dir", "../q", "--each", "--skip-done", *NOTING, input="a", cwd="there")
    nq("-w", ids)
    assert Path("there/ran").read_text() == "a\n"


def test_the_order_of_columns_makes_no_difference():
    command = ("sh", "-c", "echo {a}{b} >>ran")
    assert give("a,b 1,2", "--csv", command=command) == "12"
    assert give("note;B;a x;2;1 y;1;2", "--csv", command=command) == "21"


@pytest.mark.parametrize(("options", "env"), [(["-c"], {}), ([], {"NQDONEDIR": "done"})])
def test_a_success_counts_wherever_its_log_went_until_it_is_cleaned(options, env):
    give("a", *options, env=env)
    assert give("a b") == "b"
    nq("--clean")
    assert give("a") == "a"


def test_lines_that_wait_or_run_are_passed_over_and_cancelled_ones_are_rerun():
    nq("--pause")
    first, _ = nq("--each", *NOTING, input="a\nb\n").split()
    nq("-k", first)
    assert len(nq("--each", "--skip-done", *NOTING, input="a\nb\n").split()) == 1
    nq("--resume")
    assert (status(), sorted(Path("ran").read_text().split())) == (0, ["a", "b"])


def test_a_chain_goes_on_from_the_line_that_failed():
    assert give("a bad c", "--if-ok") == "a bad"
    assert (give("a bad c", "--if-ok", env={"TOKEN": "mended"}), status()) == ("bad c", 0)


def test_calls_at_once_queue_no_line_twice(spawn):
    nq("--pause")
    line = ("nq", "--each", "--skip-done", "true")
    calls = [spawn(*line, stdin=subprocess.PIPE) for _ in range(3)]
    for start in range(0, 300, 100):
        for call in calls:
            call.stdin.write("".join(f"{n}\n" for n in range(start, start + 100)).encode())
            call.stdin.flush()
        wait_until(lambda start=start: len(states()) >= start + 100)
    assert [finish(call).returncode for call in calls] == [0] * 3
    assert Counter(row["command"][1] for row in rows()) == Counter(map(str, range(300)))
    nq("-k", "--all")


def test_a_sweep_that_is_killed_half_way_ends_with_one_success_for_each_row(spawn):
    script = f"[ {{n}} -le 3 ] || {{ : >up; {await_file('go')}; }}; echo {{n}} >>ran"
    line = ("nq", "-q", "--each", "--skip-done", "--csv", "sh", "-c", script)
    submitter = spawn(*line, stdin=subprocess.PIPE)
    submitter.stdin.write(f"n\n{seq(6)}".encode())
    submitter.stdin.flush()
    wait_for_file("up")
    for pid in holders_of([str(Path("q").resolve())]):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    nq("-w")
    assert states() == ["done"] * 3 + ["lost"] * 3

    touch("go")
    run(*line, input=f"n\n{seq(8)}")
    assert (status(), Path("ran").read_text()) == (0, seq(8))


def test_the_lines_of_a_queue_of_format_3_are_known():
    with tarfile.open(CHECKOUT / "tests/data/nq-format-3.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            Path(member.name).parent.mkdir(parents=True, exist_ok=True)
            Path(member.name).write_bytes(archive.extractfile(member).read())
    os.rename(next(Path().glob("*/.nq")).parent, "q")
    (directory,) = {row["directory"] for row in rows()}
    for record in Path("q/.nq").glob(",*"):
        old, new = (f"directory={each}\n".encode() for each in (directory, os.getcwd()))
        record.write_bytes(record.read_bytes().replace(old, new))
    (new_id,) = nq("--each", "--skip-done", "test", "-e", input="/\n/no such file\n").split()
    assert new_id in [row["rerun"] for row in rows()]
    nq("-k", "--all")


def test_a_terminal_hears_how_many_lines_were_passed_over():
    give("a b")
    said = on_a_terminal("-q", "--each", "--skip-done", *NOTING, lines="a\nb\nc\n")
    assert said.startswith("nq: passed over 2 lines")
    nq("-w")


@pytest.mark.parametrize("arguments", [["true"], ["--each", "true"]])
def test_a_terminal_hears_that_the_queue_is_paused(arguments):
    assert on_a_terminal(*arguments, lines="a\n") == ""
    nq("--pause")
    assert "paused" in on_a_terminal(*arguments, lines="a\n")
    nq("-k", "--all")


@pytest.mark.parametrize("directory", [".", "q"])
@pytest.mark.parametrize("lister", ["find .", "find $PWD", "find . -type f -printf '%P\\n'"])
def test_the_queues_own_files_are_passed_over(directory, lister):
    sh("mkdir -p here/other; cd here; : >mine; : >other/,19b5e0c41a2.77; mkdir other/.nq")
    env = {"NQDIR": directory, "NQFAILDIR": "failed"}
    listing = f"nq -q true; nq -q false; nq -w; nq --pause; {lister} >../list"
    result = sh(
        f"cd here; {listing}; nq -q --each echo <../list; nq -l --json; nq -k --all", env=env
    )
    queued = {os.path.basename(row["command"][-1]) for row in json.loads(result.stdout)[2:]}
    assert queued - {".", "here", "q", "failed", "other", ".nq"} == {"mine", ",19b5e0c41a2.77"}

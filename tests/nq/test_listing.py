"""nq -l, as a table and as JSON."""

import fcntl
import os
import shutil
from contextlib import closing
from datetime import datetime
from pathlib import Path

from tests.support.helpers import run
from tests.support.nq_jobs import nq, rows
from tests.support.terminal import INTERACTIVE_BASH, Terminal


def test_logs_of_the_first_release_are_listed():
    shutil.copytree(Path(__file__).parents[1] / "data/nq-logs", "old")
    listed = rows("--dir", "old")
    assert [(row["state"], row["status"], row["command"]) for row in listed] == [
        ("done", 0, ["echo", "it's", ""]),
        ("failed", 3, ["sh", "-c", "echo one\nexit 3"]),
        ("killed", 143, ["sleep", "60"]),
        ("failed", 125, ["make"]),
        ("lost", None, ["make", "all"]),
    ]
    assert listed[0]["id"] == ",18bcfe56800.101"
    assert datetime.fromisoformat(listed[0]["queued"]).timestamp() == 1_700_000_000
    assert [bool(row["ended"]) for row in listed] == [True] * 4 + [False]


def test_the_table_fits_the_terminal_and_cannot_steer_it():
    job = nq("true", "\x1b[2J\n\udcff", "x" * 200)
    nq("-w")
    with closing(Terminal(*INTERACTIVE_BASH)) as terminal:
        terminal.prompt()
        terminal.type("nq -l")
        terminal.expect("COMMAND\r\n")
        line = terminal.expect("\r\n")
        assert terminal.expect("\r\n") == "1 done"
    assert line.split()[:3] == [job, "done", "0"]
    assert line.isprintable()
    assert r"\x1b[2J\n\xff" in line
    assert len(line) == 80
    assert "x" * 200 in run("nq", "-l").stdout


def write_log(number, status=None, **notes):
    """A log that was last written 90 seconds after the start that the tests give it."""
    log = Path(f",18bcfe56800.{number}")
    log.write_text(
        "exec nq make\n\n" + ("" if status is None else f"\n[exited with status {status}.]\n")
    )
    os.utime(log, (1_700_000_100, 1_700_000_100))
    for subject, text in notes.items():
        Path(f".{log}.{subject}").write_text(text)
    return log


def test_notes_give_the_time_the_directory_and_the_rerun():
    write_log(1, 2, started="1700000010000", directory="/src", rerun=",18bcfe56800.2")
    write_log(2, 3, started="soon")
    first, second = rows()
    assert datetime.fromisoformat(first["started"]).timestamp() == 1_700_000_010
    assert (first["seconds"], first["directory"], first["rerun"]) == (90, "/src", second["id"])
    assert [second[key] for key in ("started", "seconds", "directory", "rerun")] == [None] * 4
    result = run("nq", "-l")
    table = [line.split() for line in result.stdout.splitlines()[1:]]
    assert [(row[1], row[5]) for row in table] == [("rerun", "1m30s"), ("failed", "-")]
    assert result.stderr == "nq: 1 failed, 1 rerun\n"
    assert rows("--state", "failed") == [second]
    assert rows("--state", "done, Rerun", "--state", "failed") == [first, second]


def test_the_closing_line_has_the_controls_and_the_time_left():
    with write_log(2).open() as one, write_log(3).open() as other:
        fcntl.flock(one, fcntl.LOCK_EX)
        fcntl.flock(other, fcntl.LOCK_EX)
        assert run("nq", "-l").stderr == "nq: 2 queued; time left unknown\n"
        write_log(1, 0, started="1700000010000")
        assert run("nq", "-l").stderr == "nq: 2 queued, 1 done; about 3m0s left\n"
        Path(".nq-paused").write_text("1")
        Path(".nq-jobs").write_text("2")
        assert run("nq", "-l").stderr.endswith("; paused; 2 at a time; about 1m30s left\n")

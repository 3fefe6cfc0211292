"""nq -l, as a table and as JSON."""

import shutil
from contextlib import closing
from datetime import datetime
from pathlib import Path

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
    assert line.split()[:3] == [job, "done", "0"]
    assert line.isprintable()
    assert r"\x1b[2J\n\xff" in line
    assert len(line) == 80
    assert "x" * 200 in nq("-l")

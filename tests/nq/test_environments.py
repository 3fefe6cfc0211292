"""Each queue has its own stored environments, and --clean deletes those that it does not need."""

import os
import shutil
from pathlib import Path

from tests.support.helpers import touch
from tests.support.nq_jobs import nq

JOB = "sh", "-c", 'test -e fixed && echo "$SECRET" >>seen'


def secrets():
    files = Path(os.environ["XDG_STATE_HOME"], "nq").iterdir()
    entries = (entry for file in files for entry in file.read_bytes().split(b"\0"))
    return sorted(entry[7:].decode() for entry in entries if entry.startswith(b"SECRET="))


def run_in(queue, secret, *command):
    nq("--dir", queue, *command, env={"SECRET": secret})
    nq("--dir", queue, "-w")


def test_clean_keeps_only_what_failed_or_unfinished_jobs_need():
    run_in("q", "done", "true")
    run_in("q", "failed", "false")
    nq("--dir", "q", "--pause")
    nq("--dir", "q", "--each", "true", input="a\n", env={"SECRET": "waiting"})
    nq("--dir", "q", "--clean", "-q")
    assert secrets() == ["failed", "waiting"]
    nq("--dir", "q", "-k", "--all")
    nq("--dir", "q", "--clean", "--all", "-q")
    assert secrets() == []


def test_clean_leaves_the_same_environment_of_another_queue():
    for queue in "one", "two":
        run_in(queue, "same", *JOB)
    nq("--dir", "one", "--clean", "--all", "-q")
    assert secrets() == ["same"]


def test_a_moved_queue_finds_and_cleans_its_environments():
    run_in("old", "moved", *JOB)
    os.rename("old", "new")
    touch("fixed")
    nq("--dir", "new", "-w", nq("--dir", "new", "--rerun", "--failed"))
    nq("--dir", "new", "--clean")
    assert (Path("seen").read_text(), secrets()) == ("moved\n", [])


def test_a_copy_finds_the_environments_and_leaves_them_to_the_original():
    run_in("original", "copied", *JOB)
    shutil.copytree("original", "copy")
    touch("fixed")
    for queue in "copy", "original":
        nq("--dir", queue, "-w", nq("--dir", queue, "--rerun", "--failed"))
        nq("--dir", queue, "--clean")
    assert (Path("seen").read_text(), secrets()) == ("copied\n" * 2, [])


def test_a_file_that_queues_of_release_2_share_is_loaded_and_left():
    run_in("q", "shared", *JOB)
    (own,) = Path(os.environ["XDG_STATE_HOME"], "nq").glob("*.*")
    own.rename(own.with_suffix(""))
    (record,) = Path("q/.nq").glob(",*")
    record.write_bytes(record.read_bytes().replace(own.name.encode(), own.stem.encode()))
    touch("fixed")
    nq("--dir", "q", "-w", nq("--dir", "q", "--rerun", "--failed"))
    nq("--dir", "q", "--clean")
    assert (Path("seen").read_text(), secrets()) == ("shared\n", ["shared"])

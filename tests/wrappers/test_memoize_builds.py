"""memoize for a build step: its program, its dependencies, and what it generates."""

import io
import json
import os
import shutil
import signal
import tarfile
import time
from pathlib import Path

import pytest

from tests.support.helpers import (
    assert_complaint,
    await_file,
    finish,
    outcome,
    run,
    sh,
    times_run,
    touch,
    wait_for_file,
)

BUILD = """echo >>runs; mkdir -p out/bin out/locked; echo program >out/bin/x; chmod 750 out/bin/x
ln -sfn bin/x out/link; ln -f out/bin/x out/twin; : >out/locked/$(printf 'caf\\351'); echo built"""
BUILDING = ("memoize", "-d", "cache", "--generates", "out", "sh", "-c", BUILD)


def write_script(path, word):
    Path(path).write_text(f"#!/bin/sh\necho >>runs; echo {word}\n")
    Path(path).chmod(0o755)


@pytest.mark.parametrize(
    "command",
    [
        "./s",
        "s",
        "sh s",
        "bash -eo pipefail s",
        "prefix -p '' -d '' --color never retry -n 3 ./s",
        "timeout 1h env A=b sh ./s",
    ],
)
def test_a_script_goes_by_its_content(command):
    line = f"PATH=$PWD:$PATH; memoize {command}"
    write_script("s", "first")
    assert sh(line).stdout == "first\n"
    os.unlink("s")
    write_script("s", "first")
    assert (sh(line).stdout, times_run()) == ("first\n", 1)
    write_script("s", "other")
    assert sh(line).stdout == "other\n"


def test_a_binary_goes_by_its_size_and_mtime():
    def is_hit():
        return run("memoize", "-c", "./tool", "hi").returncode == 0

    shutil.copy2(shutil.which("echo"), "tool")
    run("memoize", "./tool", "hi")
    os.unlink("tool")
    shutil.copy2(shutil.which("echo"), "tool")
    assert is_hit()
    os.utime("tool")
    assert not is_hit()


def test_a_script_that_is_gone_keeps_nothing_green():
    write_script("s", "passed")
    run("memoize", "./s")
    os.unlink("s")
    assert run("memoize", "./s").returncode == 127


@pytest.mark.parametrize("command", ["cat ./s", "retry cat ./s", "sh -c 'cat $0' ./s"])
def test_a_data_file_is_no_program(command):
    write_script("s", "first")
    sh(f"memoize {command}")
    write_script("s", "other")
    assert "first" in sh(f"memoize {command}").stdout


@pytest.mark.parametrize("dependency", ["--hash src", "--dep src", "--hash 'src/**'"])
def test_the_caches_of_pythons_tools_do_not_count(dependency):
    os.makedirs("src/a")
    check = "echo >>runs; cd src; for d in __pycache__ a/.mypy_cache; do mkdir $d; : >$d/x; done"
    for _ in range(2):
        assert outcome(sh(f'memoize -e {dependency} sh -c "$1"', check)) == (0, "", "")
    assert times_run() == 1


@pytest.mark.parametrize("path", ["src/__pycache__", "src/.git", "src/.venv"])
def test_one_that_is_named_counts_and_so_do_other_directories(path):
    os.makedirs(path)
    named = path if "pycache" in path else "src"
    for text in "ab":
        Path(path, "x").write_text(text)
        assert run("memoize", "--hash", named, "cat", f"{path}/x").stdout == text


@pytest.mark.parametrize("options", ["--hash scr", "--dep src --dep scr", "--hash 'scr/*'"])
def test_nothing_is_cached_under_a_dependency_that_names_nothing(options):
    os.mkdir("src")
    for _ in range(2):
        result = sh(f"memoize {options} sh -c 'echo >>runs; echo green'")
        assert_complaint(result, "memoize", "not cached: no such dependency: 'scr", 0)
    assert times_run() == 2


def test_an_optional_file_is_written_as_a_pattern():
    os.mkdir("src")
    line = "memoize --hash src --hash '.en[v]' sh -c 'echo >>runs; echo green'"
    assert outcome(sh(f"{line}; {line}; : >.env; {line}")) == (0, "green\n" * 3, "")
    assert times_run() == 2


def test_a_waiter_is_not_served_an_entry_that_expired_long_ago(spawn):
    """The waiter cannot use the entry at first, as its stdin is an idle pipe. Then that ends."""
    script = (
        f"[ -e old ] || exec echo old; [ -e up ] && exec echo new; : >up; {await_file('go')}; false"
    )
    command = ("memoize", "-v", "-d", "cache", "sh", "-c", script)
    run(*command)
    touch("old")
    (entry,) = Path("cache").glob("[!.]*")
    os.utime(entry, (0, time.time() - 30 * 86400))
    failing = spawn(*command)
    wait_for_file("up")
    reader, writer = os.pipe()
    waiter = spawn(*command, stdin=reader)
    assert b"waiting for another run" in waiter.stderr.readline()
    os.close(writer)
    os.close(reader)
    touch("go")
    assert (finish(failing).returncode, finish(waiter).stdout) == (1, "new\n")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("true", "the output is empty"),
        ("false", "the command failed with status 1"),
        ("nonesuch", "the command could not start"),
        ("--cache-failure 1h sh -c 'kill $$'", "the command was stopped by a signal"),
        ("yes | head -1", "the output is not whole"),
        ("sh -c 'echo a; memoize -C'", "the entry was forgotten during the run"),
        ("-d /proc/none echo a", "the entry cannot be written"),
    ],
)
def test_verbose_gives_the_reason_why_a_run_is_not_cached(line, reason):
    assert f"memoize: not cached: {reason}" in sh(f"memoize -v {line}").stderr


def test_a_hit_restores_contents_modes_and_links_with_one_new_mtime():
    sh('memoize -d cache --generates out sh -c "$1; chmod 555 out/locked"', BUILD)
    before = sh("find out -printf '%p %y %m %s %n %l\\n' | sort").stdout
    sh("chmod -R u+w out; rm -r out; : >source")
    result = sh('memoize -d cache --generates ./out/ sh -c "$1; chmod 555 out/locked"', BUILD)
    assert (outcome(result), times_run()) == ((0, "built\n", ""), 1)
    assert sh("find out -printf '%p %y %m %s %n %l\\n' | sort").stdout == before
    (mtime,) = {path.lstat().st_mtime_ns for path in [Path("out"), *Path("out").rglob("*")]}
    assert mtime >= Path("source").stat().st_mtime_ns


def test_a_hit_mends_what_is_spoilt_deletes_nothing_and_follows_no_link():
    run(*BUILDING)
    sh("mkdir elsewhere; echo mine | tee elsewhere/x out/extra; rm -r out/bin out/twin")
    sh("ln -s ../elsewhere out/bin; ln -s ../elsewhere/x out/twin")
    assert (outcome(run(*BUILDING)), times_run()) == ((0, "built\n", ""), 1)
    assert sh("cat out/bin/x out/twin out/extra elsewhere/x").stdout.split() == [
        *["program"] * 2,
        *["mine"] * 2,
    ]


def test_a_directory_in_a_files_place_is_kept_and_the_command_runs():
    run(*BUILDING)
    sh("rm out/twin; mkdir out/twin; : >out/twin/mine")
    assert_complaint(run(*BUILDING), "memoize", "cannot restore", 0)
    assert (times_run(), Path("out/twin/mine").exists()) == (2, True)


def replace_archive(members):
    """Each member is a name, a type and a link's target."""
    (details,) = Path("cache").glob(".*.about")
    head, _, rest = details.read_bytes().partition(b"\n")
    numbers, packed = head.split(), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    head = b" ".join([*numbers[:7], b"%d %d" % (len(packed.getvalue()), len(members))])
    details.write_bytes(head + b"\n" + rest[: int(numbers[2])] + packed.getvalue())


FILE, TREE = (tarfile.REGTYPE, ""), (tarfile.DIRTYPE, "")


@pytest.mark.parametrize(
    "members",
    [
        [("0", *TREE), ("0/../victim", *FILE)],
        [("0", *TREE), ("0/..", *TREE), ("0/../victim", *FILE)],
        [("victim", *FILE)],
        [("0", *TREE), ("0/up", tarfile.SYMTYPE, ".."), ("0/up/victim", *FILE)],
        [("0", *TREE), ("0/a", *TREE), ("0/a", tarfile.SYMTYPE, ".."), ("0/a/victim", *FILE)],
        [("0", *TREE), ("0/a", tarfile.LNKTYPE, "victim"), ("0/a", *FILE)],
        [("0", *TREE), ("0/a", tarfile.FIFOTYPE, "")],
    ],
)
def test_no_entry_writes_outside_the_named_paths(members):
    run(*BUILDING)
    Path("victim").write_text("mine")
    replace_archive(members)
    assert_complaint(run("memoize", "-c", *BUILDING[1:]), "memoize", "cannot restore")
    assert (Path("victim").read_text(), Path("victim").stat().st_nlink) == ("mine", 1)


def test_a_damaged_archive_is_a_miss_that_the_run_mends():
    run(*BUILDING)
    (details,) = Path("cache").glob(".*.about")
    details.write_bytes(details.read_bytes().replace(b"0/link", b"0/lost"))
    assert_complaint(run(*BUILDING), "memoize", "cannot restore", 0)
    assert (outcome(run(*BUILDING)), times_run()) == ((0, "built\n", ""), 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_restore_leaves_no_half_file(spawn, number):
    build = "mkdir out; for n in $(seq 8); do head -c 8M /dev/zero >out/$n; done"
    command = ("memoize", "-d", "cache", "--generates", "out", "sh", "-c", build)
    run(*command)
    shutil.rmtree("out")
    restoring = spawn(*command)
    wait_for_file("out/1")
    restoring.send_signal(number)
    finish(restoring)
    assert {path.stat().st_size for path in Path("out").iterdir()} == {8 * 2**20}


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [
        (": >a; : >b; false", 1, None),
        (": >a", 0, "the command did not make 'b'"),
        (": >a; mkfifo b", 0, "is no file, directory or link"),
    ],
)
def test_a_run_that_fails_or_leaves_a_path_out_stores_nothing(script, status, reason):
    result = run("memoize", "-d", "cache", "--generates=a", "--generates=b", "sh", "-c", script)
    assert (result.returncode, os.listdir("cache")) == (status, [])
    assert reason in result.stderr if reason else not result.stderr


def test_a_link_that_the_command_only_writes_through_is_not_its_result():
    sh("mkdir scratch; ln -s scratch out")
    assert_complaint(run("memoize", "--generates", "out", "touch", "out/x"), "memoize", "a link", 0)


@pytest.mark.parametrize(
    ("options", "overlap"),
    [
        ("--generates .", "the working directory"),
        ("--generates ..", "the working directory"),
        ("--generates src --hash src", "the dependency 'src'"),
        ("--generates src --dep link/a", "the dependency 'link/a'"),
        ("--generates src/ --hash 'src/**/*.c'", "the dependency 'src/**/*.c'"),
        ("--generates src -d src/cache", "the cache"),
        ("--generates cache/out -d cache", "inside the cache"),
        ("--generates out --refresh-after 1h", "mutually exclusive"),
    ],
)
def test_a_path_whose_restoring_could_undo_an_edit_is_refused(options, overlap):
    result = sh(f"mkdir src; : >src/a; ln -s src link; memoize {options} touch ran")
    assert_complaint(result, "memoize", overlap)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("dependency", ["--hash .", "--dep .", "--hash '**'", "--hash '**/*.c'"])
def test_generated_paths_are_no_dependency(dependency):
    sh("mkdir project; cd project; echo 1 >a.c; ln -s build/out/b.c latest")
    build = "echo >>../runs; mkdir -p build/out; cp a.c build/out/b.c"
    line = f"memoize {dependency} --generates build/out sh -c '{build}'"
    result = sh(f"cd project; {line}; {line}; rm -r build; {line}; cat latest")
    assert (outcome(result), times_run()) == ((0, "1\n", ""), 1)
    assert sh(f"cd project; echo 2 >a.c; {line}; cat latest").stdout == "2\n"


def test_generated_paths_count_in_the_size_of_the_cache():
    run("memoize", "-d", "cache", "--generates", "f", "sh", "-c", "head -c 1M /dev/zero >f")
    (entry,) = json.loads(run("memoize", "-d", "cache", "--list", "--json").stdout)
    assert entry["bytes"] > 2**20
    run("memoize", "-d", "cache", "--max-size", "512K")
    assert os.listdir("cache") == []

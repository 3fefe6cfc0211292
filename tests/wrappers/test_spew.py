import fcntl
import os
import signal
from pathlib import Path

import pytest

from tests.support.helpers import (
    assert_complaint,
    await_file,
    blocks,
    digest,
    finish,
    outcome,
    run,
    seq,
    sh,
    touch,
    wait_for_file,
    wait_until,
)


@pytest.mark.parametrize("destination", ["| cat >out", ">out", ">>out"])
def test_parallel_blocks_stay_whole(destination):
    sh(f"seq 6 | xargs -P0 -I@ spew sh -c 'yes @ | head -n 100000' {destination}")
    assert blocks(Path("out").read_text().splitlines()) == [(worker, 100000) for worker in "123456"]


def test_stderr_on_the_same_pipe_tears_no_block():
    worker = "yes @ | head -n 50000; yes @ | head -n 50000 >&2"
    result = sh('seq 4 | xargs -P0 -I@ spew sh -c "$1" 2>&1', worker)
    assert blocks(result.stdout.splitlines()) == [(worker, 100000) for worker in "1234"]


def test_commands_run_side_by_side():
    result = sh(
        'spew sh -c "$1" & spew sh -c "$2"; wait',
        f"echo a; touch a; {await_file('b')}; echo a",
        f"echo b; touch b; {await_file('a')}; echo b",
    )
    assert blocks(result.stdout.splitlines()) == [("a", 2), ("b", 2)]


def test_writer_to_another_pipe_does_not_wait(spawn):
    stuck = spawn("spew", "seq", "200000")
    assert os.read(stuck.stdout.fileno(), 2) == b"1\n"
    assert outcome(run("spew", "echo", "hi")) == (0, "hi\n", "")
    assert finish(stuck).returncode == 0


def test_block_waits_for_a_record_lock_on_the_destination(spawn):
    with open("out", "ab", buffering=0) as out:
        fcntl.lockf(out, fcntl.LOCK_EX)
        spew = spawn("spew", "echo", "second", stdout=out)
        inode = f":{os.fstat(out.fileno()).st_ino} "
        locks = Path("/proc/locks")
        wait_until(lambda: any("->" in x and inode in x for x in locks.read_text().splitlines()))
        out.write(b"first\n")
    assert finish(spew).returncode == 0
    assert Path("out").read_text() == "first\nsecond\n"


def test_flock_on_the_destination_is_no_obstacle():
    with open("out", "w") as holder, open("out", "a") as out:
        fcntl.flock(holder, fcntl.LOCK_EX)
        assert run("spew", "echo", "hi", stdout=out).returncode == 0
    assert Path("out").read_text() == "hi\n"


def test_block_is_emitted_after_a_forwarded_signal(spawn):
    spew = spawn("spew", "sh", "-c", "echo partial; : >ready; exec sleep 600")
    wait_for_file("ready")
    spew.send_signal(signal.SIGTERM)
    assert outcome(finish(spew)) == (143, "partial\n", "")


def test_spool_leaves_no_name_on_disk(spawn):
    script = f"head -c 40000000 /dev/zero; touch ready; {await_file('go')}"
    spew = spawn("spew", "sh", "-c", script)
    wait_for_file("ready")
    assert os.listdir(os.environ["TMPDIR"]) == []
    touch("go")
    assert len(finish(spew).stdout) == 40000000


def test_spool_that_cannot_grow_loses_no_output():
    result = sh("ulimit -f 64; spew seq 2500000")
    assert_complaint(result, "spew")
    assert digest(result.stdout) == digest(seq(2500000))

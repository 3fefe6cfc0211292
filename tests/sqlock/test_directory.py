"""What is particular to sqlock's file:// locks."""

import os
import shutil
import tempfile
import traceback
from pathlib import Path

import pytest

from runutils.sqlock.directory import Directory
from tests.support.helpers import finish, outcome, touch, wait_for_file, wait_until
from tests.support.nq_jobs import held
from tests.support.sqlock_holders import Holder, start_waiter


def test_a_waiter_sleeps_in_the_kernel(spawn):
    sqlock = "sqlock", "-u", f"file://{Path.cwd()}/locks", "-l", "job", "--hold", "0", "-w"
    holder = spawn(*sqlock, *held())
    wait_for_file("go.ready")
    waiter = spawn(*sqlock, "echo", "ran")
    (lock,) = Path("locks").glob("?" * 64)
    inode = f":{lock.stat().st_ino} "

    def is_awaited():
        lines = Path("/proc/locks").read_text().splitlines()
        return any("->" in line and inode in line for line in lines)

    wait_until(is_awaited)
    touch("go")
    assert outcome(finish(holder)) == (0, "", "")
    assert outcome(finish(waiter)) == (0, "ran\n", "")


def test_a_waiter_survives_the_removal_of_its_directory(spawn):
    locks = Path("above/locks")
    os.environ["SQLOCK_URL"] = f"file://{locks.absolute()}"
    locks.mkdir(parents=True)
    locks.chmod(0o1777)
    modes = [path.stat().st_mode for path in (locks, locks.parent)]
    holder = Holder(spawn, "-g1m", first="trap 'sleep .5; : >cleaned; exit' TERM")
    waiter = start_waiter(spawn, "test", "-e", "cleaned")
    (lock,) = locks.glob("?" * 64)
    inode = f":{lock.stat().st_ino} "
    wait_until(lambda: Path("/proc/locks").read_text().count(inode) == 2)
    shutil.rmtree(locks.parent)
    holder.assert_lost()
    assert finish(waiter).returncode == 0
    assert [path.stat().st_mode for path in (locks, locks.parent)] == modes


def as_user(uid, directory, work):
    """In a fork, as other users may be unable to read this checkout. Return its truth."""
    if (pid := os.fork()) == 0:
        try:
            backend = Directory("a" * 64, directory)
            os.setgroups([4000])
            os.setgid(uid)
            os.setuid(uid)
            os.umask(0o077)
            os._exit(0 if backend.acquire(False) and work(backend) else 1)
        finally:
            traceback.print_exc()
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs several users")
@pytest.mark.parametrize("mode", [0o1777, 0o777, 0o770, 0o3770], ids=oct)
def test_users_share_a_directory(mode):
    def succeed(backend):
        backend.start_run()
        backend.claim(os.geteuid())
        backend.record_run(is_early=False)
        return Path(directory, f"{'a' * 64}.holder").read_text().endswith(f"(pid {os.geteuid()})")

    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chown(directory, 0, 4000)
        Path(directory).chmod(mode)
        # Nobody releases, so each leaves its files behind.
        assert as_user(4001, directory, succeed)
        (record,) = Path(directory).glob("*.succeeded")
        os.utime(record, (1, 1))
        assert as_user(4001, directory, lambda backend: backend.start_run() > 86400)
        assert as_user(4002, directory, succeed)
        assert as_user(4003, directory, lambda backend: backend.start_run() < 86400)
        Path(directory, "a" * 64).chmod(0o644)
        assert as_user(4002, directory, lambda backend: backend.is_held())

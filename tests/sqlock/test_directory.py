"""What is particular to sqlock's file:// locks."""

from pathlib import Path

from tests.support.helpers import finish, outcome, touch, wait_for_file, wait_until
from tests.support.nq_jobs import held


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

"""State that is shared with cron, root and cleaners, or removed while it is in use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import (
    await_file,
    finish,
    need,
    outcome,
    run,
    sh,
    touch,
    wait_for_file,
    wait_until,
)

HOLD = ("sh", "-c", f": >up; {await_file('go')}; : >over; echo held")
USER = 54321
# Runs in a mount namespace with a /tmp and a /run of its own. `user` keeps only the right to read
# the installation, which may be in a private home.
PRELUDE = f"""
set -e
for dir in /tmp /run; do
    mkdir -p "$PWD/new$dir"
done
for path in "$@"; do
    case $path in /tmp/*) mkdir -p "new$path"; mount --bind "$path" "new$path" ;; esac
done
chmod 1777 new/tmp
mount -c --bind new/run /run
mount -c --rbind new/tmp /tmp
mkdir -m 777 /tmp/cwd; cd /tmp/cwd
mkdir -p /run/user; install -d -m 700 -o {USER} /run/user/{USER} home
unset XDG_RUNTIME_DIR TMPDIR
user() {{
    setpriv --reuid {USER} --regid {USER} --clear-groups \
        --inh-caps +dac_read_search --ambient-caps +dac_read_search "$@"
}}
cron() {{ user "$@"; }}
login() {{ user env XDG_RUNTIME_DIR=/run/user/{USER} "$@"; }}
await() {{ until "$@"; do sleep 0.02; done; }}
hold=': >up$0; until [ -e go ]; do sleep 0.02; done; : >over'
key=$(printf k | sha256sum | cut -c-64)
set +e
"""


def in_namespace(script):
    if os.geteuid() != 0 or run(need("unshare"), "-m", "true").returncode:
        pytest.skip("needs root and mount namespaces")
    need("setpriv")
    kept = (str(Path(__file__).parents[2]), sys.prefix, sys.base_prefix)
    result = run("unshare", "-m", "bash", "-c", PRELUDE + script, "bash", *kept)
    assert result.stderr == ""
    return result.stdout.split()


@pytest.mark.parametrize(("first", "second"), [("cron", "login"), ("login", "cron")])
def test_cron_and_a_login_shell_exclude_each_other(first, second):
    assert in_namespace(f"""
        {first} once -l k sh -c "$hold" 1 & await test -e up1
        {second} once -f -l k true 2>&1 | grep -c 'by pid'
        {second} once -s --stuck 1ms -l k true 2>&1 | grep -c stuck
        {second} once -v -l k test -e over 2>log & waiter=$!
        await grep -qs waiting log; : >go; wait $waiter; echo $?; wait
        {first} once -t 30 -l k env -u XDG_RUNTIME_DIR once -l k true 2>&1 | grep -c ancestor
        login once -l k once -t 30 -l k true 2>&1 | grep -c ancestor
    """) == ["1", "1", "0", "1", "1"]


@pytest.mark.parametrize("place", [f"/run/user/{USER}/once", f"/tmp/once-{USER}"])
def test_a_holder_of_one_place_excludes_a_login_shell(place):
    assert in_namespace(f"""
        user once -d {place} -l k sh -c "$hold" 1 & await test -e up1
        login once -s -E 9 -l k true; echo $?
        login once -v -l k test -e over 2>log & waiter=$!
        await grep -qs waiting log; : >go; wait $waiter; echo $?; wait
    """) == ["9", "0"]


def test_jobs_are_counted_across_cron_and_login_shells():
    assert in_namespace("""
        cron once -j2 -l k sh -c "$hold" 1 & await test -e up1
        login once -j2 -l k sh -c "$hold" 2 & await test -e up2
        for who in cron login; do $who once -s -E 9 -j2 -l k true; echo $?; done
        for who in cron login cron login; do $who once -j2 -l k ls over & done
        : >go; wait
    """) == ["9", "9", *["over"] * 4]


def test_both_locks_outlast_a_killed_once():
    assert in_namespace(f"""
        closing='for fd in $(seq 3 30); do eval "exec $fd>&-"; done; echo $PPID >pid'
        (login once -l k bash -c "$closing; $hold" 1; :) 2>/dev/null & await test -e up1
        kill -9 $(cat pid); wait
        for place in /run/user/{USER}/once /tmp/once-{USER}; do
            user once -s -E 9 -d $place -l k true; echo $?
        done
        : >go; login once -l k ls over
    """) == ["9", "9", "over"]


def test_lock_and_waiter_outlast_a_logout():
    assert in_namespace(f"""
        login once -l k sh -c "$hold" 1 & await test -e up1
        login once -v -l k test -e over 2>log & waiter=$!
        await grep -qs waiting log; rm -r /run/user/{USER}
        login once -s -E 9 -l k true; echo $?
        : >go; wait $waiter; echo $?; wait
    """) == ["9", "0"]


@pytest.mark.parametrize("tool", ["once", "ratelimit", "memoize"])
def test_another_users_runtime_directory_is_left_alone(tool):
    assert in_namespace(f"""
        XDG_RUNTIME_DIR=/run/user/{USER} {tool} echo ran
        XDG_RUNTIME_DIR=/run/user/7 {tool} true
        find /run/user -mindepth 1; ls -d /tmp/{tool}-0
    """) == ["ran", f"/run/user/{USER}", f"/tmp/{tool}-0"]


@pytest.mark.parametrize("directory", ["home", "home/new/below"])
@pytest.mark.parametrize("tool", ["once", "ratelimit -i 0", "memoize -t 0"])
def test_root_does_not_lock_the_owner_out(tool, directory):
    assert in_namespace(f"""
        (umask 077; {tool} -d {directory} -l k echo root)
        find home ! -user {USER} ! -name '*.stdout' ! -name '*.about'
        find home -name '*.stdout' -user {USER}
        user {tool} -d {directory} -l k echo user
    """) == ["root", "user"]


def test_draft_that_root_left_does_not_lock_the_owner_out():
    assert in_namespace("""
        export MEMOIZE_FILENAME=n; : >home/.n.stdout.partial
        user memoize -d home echo ran; cat home/n.stdout
    """) == ["ran", "ran"]


def test_root_gives_away_nothing_that_a_link_leads_to():
    assert in_namespace("""
        : >secret; mkdir private; ln secret home/$key; ln secret home/$key.holder
        once -d home -l k true; ratelimit -i 0 -d home -l k true
        rm home/$key; ln -s ../private home/$key; memoize -d home -l k true
        stat -c %u:%s secret; stat -c %u private
    """) == ["0:0", "0"]


def start_waiter(spawn, tool, *argv):
    waiter = spawn(tool, "-v", "-d", "s", *argv)
    while b"waiting" not in (line := waiter.stderr.readline()):
        assert line
    return waiter


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_once_waiters_outlast_their_directory(spawn, jobs):
    holders = []
    for _ in range(int(jobs)):
        holders.append(spawn("once", "-d", "s", "-l", "k", "-j", jobs, *HOLD))
        wait_for_file("up")
        os.unlink("up")
    argv = ("-l", "k", "-j", jobs, "ls", "over")
    waiters = [start_waiter(spawn, "once", *argv) for _ in range(3)]
    wait_until(lambda: run("rm", "-rf", "s").returncode == 0)
    touch("go")
    assert [finish(each).returncode for each in holders + waiters] == [0] * (int(jobs) + 3)


def test_slot_of_a_removed_directory_stays_taken_for_waiters(spawn):
    options = ("-l", "k", "-j", "2")
    lasting = spawn("once", "-d", "s", *options, "sh", "-c", f": >first; {await_file('end')}")
    wait_for_file("first")
    brief = spawn("once", "-d", "s", *options, *HOLD)
    wait_for_file("up")
    alone = ("sh", "-c", "mkdir inside && sleep 0.3 && rmdir inside")
    waiters = [start_waiter(spawn, "once", *options, *alone) for _ in range(3)]
    wait_until(lambda: run("rm", "-rf", "s").returncode == 0)
    touch("go")
    assert [finish(each).returncode for each in (brief, *waiters)] == [0] * 4
    touch("end")
    finish(lasting)


def test_memoize_waiter_outlasts_its_directory(spawn):
    command = ("-l", "k", "sh", "-c", f"test -e up && exec ls over; {HOLD[2]}")
    holder = spawn("memoize", "-d", "s", *command)
    wait_for_file("up")
    waiter = start_waiter(spawn, "memoize", *command)
    shutil.rmtree("s")
    touch("go")
    assert outcome(finish(holder)) == (0, "held\n", "")
    assert finish(waiter).stdout == "over\n"


@pytest.mark.parametrize("tool", ["once", "ratelimit", "memoize"])
def test_directory_may_vanish_right_after_it_is_made(tool):
    code = f"""
import os, sys
from runutils.{tool}.main import main
mkdir, removals = os.mkdir, [1, 2, 3]
def vanishing(path, *args, **options):
    mkdir(path, *args, **options)
    if removals and removals.pop():
        os.rmdir(path, **options)
os.mkdir = vanishing
sys.argv[1:] = ["-d", "s", "echo", "ran"]
main()
"""
    assert outcome(run(sys.executable, "-c", code)) == (0, "ran\n", "")


@pytest.mark.parametrize("tool", [("once",), ("ratelimit", "-i", "30d"), ("memoize",)])
def test_tmpfiles_leaves_what_is_in_use(spawn, tmp_path, tool):
    cleaner = need("systemd-tmpfiles")
    holder = spawn(*tool, "-d", "aged/s", *HOLD)
    wait_for_file("up")
    in_use = sorted(Path("aged").rglob("*"))
    touch("aged/s/litter")
    rule = f"e {tmp_path}/aged - - - 0\n"
    assert run(cleaner, "--clean", "-", input=rule).returncode == 0
    assert sorted(Path("aged").rglob("*")) == in_use
    assert sh("flock -n aged/s true").returncode == 0  # As ratelimit and nq lock it.
    touch("go")
    assert finish(holder).returncode == 0


# flock as NFS has it.
ON_NFS = """
import errno, fcntl, os, stat, sys
from runutils.{tool}.main import main
flock = fcntl.flock
def on_nfs(descriptor, mode):
    read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    if mode & fcntl.LOCK_EX and read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    flock(descriptor, mode)
fcntl.flock = on_nfs
main()
"""


def on_nfs(tool, *argv):
    return run(sys.executable, "-c", ON_NFS.format(tool=tool), "-d", "s", *argv)


def test_once_queues_on_nfs(spawn):
    holder = spawn(*("once", "-d", "s", "-l", "k", "-j2") * 2, *HOLD)
    wait_for_file("up")
    assert on_nfs("once", "-l", "k", "-j2", "-t", "300ms", "true").returncode == 124
    touch("go")
    finish(holder)


def test_ratelimit_queues_on_nfs():
    subprocess.run(["ratelimit", "-d", "s", "true"], check=True)
    assert on_nfs("ratelimit", "-i", "1h", "-t", "300ms", "true").returncode == 124


def test_memoize_sweeps_on_nfs():
    os.mkdir("s")
    touch("s/.x.stdout.partial")
    assert outcome(on_nfs("memoize", "-C")) == (0, "", "")
    assert os.listdir("s") == []

"""However a wrapper ends, its command does not run on unwatched, and no lock is freed over it."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from runutils.common.system import proc
from tests.support.commands import WRAPPERS, plain_options
from tests.support.helpers import (
    await_file,
    finish,
    need,
    outcome,
    run,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.lq_server import Server
from tests.support.sqlock_holders import children_of, read_pid
from tests.support.terminal import is_gone

LOCKS = ["once", "sqlock"]
STACKS = ["once retry prefix", "prefix sqlock spew", "spew once", "sqlock once watchdog"]
BACKGROUND = ("sh", "-c", "sleep 600 & echo $! >pid; wait")
CLOSES_ALL = "import os, sys; os.closerange(3, 999); os.execvp('sh', ['sh', '-c', sys.argv[1]])"
CLEANS_UP = (
    f"(trap ': >cleaning; {await_file('go')}; exit' TERM HUP; : >up; {await_file('never')}) & wait"
)


@pytest.fixture(autouse=True)
def lock_directory(isolation):
    os.environ["SQLOCK_URL"] = f"file://{os.getcwd()}/locks"


def stack(names):
    return [
        word
        for name in names.split()
        for word in (name, *plain_options(name), *(["-l", "job"] if name in LOCKS else []))
    ]


def is_busy(lock):
    return run(*stack(lock), "-s", "-E", "9", "true").returncode == 9


def assert_dies(pid):
    wait_until(lambda: is_gone(pid))


@pytest.mark.parametrize(
    ("names", "fuse"), [(name, "1") for name in WRAPPERS] + [(s, f) for s in STACKS for f in "10"]
)
def test_kill_of_the_wrappers_group_ends_the_commands(spawn, names, fuse):
    wrapper = spawn(*stack(names), *BACKGROUND, env={"RUNUTILS_FUSE": fuse})
    pid = read_pid("pid")
    os.killpg(wrapper.pid, signal.SIGKILL)
    assert_dies(pid)


@pytest.mark.parametrize("names", [*sorted({*WRAPPERS} - {*LOCKS}), "retry once prefix"])
def test_so_does_kill_of_a_wrapper_that_holds_no_lock(spawn, names):
    wrapper = spawn(*stack(names), *BACKGROUND)
    pid = read_pid("pid")
    wrapper.kill()
    assert_dies(pid)


def test_with_foreground_it_ends_the_command_and_spares_the_caller(spawn):
    script = 'prefix --foreground sh -c "echo \\$\\$ >pid; exec sleep 600"; echo alive'
    shell = spawn("sh", "-c", script)
    pid = read_pid("pid")
    os.kill(proc.parent_of(pid), signal.SIGKILL)
    assert_dies(pid)
    assert finish(shell).stdout == "alive\n"


def test_kill_of_a_worker_ends_its_commands(spawn):
    server = Server(spawn)
    server.ok("POST", "/q", b"line")
    worker = spawn("lq", "work", f"{server.url}/q", "--", *BACKGROUND)
    pid = read_pid("pid")
    worker.kill()
    assert_dies(pid)


@pytest.mark.parametrize("name", WRAPPERS)
def test_what_a_command_leaves_after_a_normal_end_lives_on(name):
    script = f"({await_file('go')}; : >lived) >/dev/null 2>&1 &"
    assert outcome(run(*stack(name), "sh", "-c", script)) == (0, "", "")
    touch("go")
    wait_for_file("lived")


@pytest.mark.parametrize("lock", LOCKS)
def test_kill_of_the_wrapper_alone_leaves_command_and_lock(spawn, lock):
    script = f"echo $$ >pid; {await_file('go')}; : >finished"
    wrapper = spawn(*stack(lock), sys.executable, "-c", CLOSES_ALL, script)
    read_pid("pid")
    wrapper.kill()
    wrapper.wait()
    refusal = run(*stack(lock), "-f", "true")
    assert refusal.returncode == 125
    assert not is_gone(int(re.search(r"pid (\d+)", refusal.stderr)[1]))
    touch("go")
    assert run(*stack(lock), "-w", "test", "-e", "finished").returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
@pytest.mark.parametrize("lock", LOCKS)
def test_the_group_of_a_killed_wrapper_still_reaches_the_command(spawn, lock, number):
    wrapper = spawn(*stack(lock), *BACKGROUND)
    pid = read_pid("pid")
    wrapper.kill()
    # A signal that comes before the guard has taken over counts as the wrapper's.
    wait_until(lambda: is_gone(pid) or os.killpg(wrapper.pid, number))
    assert run(*stack(lock), "-w", "true").returncode == 0


@pytest.mark.parametrize("inner", ["", "retry prefix"])
@pytest.mark.parametrize("then_killed", [False, True])
@pytest.mark.parametrize("lock", LOCKS)
def test_the_lock_is_kept_while_the_group_cleans_up(spawn, lock, inner, then_killed):
    wrapper = spawn(*stack(f"{lock} {inner}"), "sh", "-c", f"exec >&- 2>&-; {CLEANS_UP}")
    wait_for_file("up")
    command = max(children_of(wrapper.pid))
    wrapper.terminate()
    wait_for_file("cleaning")
    assert_dies(command)
    if then_killed:
        wrapper.kill()
    assert is_busy(lock)
    touch("go")
    assert finish(wrapper).returncode == (-signal.SIGKILL if then_killed else 143)
    assert run(*stack(lock), "-w" if then_killed else "-f", "true").returncode == 0


def test_a_second_interrupt_ends_a_background_job_that_ignores_them(spawn):
    wrapper = spawn("once", "sh", "-c", "(: >up; exec sleep 600) & echo $$ >pid; wait")
    wait_for_file("up")
    command = read_pid("pid")
    wrapper.send_signal(signal.SIGINT)
    wait_until(lambda: not Path(f"/proc/{command}").exists())
    assert wrapper.poll() is None
    wrapper.send_signal(signal.SIGINT)
    assert outcome(finish(wrapper)) == (-signal.SIGINT, "", "")


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_killed_keeper_ends_the_stack_without_sqlock(spawn, fate):
    wrapper = spawn(*stack("sqlock retry"), *BACKGROUND)
    pid = read_pid("pid")
    (keeper,) = (each for each in children_of(wrapper.pid) if os.getsid(each) == each)
    wrapper.send_signal(fate)
    os.kill(keeper, signal.SIGKILL)
    assert_dies(pid)


ECHOES_SIGNALS = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
os.write(2, b"up\\n")
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGTERM:
    os.write(2, b"%d\\n" % number)
"""


@pytest.mark.parametrize("names", [*WRAPPERS, *STACKS])
def test_every_signal_that_kills_goes_to_the_command(spawn, names):
    others = "KILL STOP CHLD CONT URG TSTP TTIN TTOU TERM"
    numbers = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in others.split()}
    wrapper = spawn(*stack(names), sys.executable, "-c", ECHOES_SIGNALS)
    assert wrapper.stderr.readline() == b"up\n"
    for number in numbers:
        wrapper.send_signal(number)
        assert wrapper.stderr.readline() == b"%d\n" % number
    wrapper.terminate()
    assert outcome(finish(wrapper)) == (0, "", "")


@pytest.mark.parametrize(("number", "attempts"), [(signal.SIGPWR, 1), (signal.SIGUSR1, 2)])
def test_retry_stops_when_such_a_signal_has_killed_the_command(spawn, number, attempts):
    script = "echo $RETRY_ATTEMPT >>runs; test $RETRY_ATTEMPT = 2 || exec sleep 600"
    wrapper = spawn("retry", "-d", "0", "sh", "-c", script)
    read_pid("runs")
    wrapper.send_signal(number)
    assert finish(wrapper).returncode == (128 + number if attempts == 1 else 0)
    assert len(Path("runs").read_text().split()) == attempts


@pytest.mark.parametrize("name", WRAPPERS)
def test_process_1_reaps_orphans(container, name):
    script = "pid=$(sleep 0.1 >&- & echo $!); while [ -e /proc/$pid ]; do sleep 0.02; done; exit 7"
    assert outcome(run(*container, *stack(name), "sh", "-c", script)) == (7, "", "")


def test_process_1_passes_signals_on(container, spawn):
    outer = spawn(*container, "retry", "sh", "-c", ": >up; exec sleep 600")
    wait_for_file("up")
    (first,) = children_of(outer.pid)
    os.kill(first, signal.SIGTERM)
    assert outcome(finish(outer)) == (143, "", "")


@pytest.fixture
def sudo():
    """A wrapper behind the first words may not signal a command behind the second."""
    if os.geteuid():
        pytest.skip("only root can start another user's process")
    os.chmod(".", 0o777)
    return (need("setpriv"), "--bounding-set=-kill"), ("setpriv", "--reuid=1")


@pytest.mark.parametrize("killer", [("retry", "-d0", "-n2", "-t2s"), ("watchdog", "-i2s", "-g0")])
def test_a_process_that_cannot_be_signalled_is_named_and_waited_for(spawn, sudo, killer):
    user, as_another = sudo
    script = f'echo >>runs; [ -e go ] || "$@" sh -c "echo \\$\\$ >pid; {await_file("go")}"; :'
    wrapper = spawn(*user, *stack("once"), *killer, "sh", "-c", script, "sh", *as_another)
    pid = read_pid("pid")
    while b"cannot signal" not in (line := wrapper.stderr.readline()):
        assert b"stalled" in line
    assert f"pid {pid} (sh): Operation not permitted" in line.decode()
    assert is_busy("once")
    assert Path("runs").read_text() == "\n"
    touch("go")
    assert "cannot signal" not in finish(wrapper).stderr


@pytest.mark.parametrize("lock", LOCKS)
def test_term_that_cannot_be_passed_on_is_said_and_frees_no_lock(spawn, sudo, lock):
    user, as_another = sudo
    wrapper = spawn(*user, *stack(lock), *as_another, "sh", "-c", "echo; read -r _; :", stdin=-1)
    wrapper.stdout.readline()
    wrapper.terminate()
    assert b"(sh): Operation not permitted" in wrapper.stderr.readline()
    assert is_busy(lock)
    assert outcome(finish(wrapper)) == (0, "", "")

"""Which pipes are the log of a runner or a pod, and who hears of retry's sleeps."""

import os
import shlex
import sys
from pathlib import Path

import pytest

from runutils.common import suite
from tests.support import sandbox
from tests.support.helpers import await_file, give_up, need, run, sh, touch
from tests.support.runner import GITHUB, RUNNER

# Each attempt prints whether retry passes its stdout on, or holds it in a pipe of its own.
ATTEMPT = """[ /proc/$$/fd/1 -ef /proc/$PPID/fd/1 ] && echo live || echo held
test $RETRY_ATTEMPT = 2"""
RETRY = "retry -d 0 sh attempt"
SLEEPING = "retry: attempt 1 ended with status 1; sleeping 0s\n"
POD = (*RUNNER, "KUBERNETES_SERVICE_HOST=127.0.0.1")
CAPTURE = f"{sys.executable} -S capture"


@pytest.fixture(autouse=True)
def project(isolation):
    Path("attempt").write_text(ATTEMPT)
    Path("script").write_text(f"{RETRY}; exit")
    Path("Makefile").write_text(f"all:\n\t@{RETRY}\n")
    Path("capture").write_text(
        "import subprocess, sys\n"
        "done = subprocess.run(sys.argv[1:], capture_output=True)\n"
        "open('out', 'wb').write(done.stdout); open('err', 'wb').write(done.stderr)"
    )


@pytest.fixture
def container():
    words = (need("unshare"), "-rpf", "--mount-proc")
    if run(*words, "true").returncode:
        give_up("no pid namespace can be made")
    return words


def github(script, *starter):
    return run(*GITHUB, *starter, "bash", "-c", f"{script}\nexit").stdout


def gitlab(script):
    """Its shell reads a script that exports the variables in a subshell."""
    body = shlex.quote(f"export CI_JOB_ID=1\n{script}\nexit")
    return run(*RUNNER, "bash", input=f": | eval {body}\nexit 0\n").stdout


each_runner = pytest.mark.parametrize("step", [github, gitlab])


def test_the_sandbox_drops_every_variable():
    assert set(sandbox.RUNNER_VARIABLES) == {*suite.STEP_VARIABLES, suite.POD_VARIABLE}


@each_runner
@pytest.mark.parametrize(
    "script",
    [
        RETRY,
        "sh script",
        "make -s",
        f"exec 2>&1; {RETRY}",
        *(f"{each} {RETRY}" for each in ("prefix", "watchdog", "runlog", "spew", "timeout 1h")),
        "runlog watchdog --pty sh script",
    ],
)
def test_a_steps_own_output_is_a_log(step, script):
    log = step(script)
    assert (log.count("live"), log.count(SLEEPING.strip())) == (2, 1)


@each_runner
@pytest.mark.parametrize(
    "script",
    [
        f"echo $({RETRY}) >out",
        "echo $(sh script 2> >(cat >&2)) >out",
        f"{RETRY} >out",
        "sh script | tee out",
        "watchdog sh script | cat >out",
        f"{{ {RETRY}; }} > >(cat >out)",
        f"mkfifo fifo; cat fifo >out & {{ {RETRY}; }} >fifo; wait",
        "(sh -c 'until [ -e go ]; do sleep .02; done; sh script; exit' | cat >out &); : >go",
        f"{CAPTURE} sh script",
        f"spew -o out {RETRY}",
        f"memoize {RETRY} 2>/dev/null; memoize -c {RETRY} >out",
    ],
)
def test_a_result_in_a_step_has_one_attempt(step, script):
    step(script)
    assert Path("out").read_text() == "held\n"


@each_runner
@pytest.mark.parametrize(
    "script",
    [
        f'echo "$({RETRY} 2>&1)" >err',
        'echo "$(sh script 2>&1)" >err',
        'echo "$(prefix sh script 2>&1)" >err',
        f"{RETRY} 2>err >/dev/null; echo live >>err",
        f"{CAPTURE} watchdog sh script",
        f"memoize --stderr {RETRY}; memoize --stderr -c {RETRY} 2>err",
    ],
)
def test_a_captured_stderr_hears_of_no_sleep(step, script):
    step(script)
    assert Path("err").read_text()
    assert "retry:" not in Path("err").read_text()


def test_the_log_hears_of_a_sleep_while_the_result_is_captured():
    assert github(f"x=$({RETRY})") == f"held\n{SLEEPING}"


@pytest.mark.parametrize("variable", ["CI", "GITHUB_ACTIONS", "TF_BUILD"])
def test_a_variable_that_the_worker_has_too_makes_no_log(variable):
    assert run(*RUNNER, f"{variable}=true", "sh", "script").stdout == "held\nheld\n"


def test_a_tool_is_never_taken_for_the_step():
    assert "live" not in github(f"exec {RETRY}") + github(f"exec once {RETRY}")


def test_a_step_in_a_container_has_a_log(container):
    assert github(f"{RETRY}; x=$({RETRY})", *container).count("live") == 2


def test_a_command_that_enters_a_pod_has_a_log_only_if_it_is_a_step(container, spawn):
    pod = spawn(*container, "sh", "-c", f"echo up; {await_file('go')}")
    pod.stdout.readline()
    first = Path(f"/proc/{pod.pid}/task/{pod.pid}/children").read_text().strip()
    enter = (
        need("nsenter"),
        "-t",
        first,
        *["-U", "-p", "-m", "-w"],
        "--preserve-credentials",
        "sh",
        "script",
    )
    in_pod, in_step = run(*POD, *enter).stdout, run(*GITHUB, *enter).stdout
    touch("go")
    assert (in_pod.count("held"), in_step.count("live"), pod.wait()) == (2, 2, 0)


def test_another_users_capture_is_a_result():
    if os.geteuid():
        pytest.skip("needs root")
    # Root without capabilities cannot look into a process that has them, like any other user.
    github(f"echo $({need('setpriv')} --bounding-set -all sh script) >out")
    assert Path("out").read_text() == "held\n"


@pytest.mark.parametrize("entrypoint", [RETRY, "sh script", f"watchdog {RETRY}"])
def test_only_a_pod_without_stdin_has_a_log(container, entrypoint):
    command = (*container, *entrypoint.split())
    assert run(*POD, *command).stdout.count("live") == 2
    assert "live" not in run(*POD, *command, input="").stdout
    assert "live" not in run(*RUNNER, *command).stdout


@pytest.mark.parametrize("script", [f"{RETRY} | cat >out", f"{{ {RETRY}; }} > >(cat >out)"])
def test_a_result_in_a_pod_has_one_attempt(container, script):
    run(*POD, *container, "bash", "-c", f"{script}; wait $!")
    assert Path("out").read_text() == "held\n"


def test_the_notice_of_holding_reaches_a_runner_and_a_container_but_not_cron(container):
    ask = "from runutils.common.streams import notices; print(notices.may_tell_of_holding())"
    Path("ask").write_text(f"{sys.executable} -c '{ask}'; exit")
    assert github("sh ask | cat") == "True\n"
    assert run(*container, "watchdog", "sh", "ask").stdout == "True\n"
    assert run(*container, "sh", "-c", "echo $(sh ask 2>&1)").stdout == "False\n"
    assert run("sh", "ask").stdout == "False\n"


@pytest.mark.parametrize("wrappers", ["", "prefix", "watchdog spew"])
def test_a_terminal_hears_of_a_sleep(wrappers):
    ours, theirs = os.openpty()
    sh(f"{wrappers} {RETRY} >out; echo end >&2", stderr=theirs)
    shown = b""
    while b"end\r\n" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert SLEEPING.strip() in shown.decode()


def test_a_wrappers_pseudo_terminal_is_not_watched():
    assert "retry:" not in sh(f"watchdog --pty {RETRY} 2>&1").stdout


def test_the_line_between_attempts_names_a_timeout():
    log = github("retry -n 2 -d 1ms -t 50ms sleep 600")
    assert log.startswith("retry: attempt 1 of 2 timed out after 50ms; sleeping 1ms\n")


def test_outside_a_runner_nothing_is_loaded_to_look_for_one():
    result = run(sys.executable, "-X", "importtime", need("retry"), "echo")
    assert "process.stack" in result.stderr
    assert "runners" not in result.stderr

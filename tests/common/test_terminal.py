"""Wrappers on a terminal: prompts, job control, the keys that signal, and --pty."""

import os
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.commands import FUSING_WRAPPERS
from tests.support.helpers import await_file, need, outcome, run, sh, touch, wait_until
from tests.support.terminal import (
    CTRL_C,
    CTRL_D,
    CTRL_Z,
    INTERACTIVE_BASH,
    Terminal,
    is_gone,
    is_stopped,
    parent_of,
    state_of,
)

STACK = "retry -n 1 once ratelimit -i 1ms"
OPTIONS = {"retry": " -n 1", "ratelimit": " -i 1ms"}
WRAPPERS = [name + OPTIONS.get(name, "") for name in FUSING_WRAPPERS]

# Each writes its pid to a file, and speaks on /dev/tty so that no wrapper holds its words back.
# They never fork while waiting: a shell that is stopped in vfork does not report it.
PROGRAMS = {
    "ask": """
        echo $$ >ask$1.pid
        read -r answer </dev/tty || exit 9
        echo "got$1 $answer" >/dev/tty
    """,
    "password": """
        stty -icrnl </dev/tty; stty icrnl </dev/tty
        printf 'Password%s: ' $1 >/dev/tty
        read -r answer </dev/tty
        echo "got$1 $answer" >/dev/tty
    """,
    "work": """
        [ "$1" = holding ] && stty -echo </dev/tty
        echo $$ >work.pid
        read -r _ <release
        echo finished >/dev/tty
    """,
}


@pytest.fixture(autouse=True)
def programs(isolation):
    os.mkfifo("release")
    for name, text in PROGRAMS.items():
        Path(name).write_text(f"#!/bin/sh{text}")
        Path(name).chmod(0o755)


@pytest.fixture
def session(isolation):
    with ExitStack() as cleanup:

        def session(*argv):
            terminal = Terminal(*argv)
            cleanup.callback(terminal.close)
            return terminal

        yield session


@pytest.fixture
def shell(session):
    terminal = session(*INTERACTIVE_BASH)
    terminal.prompt()
    return terminal


@pytest.fixture(params=["one", "fused", "unfused"])
def wrap(request):
    """One wrapper or a stack, which leaves all three streams alone."""
    os.environ["RUNUTILS_FUSE"] = "0" if request.param == "unfused" else "1"
    return "once" if request.param == "one" else STACK


@pytest.fixture(params=["typed", "script"])
def launch(request, shell):
    """Give the shell a line, or a script of that line, which then shares the wrapper's group."""

    def launch(line, then=""):
        if request.param == "script":
            line = "bash -c " + shlex.quote(f"{line}; exit $?")
        shell.type(line + then)

    return launch


def pid_of(name):
    path = Path(f"{name}.pid")
    return int(wait_until(lambda: path.exists() and path.read_text()))


def release():
    Path("release").write_text("\n")


def lineage(pid, shell):
    """The command, and all that stands between it and the shell."""
    return [] if pid == shell.leader.pid else [pid, *lineage(parent_of(pid), shell)]


def wait_until_job_stops(shell, pid):
    shell.expect("Stopped")
    wait_until(lambda: all(map(is_stopped, lineage(pid, shell))))


def suspend(shell, pid):
    shell.press(CTRL_Z)
    wait_until_job_stops(shell, pid)
    shell.prompt()


def answer(shell, word="secret"):
    shell.type(word)
    shell.expect(f"got {word}")


def test_cat_reads_the_terminal_and_the_caller_gets_it_back(shell, launch, wrap):
    launch(f"{wrap} cat; ./password")
    shell.type("")
    shell.expect("\r\n")
    shell.type("hello")
    shell.expect("hello\r\n")
    shell.press(CTRL_D)
    shell.expect("Password: ")
    answer(shell)
    assert shell.status() == 0


@pytest.mark.parametrize(
    "wrapper", [*WRAPPERS, " ".join(WRAPPERS), "env RUNUTILS_FUSE=0 " + " ".join(WRAPPERS)]
)
def test_password_prompt(shell, launch, wrapper):
    launch(f"{wrapper} ./password </dev/null")
    shell.expect("Password: ")
    answer(shell)
    assert shell.status() == 0


@pytest.mark.parametrize("line", ["exec {} ./password", "{} ./password; exit $?"])
def test_prompt_with_no_job_control_above(session, wrap, line):
    terminal = session("bash", "-c", line.format(wrap))
    terminal.expect("Password: ")
    terminal.press(CTRL_Z)  # Nobody could resume the job, so this must not stop it for good.
    answer(terminal)
    assert terminal.leader.wait() == 0


def page_to_line_40(shell):
    shell.expect("line 23")
    shell.press(" ")
    shell.expect("line 40")
    shell.press("q")
    release()
    assert shell.status() == 0


def test_pager_keeps_the_terminal(shell, launch, wrap):
    launch(f"{wrap} sh -c 'seq -f \"line %g\" 99; ./work' | {need('less')}")
    page_to_line_40(shell)


def test_pager_gets_the_terminal_after_a_prompt(shell, wrap):
    pager = f"({await_file('asked')}; exec {need('less')})"
    shell.type(f"{wrap} sh -c './password; seq -f \"line %g\" 99; ./work' | {pager}")
    shell.expect("Password: ")
    answer(shell)
    pid_of("work")
    touch("asked")
    page_to_line_40(shell)


def test_full_screen_editor_is_suspended_and_resumed(shell, launch, wrap):
    Path("note").write_text("first\n")
    launch(f"{wrap} sh -c 'echo $$ >vim.pid; exec {need('vim')} -u NONE -i NONE -n note'")
    shell.expect("first")
    suspend(shell, pid_of("vim"))
    shell.type("fg")
    shell.expect("first")
    shell.press("osecond\x1b:wq\r")
    assert shell.status() == 0
    assert Path("note").read_text() == "first\nsecond\n"


@pytest.mark.parametrize("how", ["holding", "aside"])
def test_ctrl_z_then_fg(shell, launch, wrap, how):
    launch(f"{wrap} ./work {how}")
    pid = pid_of("work")
    for _ in range(2):
        suspend(shell, pid)
        shell.type("fg")
        wait_until(lambda: not is_stopped(pid))
        assert shell.is_held_by(pid) == (how == "holding")
    release()
    assert shell.status() == 0


@pytest.mark.parametrize("how", ["holding", "aside"])
def test_ctrl_z_then_bg_leaves_the_shell_its_terminal(shell, launch, wrap, how):
    launch(f"{wrap} ./work {how}")
    pid = pid_of("work")
    suspend(shell, pid)
    shell.run("bg")
    wait_until(lambda: not is_stopped(pid))
    assert shell.is_held_by(shell.leader.pid)
    release()
    shell.expect("Done")
    assert shell.is_held_by(shell.leader.pid)


def test_background_job_waits_for_fg_to_read(shell, launch, wrap):
    launch(f"{wrap} ./ask", " &")
    pid = pid_of("ask")
    wait_until_job_stops(shell, pid)
    shell.type("bg")
    wait_until_job_stops(shell, pid)
    assert shell.is_held_by(shell.leader.pid)
    shell.type("fg; echo ended=$?")
    shell.wait_until_held_by(pid)
    answer(shell)
    shell.expect("ended=0")


@pytest.mark.parametrize("name", ["ask", "work"])
def test_kill_ends_a_stopped_job(shell, launch, wrap, name):
    launch(f"{wrap} ./{name}")
    pid = pid_of(name)
    if name == "ask":
        shell.wait_until_held_by(pid)
    suspend(shell, pid)
    job = lineage(pid, shell)
    shell.run("kill %1")
    wait_until(lambda: all(map(is_gone, job)))
    assert shell.is_held_by(shell.leader.pid)


def test_prompts_under_xargs_are_answered_in_turn(shell, launch, wrap):
    launch(f"seq 2 | xargs -P2 -n1 {wrap} ./password")
    asked = []
    for word in "one", "two":
        shell.expect("Password")
        asked.append(shell.expect(": "))
        shell.type(word)
        assert "Password" not in shell.expect(f"got{asked[-1]} {word}")
    assert sorted(asked) == ["1", "2"]
    assert shell.status() == 0


def test_both_ends_of_a_pipeline_may_prompt(shell, launch, wrap):
    # The first cannot end, and so free the terminal, until the second has been answered.
    writer = "sh -c './password 1; echo; seq 99999'"
    reader = "sh -c 'read _; ./password 2; tail -n 1'"
    launch(f"{wrap} {writer} | {wrap} {reader}")
    for number in 1, 2:
        assert "Stopped" not in shell.expect(f"Password{number}: ")
        shell.type("secret")
        shell.expect(f"got{number} secret")
    shell.expect("99999")
    assert shell.status() == 0


def test_ctrl_z_that_the_command_ignores_is_forgotten(shell, wrap):
    script = 'trap "echo not now" TSTP; echo $$ >work.pid; read _ <release; exec ./password'
    shell.type(f"{wrap} sh -c '{script}'")
    pid = pid_of("work")
    wait_until(lambda: state_of(pid) == "S")
    shell.press(CTRL_Z)
    assert "Stopped" not in shell.expect("Password: ")
    answer(shell)
    assert shell.status() == 0


def test_second_ctrl_z_suspends_a_command_that_answers_with_stop(shell, wrap):
    """As top and nano do."""
    script = 'trap "kill -STOP $$" TSTP; stty -echo; echo $$ >work.pid; until read _; do :; done'
    shell.type(f"{wrap} sh -c '{script}'")
    pid = pid_of("work")
    wait_until(lambda: state_of(pid) == "S")
    shell.press(CTRL_Z)
    wait_until(lambda: is_stopped(pid) and not shell.is_held_by(pid))
    suspend(shell, pid)
    shell.type("fg")
    shell.wait_until_held_by(pid)
    shell.type("")
    assert shell.status() == 0


def test_command_may_be_a_shell_with_jobs_of_its_own(shell, launch, wrap):
    launch(f"{wrap} env 'PS1=<inner>' {' '.join(INTERACTIVE_BASH)}; ./password")
    shell.expect("<inner>")
    shell.type("./ask")
    pid = pid_of("ask")
    shell.press(CTRL_Z)
    shell.expect("<inner>")
    shell.type("fg; exit")
    shell.wait_until_held_by(pid)
    answer(shell)
    shell.expect("Password: ")
    answer(shell)
    assert shell.status() == 0


@pytest.mark.parametrize("how", ["holding", "aside"])
def test_ctrl_c_ends_a_loop(shell, launch, wrap, how):
    launch(f"for turn in 1 2; do {wrap} ./work {how}; touch went-on; done")
    pid_of("work")
    shell.press(CTRL_C)
    assert shell.status() == 130
    assert not os.path.exists("went-on")


@pytest.mark.parametrize("how", ["holding", "aside"])
def test_ctrl_c_ends_retry(shell, launch, how):
    launch(f"retry -d 0 once ./work {how}")
    pid_of("work")
    shell.press(CTRL_C)
    assert shell.status() == 130


@pytest.mark.parametrize("how", ["holding", "aside"])
def test_plain_stop_is_not_mirrored(shell, wrap, how):
    shell.type(f"{wrap} ./work {how}")
    pid = pid_of("work")
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: is_stopped(pid) and not shell.is_held_by(pid))
    os.kill(pid, signal.SIGCONT)
    release()
    assert "Stopped" not in shell.expect("finished")
    assert shell.status() == 0


@pytest.mark.parametrize("sent", ["TERM", "KILL", "PROF"])
def test_timeout_takes_the_terminal_back_from_a_nested_command(shell, launch, wrap, sent):
    """PROF is not passed on, so the command outlives its wrapper, as it may when both get KILL."""
    # Attempts go on until one has been killed while it held the terminal.
    command = "sh -c '[ -e work.pid ] || exec ./work holding'"
    launch(f"retry -d 0 -t 1s -s {sent} {wrap} {command} && ./password")
    assert "Stopped" not in shell.expect("Password: ")
    answer(shell)
    assert shell.status() == 0


@pytest.mark.parametrize("state", ["holding", "aside", "stopped"])
def test_hang_up_ends_the_job(shell, launch, wrap, state):
    launch(f"{wrap} ./work {state}")
    pid = pid_of("work")
    job = lineage(pid, shell)
    if state == "stopped":
        suspend(shell, pid)
    shell.hang_up()
    wait_until(lambda: all(map(is_gone, job)))


@pytest.mark.parametrize("how", ["holding", "aside"])
def test_hang_up_ends_retry_with_no_shell_to_pass_it_on(session, wrap, how):
    terminal = session("bash", "-c", f"retry -d 0 {wrap} ./work {how} >log; exit")
    job = lineage(pid_of("work"), terminal)
    terminal.hang_up()
    wait_until(lambda: all(map(is_gone, job)))


@pytest.mark.parametrize("after", ["", "; true"], ids=["alone", "in-a-script"])
def test_orphaned_job_that_wants_the_terminal_ends(shell, wrap, after):
    command = f"sh -c 'echo $$ >orphan.pid; {await_file('orphaned')}; exec ./ask'"
    shell.run(f"( ({wrap} {command}{after}) & )")
    pid = pid_of("orphan")
    touch("orphaned")
    wait_until(lambda: is_gone(pid))
    assert "got" not in shell.run("true")


def test_foreground_gets_each_key_once(shell, launch):
    # USR1 is taken after INT at each level, so a forwarded INT would be heard before it.
    Path("listen.py").write_text(
        "import os\n"
        "from signal import *\n"
        "heard = [SIGINT, SIGUSR1]\n"
        "pthread_sigmask(SIG_BLOCK, heard)\n"
        "print('in front:', os.tcgetpgrp(0) == os.getpgrp(), os.getppid(), end='.\\n')\n"
        "while sigwait(heard) == SIGINT: print('heard INT')\n"
        "print('heard USR1')\n"
    )
    launch(f"once --foreground {sys.executable} listen.py")
    shell.expect("in front: True ")
    wrapper = int(shell.expect("."))
    shell.press(CTRL_C)
    shell.expect("heard INT")
    os.kill(wrapper, signal.SIGUSR1)
    assert "INT" not in shell.expect("heard USR1")
    assert shell.status() == 0


def test_foreground_is_suspended_and_resumed(shell, launch):
    launch("once --foreground retry -n 1 --foreground ./ask")
    pid = pid_of("ask")
    suspend(shell, pid)
    shell.type("fg")
    shell.wait_until_held_by(pid)
    answer(shell)
    assert shell.status() == 0


def report_resize(shell, wrapper, first=""):
    script = f"{first}trap 'stty size <&3; exit 0' WINCH; exec 3<&1; stty size <&3; "
    shell.type(f'{wrapper} sh -c "{script}{await_file("never")}"')
    shell.expect("24 80")
    shell.resize(30, 100)
    shell.expect("30 100")


@pytest.mark.parametrize("first", ["", "stty -echo; "], ids=["aside", "holding"])
def test_resize_reaches_the_command(shell, wrap, first):
    report_resize(shell, wrap, first)
    assert shell.status() == 0


def test_prefix_shows_an_unfinished_line(shell):
    shell.type("prefix -p '[%n]' -d ' ' sh -c 'printf Name:; read n; echo \" $n\"; printf bye'")
    assert shell.expect("Name:") == "[1] "
    assert shell.run("me") == " me\r\n[2] bye\r\n"


def test_prefix_labels_each_redraw_of_a_bar(shell):
    steps = r'printf "10%%\r"; read _; printf 50%%; read _; printf "\r99%%\r\nend\n"'
    shell.type(f"prefix -p '[%n]' -d ' ' sh -c '{steps}'")
    for drawn in "[1] 10%\r", "[1] 50%":
        assert shell.expect(drawn) == ""
        shell.type("")
    assert shell.prompt() == "\r[1] 99%\r\r\n[2] end\r\n"


@pytest.mark.parametrize(
    ("option", "shown"), [("", "err\r\nout\r\n"), ("-e", "out\r\nerr\r\n"), ("-q", "")]
)
def test_spew_holds_stderr_on_a_terminal_only_if_asked(shell, option, shown):
    assert shell.run(f"spew {option} sh -c 'echo out; echo err >&2'") == shown


def test_wrappers_write_under_tostop_while_the_command_holds_the_terminal(shell):
    shell.run("stty tostop")
    assert shell.run("prefix -p x -d : watchdog sh -c 'stty -echo; echo hi'") == "x:hi\r\n"


@pytest.mark.parametrize("wrapper", ["prefix --pty -p '' -d ''", "watchdog --pty"])
class TestPty:
    def test_bytes_are_unchanged(self, wrapper):
        result = sh(rf"""{wrapper} sh -c '[ -t 1 ] && printf "a\nb\r\n\t\004\377\n"; exit 3'""")
        assert outcome(result) == (3, "a\nb\r\n\t\x04\udcff\n", "")

    def test_nothing_is_lost_at_the_end(self, wrapper):
        assert outcome(sh(f"{wrapper} seq 50000 | cmp - <(seq 50000)")) == (0, "", "")

    def test_command_does_not_buffer(self, wrapper, spawn):
        program = ["sed", "s/a/b/", "release"]
        process = spawn(*shlex.split(wrapper), *program)
        with open("release", "wb", buffering=0) as source:
            source.write(b"a\n")
            assert process.stdout.readline() == b"b\n"
        assert process.wait() == 0

    def test_size_without_a_terminal(self, wrapper):
        assert run(*shlex.split(wrapper), "sh", "-c", "stty size <&1").stdout == "24 80\n"

    def test_size_follows_the_terminal(self, wrapper, shell):
        report_resize(shell, wrapper)
        assert shell.status() == 0

    def test_prompt_still_reaches_the_real_terminal(self, wrapper, shell):
        shell.type(f"{wrapper} ./password")
        shell.expect("Password: ")
        answer(shell)
        assert shell.status() == 0

    def test_reader_that_leaves_ends_the_command_in_silence(self, wrapper):
        result = sh(f"{wrapper} yes | head -1; exit ${{PIPESTATUS[0]}}")
        assert outcome(result) == (141, "y\n", "")

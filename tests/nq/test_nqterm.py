"""nqterm in a real tmux and a real screen, each with a server of its own."""

from contextlib import closing
from pathlib import Path

import pytest

from tests.support.helpers import await_file, need, run, touch, wait_for_file, wait_until
from tests.support.nq_jobs import rows
from tests.support.terminal import CTRL_C, CTRL_D, INTERACTIVE_BASH, Terminal


class Tmux:
    def __init__(self):
        self.control = need("tmux"), "-S", "socket", "-f", "/dev/null"
        self.terminal = Terminal(*self.control, "new-session", *INTERACTIVE_BASH)

    def windows(self):
        return run(*self.control, "list-windows").stdout.count("\n")

    def quit(self):
        run(*self.control, "kill-server")


class Screen:
    def __init__(self):
        self.control = need("screen"), "-S", "test"
        Path("screenrc").write_text("startup_message off\nescape ^Bb\nmsgwait 0\nmsgminwait 0\n")
        self.terminal = Terminal(*self.control, "-c", "screenrc", *INTERACTIVE_BASH)

    def windows(self):
        return len(run(*self.control, "-Q", "windows", "%n ").stdout.split())

    def quit(self):
        run(*self.control, "-X", "quit")


@pytest.fixture(params=[Tmux, Screen])
def multiplexer(request, monkeypatch, tmp_path_factory):
    # Short, as the path of a socket must be.
    monkeypatch.setenv("SCREENDIR", str(tmp_path_factory.mktemp("s")))
    for name in "TMUX", "STY":
        monkeypatch.delenv(name, raising=False)
    started = request.param()
    with closing(started.terminal):
        try:
            started.terminal.prompt()
            yield started
        finally:
            started.quit()


@pytest.mark.parametrize("line", ["nqterm true", "nqterm true </dev/null", "echo | nqterm true"])
def test_the_keyboard_stays_with_the_shell(multiplexer, line):
    multiplexer.terminal.type(f"{line}; touch returned")
    wait_for_file("returned")
    wait_until(lambda: multiplexer.windows() == 2)
    multiplexer.terminal.type("touch still-in-the-shell")
    wait_for_file("still-in-the-shell")


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_background_window_follows_the_job(multiplexer, interrupt):
    terminal, queue = multiplexer.terminal, "it's a queue;"
    Path("job").write_text(f"echo working; {await_file('go')}")
    terminal.type(f'nqterm --dir "{queue}" sh job >id; touch returned')
    wait_for_file("returned")
    terminal.type("touch still-in-the-shell")
    wait_for_file("still-in-the-shell")
    assert multiplexer.windows() == 2
    terminal.press("\x02n")
    terminal.expect("working")
    if interrupt:
        terminal.press(CTRL_C)
    else:
        touch("go")
    terminal.expect("Ctrl-D")
    (row,) = rows("--dir", queue)
    assert row["id"] == Path("id").read_text().strip()
    assert row["state"] == ("killed" if interrupt else "done")
    assert multiplexer.windows() == 2
    terminal.press(CTRL_D)
    wait_until(lambda: multiplexer.windows() == 1)

"""Running SQL through a database's command-line client, over a pair of pipes.

One client process is one session. Each request ends in a statement that prints a random tag and the
answer, so we read lines until the tag comes. A client exits at its first error, which ends the
session, and what it printed last becomes our message.
"""

import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from runutils.common.cli import exits
from runutils.common.process import programs
from runutils.common.system import signals, sockets
from runutils.common.system.signals import signal

_EXIT_TIMEOUT = 0.2

_starting = threading.Lock()
_open: set["Client"] = set()


def find(candidates: Sequence[str], package: str) -> str:
    """The client that SQLOCK_CLIENT names, or the first of the usual ones."""
    if named := os.environ.get("SQLOCK_CLIENT"):
        try:
            return programs.find(named)
        except programs.CannotStart as failure:
            raise exits.Failure(f"invalid SQLOCK_CLIENT: {failure}") from None
    for name in candidates:
        with suppress(programs.CannotStart):
            return programs.find(name)
    wanted = " or ".join(candidates)
    raise exits.Failure(f"no {wanted} client on PATH: install {package}, or set SQLOCK_CLIENT")


def close_all() -> None:
    """End every client, and let no other start: a call that timed out may be about to."""
    _starting.acquire()
    for client in list(_open):
        client.close()


class Client:
    def __init__(self, words: list[str], variables: dict[str, str], pass_fds: Sequence[int] = ()):
        self._name = os.path.basename(words[0])
        # Marks an answer. An option file can make a client print anything, but not this.
        self.tag = f"{os.urandom(8).hex()}="
        # What the client printed before its last answer.
        self.preamble: list[str] = []
        environment = {name: value for name, value in os.environ.items() if name != "SQLOCK_URL"}
        with exits.TryingTo("run the client", words[0]), _starting:
            # In a session of its own: psql drops the lock on a Ctrl-C, and none may prompt.
            self._process = subprocess.Popen(
                words,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment | variables,
                pass_fds=pass_fds,
                start_new_session=True,
            )
            assert self._process.stdin and self._process.stdout  # noqa: PT018
            self._stdin, self._stdout = self._process.stdin, self._process.stdout
            _open.add(self)

    def select(self, expression: str, first: str = "") -> str:
        """Run the statements in `first`, then return the expression's value; NULL is empty."""
        # The tag is in two parts, so that an echo of the statement does not hold it.
        query = f"SELECT CONCAT_WS('', '{self.tag[:-1]}', '=', {expression});"
        return self.exchange(f"{first}\n{query}\n")

    def exchange(self, request: str) -> str:
        """Send a request whose last line of output is the tag and the answer."""
        with suppress(BrokenPipeError):
            os.write(self._stdin.fileno(), request.encode())
        self.preamble = []
        for raw in self._stdout:
            # No option undoes a threefold `verbose`, which draws a box around each answer.
            line = raw.decode(errors="replace").strip("| \t\r\n")
            if line.startswith(self.tag):
                return line.removeprefix(self.tag)
            self.preamble.append(line)
        raise exits.Failure(self._explain_exit(self._process.wait()))

    def _explain_exit(self, status: int) -> str:
        if status < 0:
            return f"{self._name} was killed by signal {-status}"
        if status == 0:
            return f"{self._name} ended without answering (is `execute` set in an option file?)"
        # MySQL's clients repeat the failed statement before their one line of error.
        errors = [line for line in self.preamble if line.startswith("ERROR ")]
        words = " ".join(errors[-1:] or self.preamble).split()
        return " ".join(words) or f"{self._name} exited with status {status}"

    def wait_for_hangup(self) -> None:
        """Wait until the client dies or its socket closes; return at once if we cannot see that.

        An idle client does not read its socket, so we watch a copy of it.
        """
        sockets.wait_for_hangup_of(self._process.pid)

    def close(self) -> None:
        self._stdin.close()
        try:
            self._process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            signals.send(-self._process.pid, signal.SIGKILL)
            self._process.wait()
        _open.discard(self)

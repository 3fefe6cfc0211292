"""A dialogue with a database's command-line client."""

import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from common.cli import exits
from common.process import executable, signals
from common.process.signals import signal

_GOODBYE_PATIENCE = 0.2

_starting = threading.Lock()
_started: list["subprocess.Popen[bytes]"] = []


def find(candidates: Sequence[str], package: str) -> str:
    """The client that SQLOCK_CLIENT names, or the first of the usual ones."""
    if named := os.environ.get("SQLOCK_CLIENT"):
        try:
            return executable.find(named)
        except executable.CannotStart as failure:
            raise exits.Failure(f"invalid SQLOCK_CLIENT: {failure}") from None
    for name in candidates:
        with suppress(executable.CannotStart):
            return executable.find(name)
    wanted = " or ".join(candidates)
    raise exits.Failure(f"no {wanted} client on PATH: install {package}, or set SQLOCK_CLIENT")


def descriptors_named_by(path: str) -> list[int]:
    """The one behind `<(...)`, which the keeper must not close."""
    directory, number = os.path.split(path)
    return [int(number)] if directory in ("/dev/fd", "/proc/self/fd") and number.isdecimal() else []


def end_all() -> None:
    """Kill every client, and let no other start: a call that timed out may be about to."""
    _starting.acquire()
    for process in _started:
        if process.poll() is None:
            signals.send(-process.pid, signal.SIGKILL)


class Client:
    def __init__(
        self, words: list[str], variables: dict[str, str], descriptors: Sequence[int] = ()
    ) -> None:
        self._name = os.path.basename(words[0])
        # An option file can make a client echo or print anything, but not this.
        self._nonce = os.urandom(8).hex()
        environment = {name: value for name, value in os.environ.items() if name != "SQLOCK_URL"}
        try:
            # In a session of its own: psql drops the lock on a Ctrl-C, and none may prompt.
            with _starting:
                self._process = subprocess.Popen(
                    words,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=environment | variables,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
                _started[:] = [each for each in _started if each.returncode is None]
                _started.append(self._process)
        except OSError as error:
            raise exits.cannot("run the client", words[0], error) from None
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        # What the client printed before its last answer.
        self.preamble: list[str] = []

    def ask(self, expression: str, first: str = "") -> str:
        """Run the statements in `first`, then return the expression's value; NULL is empty."""
        return self._exchange(
            f"{first}\nSELECT CONCAT_WS('', '{self._nonce}', '=', {expression});\n"
        )

    def _exchange(self, request: str) -> str:
        """Send a request whose last line of output is the nonce, `=` and the answer."""
        tag = f"{self._nonce}="
        with suppress(BrokenPipeError):
            os.write(self._requests.fileno(), request.encode())
        self.preamble = []
        for raw in self._replies:
            # No option undoes a threefold `verbose`, which draws a box around each answer.
            line = raw.decode(errors="replace").strip("| \t\r\n")
            if line.startswith(tag):
                return line.removeprefix(tag)
            self.preamble.append(line)
        raise exits.Failure(self._last_words())

    def _last_words(self) -> str:
        status = self._process.wait()
        if status < 0:
            return f"{self._name} was killed by signal {-status}"
        if status == 0:
            return f"{self._name} ended without answering (is `execute` set in an option file?)"
        # MySQL's clients repeat the failed statement before their one line of error.
        errors = [line for line in self.preamble if line.startswith("ERROR ")]
        words = " ".join(errors[-1:] or self.preamble).split()
        return " ".join(words) or f"{self._name} exited with status {status}"

    def close(self) -> None:
        self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GOODBYE_PATIENCE)
        if self._process.returncode is None:
            signals.send(-self._process.pid, signal.SIGKILL)
            self._process.wait()

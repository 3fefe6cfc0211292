"""What passes between sqlock and its keeper.

The keeper sends one byte when it has the lock, and otherwise speaks by its exit status. It is
sent `started PID`, `ended STATUS` and `hurry`; a bare end of file means that sqlock was KILLed,
and that its guard has gone too.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from common import program
from common.process import descriptors, executable, loop, processes, signals, tree
from common.process.launch import DeadMansSwitch
from common.process.signals import signal


class KeeperEnd:
    def __init__(self, messages: int, grants: int, switch: DeadMansSwitch) -> None:
        self.pid = 0
        self.status: int | None = None
        self.command_is_over = False
        self.is_hurried = False
        self.is_called_off = False
        self.disarm = switch.disarm
        self._grants = grants
        loop.Task(self._listen, messages)

    def grant(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._grants, b"!")

    def _listen(self, messages: int) -> None:
        started = None
        with open(messages) as lines:
            for word, *numbers in map(str.split, lines):
                if word == "started":
                    self.pid = int(numbers[0])
                    started = processes.find(self.pid)
                elif word == "ended":
                    self.status, self.command_is_over = int(numbers[0]), True
                else:
                    self.is_hurried = True
                loop.wake()
        self.is_called_off = True
        while started and self.status is None and started.is_alive():
            processes.wait_for_exit(self.pid)
        if started and self.status is None:
            tree.wait_for_killed(started.session)
        self.command_is_over = True


class CallerEnd:
    """Forks the keeper, which runs `keep` and exits with its status."""

    def __init__(self, keep: Callable[[KeeperEnd], int], spared: list[int]) -> None:
        """The keeper holds none of the caller's descriptors but stderr and those `spared`."""
        # The lock goes the moment that the keeper dies, and so must the command.
        self._switch = DeadMansSwitch()
        messages, self.messages = os.pipe()
        self._grants, grants = os.pipe()
        self._status = 0
        loop.start()
        self._pid = os.fork()
        if self._pid == 0:
            os.close(self.messages)
            os.close(self._grants)

            def become_keeper() -> int:
                _detach(spared)
                return keep(KeeperEnd(messages, grants, self._switch))

            program.end_with(become_keeper)
        os.close(messages)
        os.close(grants)
        self._exit = loop.Task(self._reap)

    def _reap(self) -> None:
        self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    @property
    def keeper_is_gone(self) -> bool:
        return self._exit.done

    def await_lock(self) -> bool:
        granted: list[bytes] = []
        loop.call(lambda: granted.append(os.read(self._grants, 1)))
        return bool(granted[0])

    def announce_command(self, foreground: bool) -> None:
        """In the child, before exec: at no moment may it run unknown to the keeper."""
        self._switch.arm(os.getpid(), foreground)
        os.write(self.messages, b"started %d\n" % os.getpid())

    def leave_switch_to_keeper(self) -> None:
        self._switch.let_go()

    def tell(self, message: str) -> None:
        with suppress(BrokenPipeError):
            os.write(self.messages, f"{message}\n".encode())

    def await_keeper(self) -> int:
        """Its exit status, or -N if signal N killed it."""
        loop.wait(lambda: self.keeper_is_gone)
        return self._status

    def close(self) -> None:
        """Once no command is running: have the lock freed at once, and wait for that."""
        self.tell("hurry")
        os.close(self.messages)
        self.await_keeper()


def _detach(spared: list[int]) -> None:
    os.setsid()
    executable.rename_process("lock-keeper")  # Out of the way of `pkill -STOP sqlock`.
    # At a shutdown everyone is sent TERM, and the command needs the lock until it has ended.
    for number in signals.FORWARDED:
        signal.signal(number, signal.SIG_IGN)
    loop.restore()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in filter(os.get_inheritable, descriptors.all_open()):
        if descriptor not in (2, *spared):
            os.dup2(nothing, descriptor, inheritable=False)

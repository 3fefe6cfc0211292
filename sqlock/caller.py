"""The process that the user started: it forks the keeper, and runs the command under its lock.

keeper.py describes the messages between the two.
"""

import os
from contextlib import suppress

from runutils.common import program
from runutils.common.cli import exits
from runutils.common.process import loop, programs, stack
from runutils.common.process.guard import GuardedChild
from runutils.common.process.launch import Command, DeadMansSwitch
from runutils.common.system import descriptors, proc, signals
from runutils.common.system.signals import signal
from runutils.sqlock.keeper import Keeper
from runutils.sqlock.settings import Settings


class Caller:
    def __init__(self, settings: Settings) -> None:
        programs.find(settings.command[0])
        self._settings = settings
        # The lock goes the moment that the keeper dies, and so must the command.
        self._switch = DeadMansSwitch()
        from_caller, self._to_keeper = os.pipe()
        self._from_keeper, to_caller = os.pipe()
        loop.start()
        if (pid := os.fork()) == 0:
            program.end_with(lambda: self._become_keeper(from_caller, to_caller))
        os.close(from_caller)
        os.close(to_caller)
        self._wait_status: list[int] = []
        self._keeper = loop.Task(lambda: self._wait_status.append(os.waitpid(pid, 0)[1]))

    def _become_keeper(self, from_caller: int, to_caller: int) -> int:
        """In the fork: leave the caller's session, signals and descriptors, and keep the lock."""
        os.close(self._to_keeper)
        os.close(self._from_keeper)
        os.setsid()
        proc.rename("lock-keeper")  # Out of the way of `pkill -STOP sqlock`.
        # At a shutdown everyone is sent TERM, and the command needs the lock until it has ended.
        for number in signals.FORWARDED:
            signal.signal(number, signal.SIG_IGN)
        loop.restore()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Of the caller's descriptors it keeps stderr, and the one behind `--defaults-file <(...)`.
        kept = descriptors.named_by(self._settings.defaults_file), 2
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in filter(os.get_inheritable, descriptors.all_open()):
            if descriptor not in kept:
                os.dup2(nothing, descriptor, inheritable=False)
        return Keeper(self._settings, self._switch).run(from_caller, to_caller)

    def run(self) -> int:
        try:
            return self._run_command() if self._wait_for_lock() else self._keeper_status()
        finally:
            self._send("release")
            os.close(self._to_keeper)
            loop.wait(lambda: self._keeper.done)

    def _wait_for_lock(self) -> bool:
        """Whether the keeper has taken the lock. If it cannot, it exits, and we read nothing."""
        received = bytearray()
        loop.call(lambda: received.extend(os.read(self._from_keeper, 1)))
        return bool(received)

    def _run_command(self) -> int:
        """Run the command until it ends or the keeper does, and tell the keeper how it went."""
        command = Command(self._settings.command, self._settings.foreground, is_job=True)
        child = GuardedChild(command, keep=[self._to_keeper], before_exec=self._announce_command)
        self._switch.let_go()
        loop.wait(lambda: child.ended or self._keeper.done)
        if not child.ended:
            child.terminate(signals.DEFAULT_SEQUENCE, self._settings.grace_if_gone)
        try:
            result = child.finish()
        except programs.CannotStart as failure:
            self._send(f"ended {failure.status}")
            if self._keeper.done and (status := self._keeper_status()):
                return status
            raise
        self._send(f"ended {result.status}")
        if result.told_to_end:
            self._send("release")
        return self._keeper_status() or result.exit

    def _announce_command(self) -> None:
        """In the child, before exec: at no moment may it run unknown to the keeper."""
        self._switch.arm(os.getpid(), self._settings.foreground)
        os.write(self._to_keeper, b"started %d\n" % os.getpid())

    def _send(self, message: str) -> None:
        with suppress(BrokenPipeError):
            os.write(self._to_keeper, f"{message}\n".encode())

    def _keeper_status(self) -> int:
        """Wait for the keeper and return its status. It explains its failures, unless killed."""
        loop.wait(lambda: self._keeper.done)
        status = os.waitstatus_to_exitcode(self._wait_status[0])
        if status < 0:
            stack.report("lock-lost")
            raise exits.Failure(f"lost the lock: its keeper process was killed by signal {-status}")
        return status

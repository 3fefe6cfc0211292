"""Job control for a command in a group of its own.

To the shell we are the job. The kernel stops the command when it touches the terminal, and only
then do we lend it, so that a pager beside us or xargs above us keeps the terminal otherwise.

    what happens                                what we do
    the command stops for the terminal          if our job has the terminal, lend it and continue
                                                the command; otherwise stop our whole job
    Ctrl-Z stops the command                    take the terminal back, and stop our whole job
    we are sent a stop signal                   forward it, and stop once the command has
    we are continued, as by `fg`                lend the terminal again, and continue the command
    a pager in our job stops for the terminal   take it back, and continue our job
    the command ends                            take the terminal back
"""

import fcntl
import os
import stat
from contextlib import suppress

from runutils.common.process import loop
from runutils.common.system import proc, processes, signals
from runutils.common.system.signals import signal

_WANTS_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


class JobControl:
    def __init__(self, group: int) -> None:
        # The signal that the command is stopped by, if it is.
        self.stopped = 0
        self._group = group
        self._stop_requested = 0
        self._lent = False
        self._lend_on_resume = False
        self._hung_up = False
        self._turn: loop.Task | None = None
        self._has_turn = False
        try:
            self._tty: int | None = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            self._tty = None

    def on_stop_request(self, number: int) -> None:
        """We were sent TSTP, TTIN or TTOU."""
        if number in _WANTS_TERMINAL and self._take_back():
            # A neighbour in our job, such as a pager, needs the terminal that we had lent.
            os.killpg(os.getpgrp(), signal.SIGCONT)
        elif self.stopped:
            self._suspend(number, whole_group=False)
        else:
            self._stop_requested = number
            signals.send(-self._group, number)

    def on_stopped(self, number: int) -> None:
        """The command has stopped by that signal: stop too, or give it the terminal."""
        self.stopped = number
        if self._stop_requested == signal.SIGTSTP and number in _WANTS_TERMINAL:
            self._stop_requested = 0  # It ignored that Ctrl-Z, and now wants the terminal.
        if self._stop_requested:
            self._suspend(self._stop_requested, whole_group=False)
        elif self._tty is None or number == signal.SIGSTOP:
            # Whoever stopped it will continue it, not us. Meanwhile the keys must reach someone.
            self._take_back()
        elif number == signal.SIGTSTP:
            self._suspend(number, whole_group=True)
        else:
            self._serve_terminal_request()

    def on_wake(self) -> None:
        """If another wrapper has just finished with the terminal, lend it to our command."""
        if self._turn and self._turn.done:
            self._turn, self._has_turn = None, True
            if self.stopped in _WANTS_TERMINAL:
                self._serve_terminal_request()

    def on_continue(self) -> None:
        """We were sent CONT: `fg`, `bg`, or the wrapper around us lending the terminal."""
        if self._lend_on_resume and self._has_turn and self._in_foreground():
            self._lend()
        self._resume_command()

    def close(self) -> bool:
        """The command has ended. Returns whether it held the terminal."""
        if self._lent and self._foreground_group() is None:
            # The terminal is gone, and the kernel tells only the group that held it.
            os.killpg(os.getpgrp(), signal.SIGHUP)
        held = self._take_back()
        if self._tty is not None:
            os.close(self._tty)
        return held

    def _resume_command(self) -> None:
        self.stopped = self._stop_requested = 0
        self._lend_on_resume = False
        signals.send(-self._group, signal.SIGCONT)

    def _serve_terminal_request(self) -> None:
        if not self._take_turn():
            return
        self._take_back()
        if self._in_foreground() or self._lent_by_neighbour():
            self._lend()
            self._resume_command()
        else:
            self._suspend(self.stopped, whole_group=True)

    def _take_turn(self) -> bool:
        """Whether it is our turn to use the terminal. If not, `on_wake` is called when it is.

        Wrappers in one job, as under xargs -P, take turns by locking one byte of /dev/tty.
        """
        if self._tty is None or self._has_turn or self._turn:
            return self._has_turn
        if stat.S_ISFIFO(os.fstat(0).st_mode):
            # The one ahead of us may be our writer, which cannot end until we have read.
            self._has_turn = True
            return True
        tty, byte = self._tty, os.getpgrp()
        try:
            fcntl.lockf(tty, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            with suppress(loop.NoThread):  # Without one, we share the terminal.
                self._turn = loop.Task(fcntl.lockf, tty, fcntl.LOCK_EX, 1, byte)
                return False
        except OSError:
            pass  # This system does not lock terminals.
        self._has_turn = True
        return True

    def _foreground_group(self) -> int | None:
        try:
            return None if self._tty is None else os.tcgetpgrp(self._tty)
        except OSError:
            return None

    def _in_foreground(self) -> bool:
        return self._foreground_group() == os.getpgrp()

    def _lent_by_neighbour(self) -> bool:
        """Whether the terminal is with the command of another wrapper in our job."""
        job = set(_members(os.getpgrp())) - set(proc.ancestors(os.getpid()))
        holders = _members(self._foreground_group())
        return bool(holders) and not job.isdisjoint(proc.ancestors(holders[0]))

    def _give_to(self, group: int) -> bool:
        if self._tty is None:
            return False
        try:
            os.tcsetpgrp(self._tty, group)  # Allowed from the background, as TTOU is blocked.
        except OSError:
            return False
        return True

    def _lend(self) -> None:
        self._lent = self._give_to(self._group)

    def _take_back(self) -> bool:
        """Reclaim the terminal that we lent, unless the shell has it. Returns whether we did."""
        lent, self._lent = self._lent, False
        holder = self._foreground_group()
        if not lent or holder is None:
            return False
        # The command may have passed it on, and been killed before it could take it back.
        if holder != self._group and not _stems_from_our_command(holder):
            return False
        return self._give_to(os.getpgrp())

    def _suspend(self, number: int, whole_group: bool) -> None:
        """Stop as the command has. The CONT that wakes us reaches `on_continue`."""
        self._lend_on_resume = self._take_back() or self.stopped in _WANTS_TERMINAL
        if signal.SIGCONT in signal.sigpending():
            return  # Resumed already; a stop signal would now cancel that.
        if whole_group:
            signals.send_to_rest_of_group(number)
        signals.act_on(number)
        if signal.SIGCONT not in signal.sigpending():
            self._go_on_as_orphan()

    def _go_on_as_orphan(self) -> None:
        """Carry on after a stop that the kernel dropped, as no shell is left to resume us."""
        if self.stopped in _WANTS_TERMINAL and not self._orphan_command():
            signals.send(-self._group, signal.SIGKILL if self._hung_up else signal.SIGHUP)
            self._hung_up = True
        self.on_continue()

    def _orphan_command(self) -> bool:
        """Leave the session, so that the command gets EIO from the terminal instead of stopping."""
        own_group = os.getpgrp()
        # A guard goes first. Left behind with its parent elsewhere in the session, it would undo
        # the group's orphaning, and a stop signal that is still pending there would take effect.
        for process in processes.living():
            if process.parent == os.getpid() and process.group == own_group:
                os.setpgid(process.pid, process.pid)
        try:
            os.setpgid(0, self._group)  # The leader of a group may not start a session.
        except OSError:
            return False
        try:
            os.setsid()
        except OSError:
            os.setpgid(0, own_group)
            return False
        return True


def _members(group: int | None) -> list[int]:
    return [process.pid for process in processes.living() if process.group == group]


def _lineage(pid: int) -> list[int]:
    return [pid, *proc.ancestors(pid)]


def _stems_from_our_command(group: int) -> bool:
    """Whether that process group was started by our command, and not by the shell."""
    lineages = [_lineage(pid) for pid in _members(group)]
    if not lineages or os.getpid() in lineages[0]:
        return True
    # Orphans lead neither to us nor to the session's leader, as the shell and its jobs do.
    # That tells them apart only where we can trace ourselves to the leader.
    leader = os.getsid(0)
    return leader in _lineage(os.getpid()) and not any(leader in each for each in lineages)

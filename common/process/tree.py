"""A command and all its descendants: ending them, and waiting for them to end.

No call lists a process's descendants, so we find them in the process table: by their parents, by
their groups, and by having seen them before. A process whose parent has died and that has left its
group can be found only in that last way. So look before doing anything that may orphan one.

Each process is remembered with its start time, so that a stranger with a reused pid is never hit.
"""

import errno
import os
import time

from runutils.common.cli import messages
from runutils.common.process import loop
from runutils.common.system import proc, signals
from runutils.common.system.processes import Process, find, living, wait_for_exit
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

_POLL_INTERVAL = 0.05
# A process in uninterruptible sleep outlasts KILL for as long as its device does not answer.
_KILL_TIMEOUT = 5.0
# A process leaves a group without a sign, so we look again this often.
_RECHECK = 1.0

# The processes that we have said we cannot signal.
_reported: set[tuple[int, str]] = set()


def report_unreachable(members: list[Process]) -> list[Process]:
    """Those that we may not signal, as after sudo. One line names the first of any new ones."""
    found = [each for each in members if not signals.send(each.pid, 0)]
    if new := [each for each in found if each.identity not in _reported]:
        # Its children are in the same plight, and would only repeat the line.
        if not any(each.identity in _reported for each in found):
            cause = os.strerror(errno.EPERM)
            messages.say(f"cannot signal {new[0].describe()}: {cause}; it has to end by itself")
        _reported.update(each.identity for each in new)
    return found


def wait_for_killed(session: int) -> None:
    """Wait for a KILL to work its way down a stack, where each wrapper's death kills the next."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    while dying := [each for each in living() if each.session == session and each.was_killed()]:
        if not (left := loop.remaining(deadline)):
            return
        wait_for_exit(dying[0].pid, left)


class Tree:
    """A process, its group, and their descendants, remembered even once they are orphaned."""

    def __init__(self, *roots: int, leads_group: bool = True, leads_session: bool = False) -> None:
        self._groups = set(roots if leads_group else ())
        self._sessions = set(roots if leads_session else ())
        self._known = {process.identity for process in map(find, roots) if process}
        self.members()

    def members(self) -> list[Process]:
        """Look again, and return those that are alive."""
        members: dict[int, Process] = {}
        others = [process for process in living() if process.pid != os.getpid()]
        # Each round finds one more generation.
        while added := [process for process in others if self._belongs(process, members)]:
            members.update((process.pid, process) for process in added)
            self._groups.update(process.pid for process in added if process.group == process.pid)
            others = [process for process in others if process.pid not in members]
        self._known = {process.identity for process in members.values()}
        # The number of an empty group is free for a stranger to take.
        self._groups &= {process.group for process in members.values()}
        return list(members.values())

    def _belongs(self, process: Process, members: dict[int, Process]) -> bool:
        return (
            process.identity in self._known
            or process.parent in members
            or process.group in self._groups
            or process.session in self._sessions
        )

    def end(
        self,
        sequence: "Sequence[int]",
        grace: float,
        send: "Callable[[int], object]",
        waits_for_all: bool = True,
    ) -> None:
        """Polite signals go through `send`, `grace` apart; KILL reaches whatever is left.

        With `waits_for_all`, also wait for the processes that we may not signal.
        """
        for number in sequence[:-1]:
            send(number)
            send(signal.SIGCONT)
            messages.log(f"sent SIG{signals.name(number)}")
            if self._wait_until_gone(grace):
                return
        if self._kill():
            messages.log("sent SIGKILL")
        deadline = time.monotonic() + _KILL_TIMEOUT
        while not self._wait_until_gone(_POLL_INTERVAL):
            self._kill()
            if waits_for_all and (unreachable := report_unreachable(self.members())):
                loop.call(wait_for_exit, unreachable[0].pid)
            elif time.monotonic() >= deadline:
                return

    def _kill(self) -> bool:
        members = self.members()
        for group in self._groups - {os.getpgrp()}:
            signals.send(-group, signal.SIGKILL)
        for process in members:
            signals.send(process.pid, signal.SIGKILL)
        return bool(members)

    def _wait_until_gone(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while members := self.members():
            if not loop.remaining(deadline):
                return False
            loop.call(wait_for_exit, members[0].pid, loop.remaining(deadline))
        return True


def groups_of(pid: int) -> set[int]:
    """The command's group and those of its descendants, but for daemons, which left the session."""
    session = os.getsid(0)
    members = Tree(pid).members()
    return {pid, *(each.group for each in members if each.session == session)} - {os.getpgrp()}


def signal_groups(groups: set[int], number: int) -> None:
    """Signal what a command left. An interrupt becomes TERM, as sh's `&` jobs ignore those."""
    for group in groups:
        signals.send(-group, signal.SIGTERM if number in signals.INTERRUPTS else number)


def wait_until_empty(groups: set[int]) -> None:
    """Also removes each group from the set as it empties, since its number is then free."""
    hint_at = loop.deadline_after(_RECHECK if os.isatty(2) else None)
    while members := [each for each in living() if each.group in groups]:
        groups.intersection_update(each.group for each in members)
        report_unreachable(members)
        if loop.remaining(hint_at) == 0:
            hint_at = None
            messages.say(f"keeping the lock until {members[0].describe()} ends (Ctrl-C sends TERM)")
        loop.call(wait_for_exit, members[0].pid, _RECHECK)


def take_over(pid: int, groups: set[int], foreground: bool) -> None:
    """In a guard: pass signals on to the command, and return when the lock may be freed."""
    command = find(pid)

    def forward(number: int, _from_terminal: bool) -> None:
        if number == signal.SIGCHLD:
            return
        if not (command and command.is_alive()):
            signal_groups(groups, number)
            return
        if number in signals.ENDING and not foreground:
            groups.update(groups_of(pid))
        signals.send(pid if foreground else -pid, number)

    # What the group was sent until now, the wrapper has passed on.
    while pending := signal.sigpending():
        signal.sigwait(pending)
    loop.add_listener(forward)
    while command and command.is_alive():
        loop.call(wait_for_exit, pid)
    # With our wrapper dead, a gate that started since could not tell that it was under a lock.
    left = (each for each in living() if each.group == pid)
    if any(proc.name_of(each.pid) == "lock-guard" for each in left):
        groups.add(pid)
    wait_until_empty(groups)
    wait_for_killed(os.getsid(0))

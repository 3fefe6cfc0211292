"""Running a command under a lock, which must last for as long as the command does.

A guard is a second process in the wrapper's group. It shares the lock and the dead man's switch,
and sleeps. If the wrapper alone is KILLed, it takes over; if the group is, the switch fires.

Under another lock the guard leaves the switch to the wrapper, so KILL of that kills the command.
The outer wrapper would take its own command to have ended, and free its lock over a running job.
"""

import os
import sys

from runutils.common import suite
from runutils.common.process import loop
from runutils.common.process.child import Child, Result
from runutils.common.process.launch import Command, DeadMansSwitch
from runutils.common.system import descriptors, proc, signals
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class GuardedChild(Child):
    """A child with a guard. Once told to end, `finish` also waits for its groups to empty."""

    def __init__(
        self,
        command: Command,
        keep: "Sequence[int]",
        before_exec: "Callable[[], None]",
        share: "Callable[[], None]" = lambda: None,
        release: "Callable[[], None]" = lambda: None,
    ) -> None:
        """The guard holds the descriptors in `keep`, and calls `share` as it starts.

        If we die, it waits for the command and then calls `release`.
        """

        def announce() -> None:
            self._tell_guard([os.getpid()])
            before_exec()

        # Gates inside know us by name, and some launchers leave us the interpreter's.
        proc.rename(os.path.basename(sys.argv[0]))
        is_nested = any(proc.name_of(pid) in suite.GUARDED for pid in proc.visible_ancestors())
        switch = DeadMansSwitch()
        self._groups: set[int] = set()
        reader, self._to_guard = os.pipe()
        loop.start()
        self._guard = os.fork()
        if self._guard == 0:
            try:
                if is_nested:
                    switch.let_go()
                descriptors.close_all_but([reader, *keep, *switch.ends])
                proc.rename("lock-guard")  # Out of the way of a pkill by name.
                share()
                # The wrapper sends the command's pid and then groups to wait for, until it dies.
                with open(reader, "rb") as pipe:
                    pids = list(map(int, pipe.read().split()))
                if pids:
                    from runutils.common.process import tree

                    if is_nested:
                        tree.signal_groups(set(pids[1:]), signal.SIGKILL)
                    tree.take_over(pids[0], set(pids[1:]), command.foreground)
                    release()
                    switch.disarm()
            finally:
                os._exit(0)
        self._from_wrapper = reader  # Kept open, so that a dead guard raises no PIPE.
        try:
            super().__init__(command, before_exec=announce, switch=switch)
        except BaseException:
            self._dismiss_guard()
            raise

    def finish(self, timeout: float | None = None) -> Result:
        try:
            return super().finish(timeout)
        finally:
            self._dismiss_guard()

    def _wait_for_end(self) -> None:
        super()._wait_for_end()
        if self.told_to_end and not self._foreground:
            from runutils.common.process import tree

            self._note_groups()
            tree.wait_until_empty(self._groups)

    def _forward(self, number: int, from_terminal: bool) -> None:
        if self.ended and self._groups:
            from runutils.common.process import tree

            tree.signal_groups(self._groups, number)
            return
        if number in signals.ENDING and not self._foreground:
            self._note_groups()
        super()._forward(number, from_terminal)

    def _note_groups(self) -> None:
        """Remember the groups of nested wrappers' commands, while their parents lead to them."""
        from runutils.common.process import tree

        found = tree.groups_of(self.pid) - self._groups
        self._groups |= found
        self._tell_guard(list(found))

    def _tell_guard(self, pids: list[int]) -> None:
        os.write(self._to_guard, b"".join(b"%d " % pid for pid in pids))

    def _dismiss_guard(self) -> None:
        os.kill(self._guard, signal.SIGKILL)
        os.waitpid(self._guard, 0)
        os.close(self._to_guard)
        os.close(self._from_wrapper)

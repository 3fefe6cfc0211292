"""Watching a running command: passing signals on to it, and learning how it ended.

The command leads a process group of its own, so that one signal reaches its children too. Whoever
signals the wrapper means the command, so each signal is forwarded to that group, and the wrapper
itself goes on waiting. HUP, INT, QUIT and TERM also *tell the wrapper to end*: once the command is
over it starts nothing more, and stores nothing.

A signal that stops a job is not simply forwarded, as the shell must see the wrapper stop too; see
`terminal`. If the wrapper is KILLed, the `DeadMansSwitch` has the kernel kill the group.
"""

import os

from runutils.common.cli import exits, messages
from runutils.common.process import loop, stack
from runutils.common.process.launch import Command, DeadMansSwitch, Launch
from runutils.common.system import signals
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Protocol

    from runutils.common.process.terminal import JobControl
    from runutils.common.process.tree import Tree

    class Output(Protocol):
        """Where a command's output goes, if not to our own streams; see `streams.capture`."""

        def open(self) -> dict[int, int]: ...
        def variables(self) -> dict[str, str]: ...
        def notes(self) -> list[int]: ...
        def start(self, pid: int, send: Callable[[int], object]) -> None: ...
        def resize(self) -> None: ...
        def drain(self, timeout: float | None, give_up: Callable[[], bool]) -> bool: ...
        def check(self) -> bool: ...


class Result:
    """How a run ended."""

    # As a shell reports it, but 124 if we had to end the command and it exited with 0.
    status = 0
    # What a policy returns to end as the command did: `status`, or -N to die of signal N.
    exit = 0
    # The first signal that asked us to end while the command ran, or 0.
    told_to_end = 0
    # False if the command was a wrapper of ours whose own command could not start.
    started = True
    # "whole"; "partial" if its reader left or its pipe was left open; "late" if we stopped waiting.
    output = "whole"

    @property
    def cut_short(self) -> bool:
        """Whether the command died of a signal that was meant to end us too."""
        return bool(self.told_to_end) and self.status > exits.SIGNALLED


class Child:
    """The one way to run a command: start it, maybe `wait` or `terminate`, always `finish`."""

    def __init__(
        self,
        command: Command,
        output: "Output | None" = None,
        *,
        stdin: int | None = None,
        before_exec: "Callable[[], None] | None" = None,
        switch: DeadMansSwitch | None = None,
        start_threads: "Callable[[], None] | None" = None,
    ) -> None:
        """The new process calls `before_exec`, but only once we have called `start_threads`."""
        self.ended = False
        # The signals so far that asked us to end.
        self.told_to_end: list[int] = []
        self._launch = Launch(command, switch)
        self._foreground = command.foreground
        self._is_job = command.is_job
        self._output = output
        self._status = self._killed_by = 0
        self._terminated = False
        self._forwarded: set[int] = set()
        self._withheld: set[int] = set()
        self._job: JobControl | None = None
        self._tree: Tree | None = None

        def get_ready(pid: int) -> None:
            self.pid = pid
            if output:
                output.start(pid, self.send)
            if start_threads:
                start_threads()

        loop.start()
        streams = {} if stdin is None else {0: stdin}
        if output:
            streams |= output.open()
            command.variables |= output.variables()
            self._launch.notes = output.notes()
        has_threads = output or start_threads
        self.pid = self._launch.start(streams, before_exec, get_ready if has_threads else None)
        loop.add_listener(self._on_signal)
        messages.log(f"started pid {self.pid}: {' '.join(command.words)}")

    def send(self, number: int) -> bool:
        """Signal the command's group. False if we are not allowed to."""
        if self._foreground:
            return self.ended or signals.send(self.pid, number)
        return signals.send(-self.pid, number)

    def withhold(self, number: int) -> None:
        """Do not forward that signal: the caller decides what it means."""
        self._withheld.add(number)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the command ended in that time."""
        return loop.wait(lambda: self.ended, timeout)

    def tree(self) -> "Tree":
        """The command and its descendants, which are remembered from the first call on."""
        if self._tree is None:
            from runutils.common.process.tree import Tree

            self._tree = Tree(self.pid, leads_group=not self._foreground)
        return self._tree

    def terminate(self, sequence: "Sequence[int]", grace: float) -> None:
        """Send the signals, `grace` apart, until nothing of the command's tree is left."""
        self._terminated = True
        self.tree().end(sequence, grace, self.send)

    def finish(self, timeout: float | None = None) -> Result:
        """Wait for the command, and then up to `timeout` for its output."""
        result = Result()
        try:
            self._wait_for_end()
            drained = not self._output or self._drain(self._output, timeout)
        finally:
            loop.remove_listener(self._on_signal)
        self._launch.close(self._status)
        messages.log(f"pid {self.pid} exited with status {self._status}")
        if self._killed_by and self._is_job:
            stack.report("killed")
        if self._output and not self._check(self._output):
            result.output = "partial"
        if not drained:
            result.output = "late"
        result.status = self._status
        if self._terminated and self._status == 0:
            result.status = exits.TIMED_OUT
        # A shell leaves its loop only for a command that died of the interrupt, so we must too.
        shares_interrupt = (
            self._killed_by in signals.INTERRUPTS and self._killed_by in self.told_to_end
        )
        result.exit = -self._killed_by if shares_interrupt else result.status
        result.told_to_end = self.told_to_end[0] if self.told_to_end else 0
        result.started = not self._launch.is_start_failure(self._status)
        return result

    def _check(self, output: "Output") -> bool:
        try:
            return output.check()
        except exits.Failure:
            if self._is_job:
                stack.report("failed")  # If the command died of PIPE, that was our fault's doing.
            raise

    def _wait_for_end(self) -> None:
        self.wait()
        if self._status == exits.SIGNALLED + signal.SIGKILL:
            from runutils.common.process import tree

            tree.wait_for_killed(os.getsid(0))

    def _drain(self, output: "Output", timeout: float | None) -> bool:
        """Wait for the rest of the output, until one more signal tells us to end."""
        signals_so_far = len(self.told_to_end)
        if signals_so_far and self._status > exits.SIGNALLED:
            timeout = 0  # The command was cut short, so its output is not whole in any case.
        if output.drain(timeout, lambda: len(self.told_to_end) > signals_so_far):
            return True
        if self.told_to_end and not self._killed_by:
            self._record_death(self.told_to_end[-1])  # Output was lost, so this is no success.
        return False

    def _on_signal(self, number: int, from_terminal: bool) -> None:
        if number == signal.SIGCHLD:
            self._collect()
        elif number in signals.STOPS:
            if self.ended or self._foreground:
                if not from_terminal:
                    self.send(number)
                signals.act_on(number)
            else:
                self._job_control().on_stop_request(number)
        elif number == signal.SIGCONT and self._job:
            self._job.on_continue()
        elif number not in self._withheld:
            self._forward(number, from_terminal)

    def _forward(self, number: int, from_terminal: bool) -> None:
        if number in signals.ENDING:
            self.told_to_end.append(number)
        if number == signal.SIGWINCH and self._output:
            self._output.resize()
        # In our own group, the command has had the terminal's signal already.
        if not (self._foreground and from_terminal and number in signals.FROM_KEYBOARD):
            self._forwarded.add(number)
            if not self.send(number) and signals.asks_to_end(number):
                from runutils.common.process import tree

                tree.report_unreachable(self.tree().members())
        if number in signals.ENDING and self._job and self._job.stopped:
            self.send(signal.SIGCONT)

    def _job_control(self) -> "JobControl":
        if self._job is None:
            from runutils.common.process.terminal import JobControl

            self._job = JobControl(self.pid)
        return self._job

    def _collect(self) -> None:
        """Take each change in the command's state: a stop, a continuation or its end."""
        changes = os.WNOHANG if self._foreground else os.WNOHANG | os.WUNTRACED | os.WCONTINUED
        while not self.ended:
            pid, status = os.waitpid(self.pid, changes)
            if not pid:
                break
            if os.WIFSTOPPED(status):
                self._job_control().on_stopped(os.WSTOPSIG(status))
            elif os.WIFCONTINUED(status):
                self._job_control().stopped = 0
            else:
                self._on_end(status)
        if self._job and not self.ended:
            self._job.on_wake()

    def _on_end(self, status: int) -> None:
        self.ended = True
        if os.WIFSIGNALED(status):
            self._record_death(os.WTERMSIG(status))
        else:
            self._status = os.WEXITSTATUS(status)
        job, self._job = self._job, None
        held_terminal = job is not None and job.close()
        if not self.told_to_end:
            self._infer_request_to_end(held_terminal)

    def _infer_request_to_end(self, held_terminal: bool) -> None:
        """A status of 128+N can tell us to end, although no ENDING signal has reached us.

        - The command had the terminal, so Ctrl-C reached it alone.
        - It died of another fatal signal that we forwarded, such as XCPU.
        """
        number = self._status - exits.SIGNALLED
        if held_terminal and number in signals.INTERRUPTS:
            self.told_to_end.append(number)
            if self._killed_by:
                signals.send_to_rest_of_group(number)  # The script around us must hear it too.
        elif number in self._forwarded and signals.asks_to_end(number):
            self.told_to_end.append(number)

    def _record_death(self, number: int) -> None:
        self._killed_by, self._status = number, exits.SIGNALLED + number

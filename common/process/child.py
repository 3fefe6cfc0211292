"""The one way to run a command: in a group of its own, with us standing in for it outside."""

import errno
import os

from common import program
from common.cli import exits
from common.process import command, loop, signals
from common.process.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import NoReturn

    from common.process.terminal import JobControl
    from common.streams.pump import Pump, Sink


class Child:
    """Start it, optionally `wait` and `terminate`, and always `finish`."""

    def __init__(
        self,
        arguments: list[str],
        *,
        stdin: int | None = None,
        stdout: "Sink | None" = None,
        stderr: "Sink | None" = None,
        before_exec: "Callable[[], None] | None" = None,
        foreground: bool = False,
        pty: bool = False,
    ) -> None:
        """A stream with no sink is inherited; one sink for both is one pipe."""
        self.path = command.find(arguments[0])
        # Which of our wrappers the command is, if any.
        self.wrapper = command.wrapper_at(self.path)
        self.foreground = foreground
        self._before_exec = before_exec
        self.ended = False
        self.status = 0
        # The signal that killed it, and those that asked for it to end.
        self.killed_by = 0
        self.told_to_end: list[int] = []
        # Whether the sinks got all that it wrote, and whether we gave up waiting for that.
        self.complete = self.abandoned = False
        self._job: JobControl | None = None
        self._pumps: list[Pump] = []
        self._terminals: list[int] = []

        loop.start()
        streams = {} if stdin is None else {0: stdin}
        sources: dict[Sink, tuple[int, int]] = {}
        for number, sink in ((1, stdout), (2, stderr)):
            if sink is not None and number not in program.closed_streams:
                if sink not in sources:
                    sources[sink] = self._open_terminal() if pty else os.pipe()
                streams[number] = sources[sink][1]
        # Carries errno if exec fails, which an exit status could not tell from the command's own.
        self._report, self._report_writer = os.pipe()
        self.pid = self._fork(arguments, streams)
        loop.listeners.append(self._on_signal)
        exits.log(f"started pid {self.pid}: {' '.join(arguments)}")
        if sources:
            self._start_pumps(sources, pty)

    def _open_terminal(self) -> tuple[int, int]:
        from common.process import terminal

        master, slave = terminal.open_for_output()
        self._terminals.append(master)
        return master, slave

    def _fork(self, arguments: list[str], streams: dict[int, int]) -> int:
        become: Callable[[str, list[str]], object] = command.become
        if self.wrapper:
            from common.process import stacks

            become = stacks.way_to_become(self.wrapper, self.path, arguments)
        try:
            pid = os.fork()
        except OSError as error:
            raise exits.cannot("fork", arguments[0], error) from None
        if pid == 0:
            self._become_command(arguments, streams, become)
        if not self.foreground:
            try:
                os.setpgid(pid, pid)  # Both sides do it, so that neither waits for the other.
            except OSError:
                pass
        os.sched_yield()  # The child is often queued behind us, and our next steps can wait.
        return pid

    def _become_command(
        self,
        arguments: list[str],
        streams: dict[int, int],
        become: "Callable[[str, list[str]], object]",
    ) -> "NoReturn":
        try:
            if not self.foreground:
                os.setpgid(0, 0)
            for number, descriptor in streams.items():
                os.dup2(descriptor, number)
            if self._before_exec:
                self._before_exec()
            loop.restore()
            become(self.path, arguments)
        except OSError as error:
            os.write(self._report_writer, bytes([error.errno or errno.EINVAL]))
        finally:
            os._exit(exits.CANNOT_RUN)

    def _start_pumps(self, sources: "dict[Sink, tuple[int, int]]", pty: bool) -> None:
        from common.streams.pump import Ending, Pump

        self._ending = Ending()
        # Closing a terminal raises no SIGPIPE, as closing a pipe would have.
        on_reader_gone = (lambda: self.send(signal.SIGPIPE)) if pty else None
        for sink, (source, writer) in sources.items():
            os.close(writer)
            sink.begin(self.pid, source)
            self._pumps.append(Pump(source, sink, self._ending, on_reader_gone))

    def send(self, number: int) -> None:
        if not self.foreground:
            signals.send(-self.pid, number)
        elif not self.ended:
            signals.send(self.pid, number)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the command ended in that time."""
        return loop.wait(lambda: self.ended, timeout)

    def terminate(self, sequence: "Sequence[int]", grace: float) -> None:
        """Walk the signals, `grace` apart, until nothing of the command's tree is left."""
        from common.process.processes import Tree

        tree = Tree(self.pid, leads_group=not self.foreground)
        tree.end(sequence, grace, self.send)
        self.wait()

    def finish(self, timeout: float | None = None) -> int:
        """Wait for the command, and then up to `timeout` for its output. Returns `status`."""
        try:
            self.wait()
            if self._pumps:
                self._drain(timeout)
        finally:
            loop.listeners.remove(self._on_signal)
        os.close(self._report_writer)
        code = os.read(self._report, 1) if self.status == exits.CANNOT_RUN else b""
        os.close(self._report)
        if code:
            raise command.cannot_start(self.path, code[0])
        exits.log(f"pid {self.pid} exited with status {self.status}")
        for pump in self._pumps:
            pump.task.check()
        if any(pump.left_open for pump in self._pumps):
            exits.say("the command ended, but its output pipe was left open; not waiting for more")
        self.complete = bool(self._pumps) and all(pump.complete for pump in self._pumps)
        return self.status

    def _drain(self, timeout: float | None) -> None:
        def drained() -> bool:
            return all(pump.task.done for pump in self._pumps)

        self._ending.begin()
        heard = len(self.told_to_end)
        if not self.cut_short:
            loop.wait(lambda: drained() or len(self.told_to_end) > heard, timeout)
        if loop.wait(drained, loop.PARTING_GRACE):
            os.close(self._ending.descriptor)
            return
        self.abandoned = True
        for pump in self._pumps:
            pump.abandoned = True
        if self.told_to_end and not self.killed_by:
            self._record_death(self.told_to_end[-1])

    @property
    def cut_short(self) -> bool:
        """Whether it died of a signal that was meant to end us too."""
        return bool(self.told_to_end) and self.status > exits.SIGNALLED

    @property
    def outcome(self) -> int:
        """What a wrapper returns to end as the command did."""
        interrupted = self.killed_by in signals.INTERRUPTS and self.killed_by in self.told_to_end
        return -self.killed_by if interrupted else self.status

    def _on_signal(self, number: int, from_terminal: bool) -> None:
        if number == signal.SIGCHLD:
            self._collect()
        elif number in signals.STOPS:
            if self.ended or self.foreground:
                if not from_terminal:
                    self.send(number)
                signals.act_on(number)
            else:
                self._job_control().on_stop_request(number)
        elif number == signal.SIGCONT and self._job:
            self._job.on_continue()
        else:
            self._forward(number, from_terminal)

    def _forward(self, number: int, from_terminal: bool) -> None:
        if number in signals.ENDING:
            self.told_to_end.append(number)
        if number == signal.SIGWINCH and self._terminals:
            from common.process import terminal

            for master in self._terminals:
                terminal.copy_size(master)
        # In our own group, the command has had the terminal's signal already.
        if not (self.foreground and from_terminal and number in signals.FROM_KEYBOARD):
            self.send(number)
        if number in signals.ENDING and self._job and self._job.stopped:
            self.send(signal.SIGCONT)

    def _job_control(self) -> "JobControl":
        if self._job is None:
            from common.process.terminal import JobControl

            self._job = JobControl(self.pid)
        return self._job

    def _collect(self) -> None:
        changes = os.WNOHANG if self.foreground else os.WNOHANG | os.WUNTRACED | os.WCONTINUED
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
            self.status = os.WEXITSTATUS(status)
        job, self._job = self._job, None
        interrupt = self.status - exits.SIGNALLED
        if job and job.close() and interrupt in signals.INTERRUPTS and not self.told_to_end:
            # The key reached the command alone. The script around us must hear it too.
            self.told_to_end.append(interrupt)
            if self.killed_by:
                signals.send_to_rest_of_group(interrupt)

    def _record_death(self, number: int) -> None:
        self.killed_by, self.status = number, exits.SIGNALLED + number


def run(
    arguments: list[str], foreground: bool, before_exec: "Callable[[], None] | None" = None
) -> int:
    """Run a command that we need not watch, and return its `outcome`."""
    child = Child(arguments, before_exec=before_exec, foreground=foreground)
    child.finish()
    return child.outcome

"""Starting a command: forking, and making the new process ready for exec.

The new process goes through these steps, in this order:

1. It moves to a process group of its own, and arms the dead man's switch for that group.
2. It waits until the wrapper has started the threads that will serve it.
3. It reports its start to the stack, and puts signals back as the wrapper's caller set them.
4. It execs the command. If that is another wrapper of this installation, it calls that tool's
   `main` instead, which saves starting Python again. The two are then *fused*.

So at no moment can a KILL of the wrapper leave the command running. If exec fails, the new process
writes the errno to a pipe and exits with 126.
"""

import os
import sys

from runutils.common import suite
from runutils.common.cli import exits
from runutils.common.cli.options import Tool
from runutils.common.process import loop, programs, stack
from runutils.common.system import descriptors, proc
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from runutils.common.cli.options import Arguments

# The real path of the outermost wrapper's launcher, beside which are its installation's others.
_launcher = ""


def become(path: str, arguments: list[str]) -> "NoReturn":
    """Replace this process, or raise OSError."""
    # Python ignores these two for itself, and exec would pass that on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(path, arguments)
    except OSError as error:
        if not programs.is_plain_script(path, error):
            raise
    os.execv("/bin/sh", ["/bin/sh", path, *arguments[1:]])


def _prepare_to_fuse(name: str, path: str, words: list[str]) -> bool:
    """Whether the wrapper at that path can run in a fork of our interpreter. If so, load it."""
    global _launcher
    if os.environ.get("RUNUTILS_FUSE") == "0":
        return False
    _launcher = _launcher or os.path.realpath(sys.argv[0])
    scripts, outermost = os.path.split(_launcher)
    try:
        is_installed_with_us = os.path.samefile(path, f"{scripts}/{name}")
    except OSError:
        return False
    if not (is_installed_with_us and _fuses(outermost) and _fuses(name)):
        return False
    # After a fork, an import must also copy each page that it touches. So the outermost wrapper
    # loads all that the words suggest; a wrong guess only wastes a little time.
    for word in words:
        Tool.load(word.rpartition("/")[2])
    return True


def _fuses(name: str) -> bool:
    tool = Tool.load(name)
    return tool is not None and tool.fuses


def _become_tool(name: str, path: str, words: list[str]) -> "NoReturn":
    """Call the tool's `main`, with descriptors, name and arguments as exec would leave them."""
    descriptors.close_as_exec_would()
    proc.rename(path.rpartition("/")[2])
    sys.argv = [path, *words[1:]]
    sys.exit(sys.modules[suite.COMMANDS[name]].main())


class Program:
    """The file that a name stands for, and which of our tools it is, if any. Or CannotStart."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = programs.find(name)
        self.tool = programs.tool_at(self.path)


class Command:
    """What to run. It leads a new process group, unless `foreground` leaves it in ours.

    `is_job` marks a wrapper's own command, whose starts are reported, as a hook's are not.
    `session` gives it a session of its own. With `spawn_env`, a copy of our environment that was
    encoded once, it starts by posix_spawn, in half the time. The price is that it outlives us if we
    are KILLed during that call, and that glibc leaves it signals 32 and 33 ignored.
    `program` saves the search for its first word.
    """

    def __init__(
        self,
        words: list[str],
        foreground: bool = False,
        *,
        is_job: bool = False,
        variables: dict[str, str] | None = None,
        spawn_env: dict[bytes, bytes] | None = None,
        session: bool = False,
        program: Program | None = None,
    ) -> None:
        self.words = words
        self.foreground = foreground
        self.variables = variables or {}
        self.is_job = is_job
        self.spawn_env = spawn_env
        self.session = session
        self.program = program

    @classmethod
    def given(cls, arguments: "Arguments") -> "Command":
        """The one on a wrapper's command line."""
        return cls(arguments.command(), arguments.has("--foreground"), is_job=True)


class DeadMansSwitch:
    """Has Linux KILL a command once every process that holds this is dead. Elsewhere it is idle.

    It is a pipe whose ends each ask for KILL as their I/O signal, sent when the other closes.
    """

    def __init__(self) -> None:
        self.ends: tuple[int, ...] = os.pipe()

    def arm(self, pid: int, foreground: bool) -> None:
        """Call it in the command's process before exec, so as to leave no moment uncovered."""
        for end in self.ends:
            descriptors.signal_on_io(end, signal.SIGKILL, pid if foreground else -pid)

    def disarm(self) -> None:
        for end in self.ends:
            descriptors.stop_signalling(end)
        self.let_go()

    def let_go(self) -> None:
        """Leave it to its other holders."""
        for end in self.ends:
            os.close(end)
        self.ends = ()


class Launch:
    """One start of a command. Making it raises CannotStart if there is nothing to run."""

    def __init__(self, command: Command, switch: DeadMansSwitch | None = None) -> None:
        self._command = command
        program = command.program or Program(command.words[0])
        self._path, self._tool = program.path, program.tool
        self._switch = switch or DeadMansSwitch()
        self._errors: tuple[int, ...] = ()
        # The descriptors of the notes on the command's pipes; see `stack`.
        self.notes: list[int] = []
        self._may_be_wrapper = bool(self._tool) or stack.may_be_wrapper(command.words)
        self._fuses = bool(self._tool) and _prepare_to_fuse(self._tool, self._path, command.words)

    def start(
        self,
        streams: dict[int, int],
        before_exec: "Callable[[], None] | None" = None,
        get_ready: "Callable[[int], None] | None" = None,
    ) -> int:
        """Start it with those descriptors, by the numbers that it gets them at. Returns its pid.

        The new process calls `before_exec`. We call `get_ready` with its pid, to start the threads
        that serve it. It waits for that, so that it has done nothing if we cannot.
        """
        if not before_exec and (pid := self._spawn(streams)):
            self._get_ready(pid, get_ready)
            return pid
        # Carries errno if exec fails, which an exit status could not tell from the command's own.
        self._errors = os.pipe()
        go_ahead = os.pipe() if get_ready else ()
        try:
            pid = self._fork(streams, before_exec, go_ahead)
            self._get_ready(pid, get_ready)
            if go_ahead:
                os.write(go_ahead[1], b"!")
        finally:
            for end in go_ahead:
                os.close(end)
        os.sched_yield()  # The child is often queued behind us, and our next steps can wait.
        return pid

    def _fork(
        self,
        streams: dict[int, int],
        before_exec: "Callable[[], None] | None",
        go_ahead: tuple[int, ...],
    ) -> int:
        try:
            pid = os.fork()
        except OSError as error:
            self.close(0)
            raise exits.cannot("fork", self._command.words[0], error) from None
        if pid == 0:
            self._exec(streams, before_exec, go_ahead)
        if not (self._command.foreground or self._command.session):
            try:
                os.setpgid(pid, pid)  # Both sides do it, so that neither waits for the other.
            except OSError:
                pass
        return pid

    def _get_ready(self, pid: int, get_ready: "Callable[[int], None] | None") -> None:
        try:
            if get_ready:
                get_ready(pid)
        except exits.Failure:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            self.close(0)
            raise

    def _spawn(self, streams: dict[int, int]) -> int:
        """Returns 0 if it takes a fork to start the command, or to tell why it cannot start."""
        command, mask = self._command, loop.mask_to_restore()
        if command.spawn_env is None or command.foreground or mask is None:
            return 0
        variables = {os.fsencode(key): os.fsencode(text) for key, text in command.variables.items()}
        place: dict[str, Any] = {"setsid": True} if command.session else {"setpgroup": 0}
        try:
            pid = os.posix_spawn(
                self._path,
                command.words,
                command.spawn_env | variables,
                file_actions=[(os.POSIX_SPAWN_DUP2, old, new) for new, old in streams.items()],
                setsigmask=mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
                **place,
            )
        except (OSError, NotImplementedError):
            return 0
        self._switch.arm(pid, foreground=False)
        return pid

    def _exec(
        self,
        streams: dict[int, int],
        before_exec: "Callable[[], None] | None",
        go_ahead: tuple[int, ...],
    ) -> "NoReturn":
        try:
            if self._command.session:
                os.setsid()
            elif not self._command.foreground:
                os.setpgid(0, 0)
            self._switch.arm(os.getpid(), self._command.foreground)
            for name, value in self._command.variables.items():
                os.environ[name] = value
            for number, descriptor in streams.items():
                os.dup2(descriptor, number)
            if go_ahead:
                os.close(go_ahead[1])
                if not os.read(go_ahead[0], 1):
                    os._exit(exits.FAILED)  # Our parent has died.
            if before_exec:
                before_exec()
            if self._command.is_job:
                self._enter_stack()
            loop.restore()
            if self._fuses:
                _become_tool(self._tool, self._path, self._command.words)
            become(self._path, self._command.words)
        except OSError as error:
            os.write(self._errors[1], bytes([error.errno or 0]))
        finally:
            os._exit(exits.CANNOT_RUN)

    def _enter_stack(self) -> None:
        """Report the start, and leave a wrapper further in what it needs to talk to us."""
        if stack.is_recorded():
            stack.report_start(self._may_be_wrapper)
        if self._may_be_wrapper:
            for descriptor in *stack.shared_descriptors(), *self.notes:
                os.set_inheritable(descriptor, True)

    def close(self, status: int) -> None:
        """The process has ended with that status. Raises CannotStart if exec had failed."""
        self._switch.disarm()
        if not self._errors:
            return
        os.close(self._errors[1])
        code = os.read(self._errors[0], 1) if status == exits.CANNOT_RUN else b""
        os.close(self._errors[0])
        if code:
            raise programs.cannot_start(self._path, code[0])

    def is_start_failure(self, status: int) -> bool:
        """Whether that status is a wrapper of ours saying that its own command could not start."""
        if not self._tool or status not in (exits.CANNOT_RUN, exits.NOT_FOUND):
            return False
        tool = Tool.load(self._tool)  # One that was installed apart from us cannot be asked.
        return tool is None or any(each.wraps for each in (tool, *tool.subcommands))

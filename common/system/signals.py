"""Signals: their names, the sets that wrappers act on, taking one, and dying of one."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
    from typing import NoReturn
else:
    try:
        import _signal as signal  # The public module imports enum, which doubles our start-up.
    except ImportError:
        import signal

INTERRUPTS = (signal.SIGINT, signal.SIGQUIT)
ENDING = (signal.SIGHUP, signal.SIGTERM, *INTERRUPTS)
# Programs use these in their ordinary work, so none of them says that a run should be over.
NOTICES = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH, signal.SIGPIPE)
FROM_KEYBOARD = (*INTERRUPTS, signal.SIGWINCH)
STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_NOT_FORWARDED = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGCONT, signal.SIGURG)
FORWARDED = {*signal.valid_signals()}.difference(_NOT_FORWARDED, STOPS)
DEFAULT_SEQUENCE: list[int] = [signal.SIGTERM, signal.SIGKILL]
# Python ignores these two. We forward those that others send, and drop those of our own writes.
# POSIX's sigwait does not tell who sent a signal, so there they stay ignored.
FROM_WRITES = (signal.SIGPIPE, signal.SIGXFSZ) if sys.platform == "linux" else ()
_SENT_BY_KERNEL = 0x80


def take(blocked: set[int]) -> tuple[int, bool] | None:
    """Wait for one of these signals. Returns it, and whether it is known to be the terminal's.

    Returns None for one that a write of our own has raised.
    """
    if sys.platform == "linux":
        info = signal.sigwaitinfo(blocked)
        if info.si_signo in FROM_WRITES and info.si_pid == os.getpid():
            return None
        return info.si_signo, info.si_code == _SENT_BY_KERNEL
    return signal.sigwait(blocked), False


def are_held() -> bool:
    """Whether signals are blocked, as they are once the event loop has started."""
    return signal.SIGCHLD in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def asks_to_end(number: int) -> bool:
    """Whether a command that dies of this signal, sent to us, ends our own work too."""
    return number in FORWARDED and number not in NOTICES


def _numbers_by_name() -> dict[str, int]:
    return {
        key[3:]: int(number)
        for key, number in vars(signal).items()
        if key.startswith("SIG") and "_" not in key
    }


def name(number: int) -> str:
    names = [key for key, known in _numbers_by_name().items() if known == number]
    return min(names, default=str(number))


def parse(text: str) -> list[int]:
    """Read `TERM,sigusr1,9`."""
    known = _numbers_by_name()
    numbers = []
    for word in text.replace(",", " ").upper().split() or [""]:
        number = int(word) if word.isdecimal() else known.get(word.removeprefix("SIG"), 0)
        if not 0 < number < signal.NSIG:
            raise ValueError("unknown signal; use a name like TERM, or a number")
        numbers.append(number)
    return numbers


def sequence(lists: list[list[int]]) -> list[int]:
    """The signals to walk, from each `-s` given. KILL is always the last."""
    numbers = [number for numbers in lists for number in numbers] or DEFAULT_SEQUENCE
    numbers = [*numbers, signal.SIGKILL]
    return numbers[: numbers.index(signal.SIGKILL) + 1]


def send(target: int, number: int) -> bool:
    """Signal a process, or a group if negative, that may be gone. False if we are not allowed."""
    try:
        os.kill(target, number)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def send_to_rest_of_group(number: int) -> None:
    """Signal our own process group, and drop the copy that reaches us (it is blocked)."""
    os.killpg(os.getpgrp(), number)
    if number in signal.sigpending():
        signal.sigwait([number])


def drop_keyboard_interrupt() -> None:
    """Have INT end us as it would any program, not by Python's exception and its traceback."""
    if signal.getsignal(signal.SIGINT) == signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def act_on(number: int) -> None:
    """Let a blocked signal have its usual effect on us."""
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def die_of(number: int) -> "NoReturn":
    """A shell leaves its loop for a command that died of INT, but not for one that exited 130."""
    if number == signal.SIGQUIT:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the command's.
    signal.signal(number, signal.SIG_DFL)
    act_on(number)
    os._exit(128 + number)

"""The event loop: the main thread waits for signals, and whatever else blocks has a thread.

Our standard streams are shared with other processes, so they cannot be made non-blocking, and no
call polls for a lock. A thread for each such wait keeps the main thread free to forward a signal
or meet a deadline. Signals stay blocked and are taken one by one, so nothing runs in a handler.
"""

import _thread
import os
import time

from runutils.common.cli import exits
from runutils.common.system import signals
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

# How long output that is under way may hold up a tool that was told to end.
PARTING_GRACE = 2.0
_SENT_BY_KERNEL = 0x80
# Python ignores these two. We forward those that others send, and drop those of our own writes.
_FROM_WRITES = (signal.SIGPIPE, signal.SIGXFSZ)
_THREAD_STACK = 512 * 1024

_listeners: "list[Callable[[int, bool], None]]" = []
# When we last went on after being suspended.
resumed_at = 0.0

_watched: set[int] = set()
_entry_mask: "Iterable[int]" = ()
_child_signal_was_ignored = False
_main_thread = 0


def start() -> None:
    """From here on, signals take effect only inside `wait`."""
    global _entry_mask, _child_signal_was_ignored, _main_thread
    if _watched:
        return
    _watched.update((signal.SIGCHLD, signal.SIGCONT))
    if hasattr(signal, "sigwaitinfo"):
        _watched.update(_FROM_WRITES)
    for number in (*signals.FORWARDED, *signals.STOPS):
        if signal.getsignal(number) != signal.SIG_IGN:
            _watched.add(number)
    _entry_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _watched)
    # Without a handler CHLD may be discarded, and if it is ignored, the child's status is too.
    before = signal.signal(signal.SIGCHLD, lambda _number, _frame: None)
    _child_signal_was_ignored = before == signal.SIG_IGN
    _main_thread = _thread.get_ident()
    _thread.stack_size(_THREAD_STACK)


def restore() -> None:
    """In a forked child: leave signals as our caller set them."""
    if _watched:
        signal.signal(
            signal.SIGCHLD, signal.SIG_IGN if _child_signal_was_ignored else signal.SIG_DFL
        )
        _watched.clear()
        _listeners.clear()
        signal.pthread_sigmask(signal.SIG_SETMASK, _entry_mask)


def mask_to_restore() -> "Iterable[int] | None":
    """Our caller's signal mask; None if `restore` has more to do than set that."""
    return None if _child_signal_was_ignored else _entry_mask


def add_listener(listener: "Callable[[int, bool], None]") -> None:
    """Call it with each signal and whether the terminal sent it. With none, they act as usual."""
    start()
    _listeners.append(listener)


def remove_listener(listener: "Callable[[int, bool], None]") -> None:
    _listeners.remove(listener)


def wake() -> None:
    """From any thread: have `wait` look at its condition again."""
    signal.pthread_kill(_main_thread, signal.SIGCHLD)


class Task:
    """A blocking call on a thread of its own."""

    def __init__(self, work: "Callable[..., object]", *arguments: object) -> None:
        self.done = False
        self.error: BaseException | None = None
        start()
        # A thread inherits this mask, which leaves every signal to the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, (lambda: work(*arguments),))
        except RuntimeError as error:
            raise exits.Failure(f"{error}: too many processes, or too little memory") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self, work: "Callable[[], object]") -> None:
        try:
            work()
        except BaseException as error:
            self.error = error
        self.done = True
        wake()

    def check(self) -> None:
        """Raise what the work raised."""
        if self.error:
            raise self.error


class Semaphore:
    """A binary semaphore: one thread waits until another posts."""

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self._lock.acquire()

    def post(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:
            return  # The last post has not been taken yet.

    def wait(self, timeout: float | None = None) -> bool:
        return self._lock.acquire(timeout=-1 if timeout is None else max(timeout, 0))


def wait(condition: "Callable[[], object]", timeout: float | None = None) -> bool:
    """Handle signals until the condition holds (True) or the time is up (False)."""
    start()
    _handle_pending()
    if condition() or (timeout is not None and timeout <= 0):
        return bool(condition())
    cancel = Semaphore()
    clock = None if timeout is None else Task(cancel.wait, timeout)
    try:
        while not condition():
            if clock and clock.done:
                return False
            _handle_next()
            _handle_pending()
        return True
    finally:
        cancel.post()


def sleep(seconds: float) -> None:
    wait(lambda: False, seconds)


def call(work: "Callable[..., object]", *arguments: object, timeout: float | None = None) -> bool:
    """Make a blocking call that signals can end. False if the time ran out first."""
    if not _watched and timeout is None:
        work(*arguments)
        return True
    task = Task(work, *arguments)
    wait(lambda: task.done, timeout)
    task.check()
    return task.done


def deliver(task: Task, timeout: float | None = None) -> bool:
    """Wait for output under way. A signal that ends us leaves it a moment to finish first."""
    try:
        wait(lambda: task.done, timeout)
    except exits.Interrupted:
        wait(lambda: task.done, PARTING_GRACE)
        raise
    if not isinstance(task.error, BrokenPipeError):
        task.check()
    return task.done


def announce(say: "Callable[[str], None]", message: str) -> None:
    """Say why we are about to kill, without letting a stalled stderr prevent the kill."""
    call(say, message, timeout=PARTING_GRACE)


def remaining(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def sooner(timeout: float | None, other: float) -> float:
    return other if timeout is None else min(timeout, other)


def deadline_after(seconds: float | None) -> float | None:
    return None if seconds is None else time.monotonic() + seconds


def _handle_pending() -> None:
    while not _watched.isdisjoint(signal.sigpending()):
        _handle_next()


def _handle_next() -> None:
    global resumed_at
    if hasattr(signal, "sigwaitinfo"):
        info = signal.sigwaitinfo(_watched)
        number, from_terminal = info.si_signo, info.si_code == _SENT_BY_KERNEL
        if number in _FROM_WRITES and info.si_pid == os.getpid():
            return
    else:
        number, from_terminal = signal.sigwait(_watched), False
    if number == signal.SIGCONT:
        resumed_at = time.monotonic()
    for listener in _listeners[:]:
        listener(number, from_terminal)
    if not _listeners:
        act_as_usual(number)


def act_as_usual(number: int) -> None:
    if number in signals.ENDING:
        raise exits.Interrupted(number)
    if number not in (signal.SIGCHLD, signal.SIGCONT):
        signals.act_on(number)

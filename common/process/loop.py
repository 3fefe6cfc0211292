"""The event loop: the main thread waits for signals, and whatever else blocks has a thread.

Our standard streams are shared with other processes, so they cannot be made non-blocking, and no
call polls for a lock. A thread for each such wait keeps the main thread free to forward a signal
or meet a deadline. Signals stay blocked and are taken one by one, so nothing runs in a handler.

A limit on processes may refuse a thread at any moment, and that must not end a running command.
So the threads that a command needs are started before it is, and whatever comes later can do
without one: a timeout is then met by polling, and a blocking call is made by the main thread.
"""

import _thread
import time

from runutils.common.cli import exits, messages
from runutils.common.system import signals
from runutils.common.system.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

# How long output that is under way may hold up a tool that was told to end.
PARTING_GRACE = 2.0
_THREAD_STACK = 512 * 1024
# How often we look for signals while a timeout has no thread to keep it.
_POLL_INTERVAL = 0.01

_listeners: "list[Callable[[int, bool], None]]" = []
# When we last went on after being suspended.
resumed_at = 0.0

_watched: set[int] = set()
_entry_mask: "Iterable[int]" = ()
_child_signal_was_ignored = False
_main_thread = 0
_was_told_to_end = False


class NoThread(exits.Failure):
    """The system has refused us a thread."""


def start() -> None:
    """From here on, signals take effect only inside `wait`."""
    global _entry_mask, _child_signal_was_ignored, _main_thread
    if _watched:
        return
    _watched.update((signal.SIGCHLD, signal.SIGCONT, *signals.FROM_WRITES))
    for number in (*signals.FORWARDED, *signals.STOPS):
        if signal.getsignal(number) != signal.SIG_IGN:
            _watched.add(number)
    _entry_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _watched)
    # Without a handler CHLD may be discarded, and if it is ignored, the child's status is too.
    before = signal.signal(signal.SIGCHLD, lambda _number, _frame: None)
    _child_signal_was_ignored = before == signal.SIG_IGN
    _main_thread = _thread.get_ident()
    _thread.stack_size(_THREAD_STACK)
    messages.write_through(_Outbox())


def restore() -> None:
    """In a forked child: leave signals as our caller set them."""
    if _watched:
        signal.signal(
            signal.SIGCHLD, signal.SIG_IGN if _child_signal_was_ignored else signal.SIG_DFL
        )
        _watched.clear()
        _listeners.clear()
        messages.write_through(None)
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


def _start_thread(work: "Callable[[], None]") -> None:
    # A thread inherits this mask, which leaves every signal to the main thread.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError as error:
        raise NoThread(f"{error}: too many processes, or too little memory") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Task:
    """A blocking call on a thread of its own."""

    def __init__(
        self, work: "Callable[..., object]", *arguments: object, needs_thread: bool = True
    ) -> None:
        """If no thread can be had, raise NoThread; or without `needs_thread`, make the call now."""
        self.done = False
        self.error: BaseException | None = None
        start()
        try:
            _start_thread(lambda: self._run(lambda: work(*arguments)))
        except NoThread:
            if needs_thread:
                raise
            self._run_here(lambda: work(*arguments))

    def _run_here(self, work: "Callable[[], object]") -> None:
        # Nobody takes signals meanwhile. Those that would end us in any case must still do so.
        ending = () if _listeners else _watched.intersection(signals.ENDING)
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, ending)
        self._run(work)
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
    try:
        clock = None if timeout is None else Task(cancel.wait, timeout)
    except NoThread:
        return _wait_by_polling(condition, deadline_after(timeout))
    try:
        while not condition():
            if clock and clock.done:
                return False
            _handle_next()
            _handle_pending()
        return True
    finally:
        cancel.post()


def _wait_by_polling(condition: "Callable[[], object]", deadline: float | None) -> bool:
    while not condition():
        if (left := remaining(deadline)) == 0:
            return False
        time.sleep(sooner(left, _POLL_INTERVAL))
        _handle_pending()
    return True


def sleep(seconds: float) -> None:
    wait(lambda: False, seconds)


def call(work: "Callable[..., object]", *arguments: object, timeout: float | None = None) -> bool:
    """Make a blocking call that signals can end. False if the time ran out first."""
    if not _watched and timeout is None:
        work(*arguments)
        return True
    task = Task(work, *arguments, needs_thread=timeout is not None)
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


class _Outbox:
    """Our own messages on their way to stderr, whose reader may have stalled.

    The main thread must not block there: it could then neither forward a signal, nor meet a
    timeout, nor free a lock. So a thread writes each message. Its sender waits a moment for that,
    which keeps it in order with the command's output. After that moment, messages queue up.
    """

    _PATIENCE = 1.0
    _MOST_QUEUED = 10_000

    def __init__(self) -> None:
        self._queued: list[bytes] = []
        self._is_writing = False
        self._mutex = _thread.allocate_lock()

    def send(self, lines: bytes) -> None:
        with self._mutex:
            if len(self._queued) < self._MOST_QUEUED:
                self._queued.append(lines)
            if self._is_writing:
                return
            self._is_writing = True
        written = Semaphore()
        Task(self._write_queued, written, needs_thread=False)
        written.wait(self._PATIENCE)

    def _write_queued(self, written: Semaphore) -> None:
        while True:
            messages.write_directly(self._queued[0])
            with self._mutex:
                del self._queued[0]
                if not self._queued:
                    self._is_writing = False
                    break
        written.post()

    def flush(self) -> None:
        """Once we have been told to end, the reader gets only a moment."""
        if self._queued:
            _listeners.clear()
            wait(lambda: not self._queued, PARTING_GRACE if _was_told_to_end else None)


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
    global resumed_at, _was_told_to_end
    if not (taken := signals.take(_watched)):
        return
    number, from_terminal = taken
    _was_told_to_end |= number in signals.ENDING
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

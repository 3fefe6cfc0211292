"""What a command's output depends on besides its words: its input, and the program that it is.

Without --stdin the key leaves stdin out, and memoize takes none of it. An entry is then sound only
if its command read nothing, which `StdinWatch` finds out. The entry also records what stdin offered
to that run, and answers only callers that offer no more: a command that was offered nothing might
have read bytes, had there been any.
"""

import fcntl
import os
import select
import stat

from runutils.common import suite
from runutils.common.process import programs
from runutils.common.state import keys
from runutils.common.streams import output
from runutils.common.system import pipes
from runutils.common.system.signals import signal

# What stdin offers, from least to most. A silent pipe may be idle for good, or have a slow writer.
NOTHING, SILENCE, BYTES = range(3)
# How much of a program tells a script from a binary.
_HEAD = 512
# How many words of a stack are sought on PATH.
_MOST_WORDS_OF_A_STACK = 32


def offset() -> int | None:
    """Where stdin stands, if it is a file."""
    return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(0).st_mode) else None


def is_stream() -> bool:
    return stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


def stream_state() -> tuple[int, bool]:
    """How many bytes wait on stdin, and whether the writer is gone."""
    events = pipes.poll(0, select.POLLIN)
    count = pipes.bytes_waiting(0) if events & select.POLLIN else 0
    return count, bool(events & select.POLLHUP or (events and not count))


def offered() -> int:
    """What stdin offers now. We take none of it."""
    if is_stream():
        count, hung_up = stream_state()
        if count:
            return BYTES
        return NOTHING if hung_up else SILENCE
    if os.isatty(0) or not _can_give_input(0):
        return NOTHING
    if (start := offset()) is None:
        return BYTES
    size = os.fstat(0).st_size
    # The files in /proc have no size, so only a read can tell.
    has_more = size > start if size else bool(os.pread(0, 1, start))
    return BYTES if has_more else NOTHING


def _can_give_input(descriptor: int) -> bool:
    try:
        status = os.fstat(descriptor)
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    except (OSError, OverflowError):
        return False
    is_null = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev
    return access != os.O_WRONLY and not is_null


def hash_stdin(always_copies: bool) -> tuple[str, int | None]:
    """The hash of all of stdin, and where the command can read it again if not there."""
    import hashlib

    from runutils.common.streams.spool import Spool

    hashed = hashlib.sha256()
    start = offset()
    copies = always_copies or start is None
    copy = Spool()
    while True:
        select.select([0], [], [])  # Someone may have made it non-blocking.
        if not (data := os.read(0, output.BLOCK)):
            break
        hashed.update(data)
        if copies:
            copy.write(data)
    if start is not None:
        os.lseek(0, start, os.SEEK_SET)
    return hashed.hexdigest(), copy.as_input() if copies else None


class StdinWatch:
    """Looks at stdin before and after the command, without taking a byte of it."""

    def __init__(self) -> None:
        from runutils.common.process import loop
        from runutils.common.system import reading

        self._offset = offset()
        self._is_stream = is_stream()
        # For a pipe or socket: how many bytes waited in it, and whether its writer had left.
        self._waited, self._was_hung_up = stream_state() if self._is_stream else (0, False)
        # A descriptor that becomes readable when stdin is accessed, where the system has such.
        self._listener = None
        if not self._is_stream:
            # /dev/stdin has an offset of its own, so opening that counts too.
            self._listener = reading.watch_stdin(also_opening=True)
        elif not self._was_hung_up:
            # A write could hide a read of the same size, so each write leaves SIGURG pending.
            loop.start()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
            reading.signal_on_write_to_stdin(signal.SIGURG)
            self._listener = reading.watch_stdin(also_opening=False)

    def was_read(self) -> bool:
        """Whether the command read stdin. True also if that cannot be ruled out."""
        if self._is_stream:
            return self._was_stream_read()
        if self._offset is None and self._listener is None:
            return True  # A device has no offset, so nothing would have shown a read.
        return self._was_accessed() or offset() != self._offset

    def _was_accessed(self) -> bool:
        return self._listener is not None and pipes.bytes_waiting(self._listener) > 0

    def _was_stream_read(self) -> bool:
        """Compare the pipe or socket with what it was before the command. The first row decides:

        bytes that wait now                 it was read
        fewer                               yes
        none before, and it was accessed    yes
        none, and its writer has left       yes: the command may have waited for that
        as many, and nothing else is new    if more were written meanwhile
        otherwise                           if it was accessed, or if we could not have seen that
        """
        waited, was_hung_up = self._waited, self._was_hung_up
        waiting, is_hung_up = stream_state()
        if waiting < waited:
            return True
        if not waited and self._was_accessed():
            return True
        if not waiting and is_hung_up and not was_hung_up:
            return True
        if (waiting, is_hung_up) == (waited, was_hung_up):
            if pipes.is_pipe(0):  # An access is no proof here, as a peek is one too.
                return signal.SIGURG in signal.sigpending()
            return self._was_accessed()  # A socket does not tell us of a write.
        return self._was_accessed() or self._listener is None


def named_descriptor(words: list[str], stdin_is_keyed: bool) -> str | None:
    """The argument, if any, that names one of our descriptors as input, as `<(...)` does."""
    for word in words:
        for number in _descriptors_in(word):
            is_unkeyed = number > 2 or (number == 0 and not stdin_is_keyed)
            if is_unkeyed and _can_give_input(number) and os.get_inheritable(number):
                return word
    return None


def _descriptors_in(word: str) -> list[int]:
    """Each N that the word has as /dev/fd/N or /proc/self/fd/N, and 0 for /dev/stdin."""
    word = word.replace("/dev/stdin", "/dev/fd/0").replace("/proc/self/fd/", "/dev/fd/")
    numbers = []
    for rest in word.split("/dev/fd/")[1:]:
        if digits := rest.removesuffix(rest.lstrip("0123456789")):
            numbers.append(int(digits[:10]))  # No descriptor has more, and int() has a limit.
    return numbers


def named_pipe(words: list[str]) -> str | None:
    """The argument, if any, that is the path of a FIFO. A hit skips this, as stat may be slow."""
    for word in words:
        try:
            if not word.startswith(("/dev/", "/proc/")) and stat.S_ISFIFO(os.stat(word).st_mode):
                return word
        except OSError:
            continue
    return None


def program_paths(words: list[str]) -> list[str]:
    """Where PATH leads the command's name; in a stack of our wrappers, any word may be that."""
    is_stack = os.path.basename(words[0]) in suite.COMMANDS
    names = words[:_MOST_WORDS_OF_A_STACK] if is_stack else words[:1]
    paths = []
    for name in names:
        if "/" not in name and (found := programs.find_or_none(name)):
            directory = os.path.realpath(os.path.dirname(found))
            # Both count: the pythons of two virtual environments are links to one file.
            paths.append(path := os.path.join(directory, name))
            if os.path.islink(path):
                paths.append(os.path.realpath(path))
    return paths


def program_versions(words: list[str]) -> dict[str, str]:
    """For the word that names each of the command's programs, the version of that program."""
    if len(words) > 1:
        from runutils.memoize import launchers

        words = launchers.program_words(words)
    return {word: version for word in words if (version := version_of(word))}


def version_of(word: str) -> str | None:
    """A text that changes when the program does, or None if there is no such program.

    A script goes by its content, as each checkout gives it a new mtime. A binary is too large to
    read on each run, and goes by its size and mtime, which each copy of an image keeps.
    """
    path = word if "/" in word else programs.find_or_none(word)
    try:
        if not path or not stat.S_ISREG((status := os.stat(path)).st_mode):
            return None
    except OSError:
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(_HEAD)
            if head.startswith(b"#!") or b"\0" not in head:
                digest = keys.sha256(head)
                while block := file.read(pipes.BLOCK):
                    digest.update(block)
                return digest.hexdigest()
    except OSError:
        pass  # A binary may be run without being readable.
    return f"{status.st_size} {status.st_mtime_ns}"

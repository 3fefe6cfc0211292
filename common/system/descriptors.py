"""This process's open files: listing them, closing them, and making ones that have no name."""

import fcntl
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

# Whether `reading.copy_waiting` has a way on this system.
CAN_PEEK = sys.platform == "linux"

_closed_streams: list[int] = []


def fill_closed_streams() -> None:
    """Keep our files off 0, 1 and 2. The stand-ins refuse writes, and close again on exec."""
    _closed_streams.clear()
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        _closed_streams.append(descriptor)
    os.close(descriptor)


def was_closed(stream: int) -> bool:
    """Whether our caller left that standard stream closed."""
    return stream in _closed_streams


def named_by(path: str) -> int | None:
    """The descriptor that a path stands for, if it is one such as a shell gives for `<(...)`."""
    directory, _, number = path.rpartition("/")
    return int(number) if directory in ("/dev/fd", "/proc/self/fd") and number.isdecimal() else None


def path_of(descriptor: int) -> str | None:
    """A path that still leads to that open file. POSIX has no way: None."""
    try:
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        return path if os.path.samestat(os.fstat(descriptor), os.stat(path)) else None
    except OSError:
        return None


def reopen(descriptor: int) -> int | None:
    """Open that file anew for reading, with an offset of its own. POSIX has no way: None."""
    try:
        return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    except OSError:
        return None


def _maybe_open() -> list[int]:
    try:
        return list(map(int, os.listdir("/proc/self/fd")))
    except OSError:
        return list(range(min(os.sysconf("SC_OPEN_MAX"), 65536)))


def all_open() -> list[int]:
    return [number for number in _maybe_open() if os.path.exists(number)]


def close_all_but(kept: list[int]) -> None:
    """Let go of everything else that our caller gave us. Standard streams become /dev/null."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in {0, 1, 2}.difference(kept):
        os.dup2(nothing, stream)
    for descriptor in all_open():
        if descriptor > 2 and descriptor not in kept:
            os.close(descriptor)


def close_as_exec_would(but: "Container[int | None]" = ()) -> None:
    for number in _maybe_open():
        try:
            if not os.get_inheritable(number) and number not in but:
                os.close(number)
        except OSError:
            continue


def pass_on(descriptor: int) -> None:
    """Make a copy that survives exec, above the numbers that shell scripts redirect."""
    fcntl.fcntl(descriptor, fcntl.F_DUPFD, 10)


def signal_on_io(descriptor: int, number: int, target: int) -> bool:
    """Have a process signalled, or a group if negative, when the pipe's other end acts.

    Returns False if the system cannot. POSIX has no way to choose the signal.
    """
    if sys.platform == "linux":
        try:
            # In any other order, gVisor sends the signal at once.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, target)
        except OSError:
            return False
        return True
    return False


def stop_signalling(descriptor: int) -> None:
    """Undo `signal_on_io`."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def open_in_memory(name: str, data: bytes) -> int | None:
    """A small file with that data and no path, or None if there is nowhere to make one.

    Linux needs no directory for it. The POSIX way is a temporary file.
    """
    if sys.platform == "linux":
        try:
            return _filled(os.memfd_create(name), data)
        except (OSError, AttributeError):  # Not every build of Python has the call.
            pass
    for directory in "/dev/shm", os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp":
        try:
            return _filled(open_unlinked(directory, name), data)
        except OSError:
            continue
    return None


def _filled(descriptor: int, data: bytes) -> int:
    try:
        os.write(descriptor, data)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def open_unlinked(directory: str, name: str) -> int:
    """A new file that no other can open by a path. /proc still shows the name."""
    path = f"{directory}/{name}-{os.urandom(12).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def raise_limit() -> int:
    """Raise the limit on open files as far as allowed, and return it."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (ValueError, OSError):
        return soft
    return hard if hard != resource.RLIM_INFINITY else 2**31

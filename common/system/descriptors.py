"""What this process inherits: its open files, and its ancestors, whose files Linux shows."""

import fcntl
import os

from runutils.common.system import proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

# Where a wrapper keeps the file that its stack reports to, and that file's name; see reports.py.
REPORTS, REPORTS_NAME = 237, "runutils-reports"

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


def in_ancestors(descriptor: int) -> list[str]:
    return [proc.descriptor_path(pid, descriptor) for pid in proc.visible_ancestors()]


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


def signal_on_io(descriptor: int, number: int, target: int) -> None:
    """Have Linux signal a process, or a group if negative, when the pipe's other end acts."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, target)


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

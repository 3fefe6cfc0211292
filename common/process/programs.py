"""Finding the file that a command names, and saying why it cannot run."""

import os

from runutils.common import suite
from runutils.common.cli import exits

_HEAD = 4096


class CannotStart(exits.Failure):
    """The command never ran: status 126 or 127."""

    def __init__(self, message: str, status: int, code: int = 0) -> None:
        super().__init__(message, status)
        self.code = code


def find(name: str) -> str:
    """The path of the file that a shell would run, or else raise CannotStart."""
    if path := find_or_none(name):
        return path
    import errno

    for path in _candidates(name):
        if os.path.isfile(path) or (path == name and os.path.exists(path)):
            raise cannot_start(path, errno.EISDIR if os.path.isdir(path) else errno.EACCES)
    from runutils.common.cli import hints

    hint = f" ({cure})" if (cure := hints.for_missing_command(name)) else ""
    raise CannotStart(f"command not found: '{name}'{hint}", exits.NOT_FOUND)


def find_or_none(name: str) -> str | None:
    """The path of the file that a shell would run, if there is one."""
    return next(filter(_can_run, _candidates(name)), None)


def _candidates(name: str) -> list[str]:
    places = os.environ.get("PATH", os.defpath).split(":")
    return [name] if "/" in name else [f"{place or '.'}/{name}" for place in places if name]


def _can_run(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _head(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, _HEAD)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def cannot_start(path: str, code: int) -> CannotStart:
    import errno

    cause = os.strerror(code)
    first_line = _head(path).partition(b"\n")[0]
    if code == errno.ENOENT and first_line.startswith(b"#!"):
        cause = f"no such interpreter '{os.fsdecode(first_line[2:].lstrip())}'"
        if first_line.endswith(b"\r"):
            cause += " (the script has Windows line endings)"
    return CannotStart(f"cannot run: {cause}: '{path}'", exits.CANNOT_RUN, code)


def tool_at(path: str) -> str:
    """Which of our programs that file starts, if any. Other programs share their names."""
    name = path.rpartition("/")[2]
    if name not in suite.COMMANDS and os.path.islink(path):
        name = os.path.basename(os.path.realpath(path))
    module = suite.COMMANDS.get(name)
    return name if module and f"from {module} import".encode() in _head(path) else ""


def is_plain_script(path: str, refusal: OSError) -> bool:
    """Whether exec has refused the file only as it lacks a `#!` line, so that sh should run it."""
    import errno

    return refusal.errno == errno.ENOEXEC and b"\0" not in _head(path).partition(b"\n")[0]

"""Where a tool keeps its locks, stamps and entries."""

import os
import stat

from common.cli import exits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    Result = TypeVar("Result")


def directory(tool: str, chosen: str) -> str:
    """The tool's state directory, made if missing. `chosen` is from --dir or its variable."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    if chosen:
        return make_directory(typed_path(chosen))
    if runtime:
        try:
            return make_directory(f"{runtime}/{tool}")
        except exits.Failure as failure:
            cure = f"from XDG_RUNTIME_DIR; unset that, or set {tool.upper()}_DIR"
            raise exits.Failure(f"{failure} ({cure})") from None
    path = f"/tmp/{tool}-{os.geteuid()}"
    if not os.path.lexists(path):
        make_directory(path)
    # Anyone can put something at this name before we do.
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        fault = "a symlink"
    elif not stat.S_ISDIR(status.st_mode):
        fault = "not a directory"
    elif status.st_uid != os.geteuid():
        fault = "owned by another user"
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        fault = "writable by others"
    else:
        return path
    raise exits.Failure(
        f"state directory is {fault}: '{path}' (remove it, or set {tool.upper()}_DIR)"
    )


def work_in(tool: str, chosen: str, work: "Callable[[str], Result]") -> "Result":
    """Call `work` with the state directory, and once more if that is removed under it."""
    try:
        return work(directory(tool, chosen))
    except exits.Failure as failure:
        if not isinstance(failure.__context__, FileNotFoundError):
            raise
    return work(directory(tool, chosen))


def typed_path(path: str) -> str:
    """Neither a crontab nor `--dir=` expands anything, and a stray directory would split a lock."""
    if path.endswith("\r"):
        raise exits.Failure(f"the directory ends in CR, from Windows line endings: '{path}'")
    if path.startswith("$") and not os.path.isdir(path):
        raise exits.Failure(f"a variable was not expanded; give the full path: '{path}'")
    return os.path.expanduser(path)


def make_directory(path: str, mode: int = 0o700) -> str:
    if not os.path.isdir(path):
        try:
            os.makedirs(path, mode, exist_ok=True)
        except FileExistsError:
            raise exits.Failure(f"not a directory: '{path}'") from None
        except OSError as error:
            raise exits.cannot("create directory", path, error) from None
    return path


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    """Open or create a state file, without following a symlink or hanging on a FIFO."""
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
    except OSError as error:
        raise exits.cannot("open state file", path, error) from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise exits.Failure(f"state file is not a regular file: '{path}'")
    return descriptor


def open_directory(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise exits.cannot("open directory", path, error) from None


def numbered(path: str, count: int) -> list[str]:
    """The files of N slots. The first has the plain name, so that any N shares it."""
    return [path, *(f"{path}.{number}" for number in range(1, count))]


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return
    except OSError as error:
        raise exits.cannot("remove", path, error) from None

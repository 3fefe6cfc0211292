"""Where a tool keeps its locks, stamps and entries, and how it opens them.

Nothing here can be taken for granted. A cleaner or a logout may remove a directory at any moment,
so callers wrap their work in `despite_removal`. Other users may write to it, so a state file is
never opened through a symlink, and must be a regular file. What root creates in a user's directory
is given to that user, who would otherwise be locked out.
"""

import os
import stat

from runutils.common.cli import exits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    Result = TypeVar("Result")

# A directory that is missing this often in a row cannot be made, as under a deleted parent.
_MOST_ATTEMPTS = 100
# Follow no symlink, and do not hang on a FIFO.
_CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK


def directory(tool: str, chosen: str) -> str:
    """The tool's state directory, made if missing. `chosen` is from --dir or its variable."""
    if chosen:
        return make_directory(typed_path(chosen), for_owner=True)
    if runtime := runtime_directory():
        try:
            return make_directory(f"{runtime}/{tool}")
        except exits.Failure as failure:
            if not is_login_directory(runtime) or os.path.isdir(runtime):  # Else we logged out.
                cure = f"from XDG_RUNTIME_DIR; unset that, or set {tool.upper()}_DIR"
                raise exits.Failure(f"{failure} ({cure})") from None
    return tmp_directory(tool)


def runtime_directory() -> str | None:
    """$XDG_RUNTIME_DIR, unless it is unset, or su or sudo has left us another user's."""
    path = os.environ.get("XDG_RUNTIME_DIR")
    return path if path and not _is_foreign(path) else None


def _is_foreign(runtime: str) -> bool:
    """Whether that is another user's runtime directory. If it is missing, its name tells."""
    try:
        status = os.stat(runtime)
    except PermissionError:
        return True
    except OSError:
        parent, name = os.path.split(os.path.normpath(runtime))
        return parent == "/run/user" and name != str(os.geteuid())
    return stat.S_ISDIR(status.st_mode) and status.st_uid != os.geteuid()


def is_login_directory(path: str) -> bool:
    """Whether it is the directory that systemd makes at our login and removes at our logout."""
    return os.path.normpath(path) == f"/run/user/{os.geteuid()}"


def tmp_directory(tool: str) -> str:
    """The state directory of a run that has no other, as under cron."""
    path = f"/tmp/{tool}-{os.geteuid()}"
    if not os.path.lexists(path):
        make_directory(path)
    if fault := fault_of(path):
        cure = f"remove it, or set {tool.upper()}_DIR"
        raise exits.Failure(f"state directory is {fault}: '{path}' ({cure})")
    return path


def fault_of(path: str) -> str | None:
    """Why not to trust a directory at a name that anyone could have taken first, or None."""
    try:
        status = os.lstat(path)
    except OSError:
        return "missing"
    if stat.S_ISLNK(status.st_mode):
        return "a symlink"
    if not stat.S_ISDIR(status.st_mode):
        return "not a directory"
    if status.st_uid != os.geteuid():
        return "owned by another user"
    return "writable by others" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


def lasting_directory(tool: str, *, as_under_cron: bool = False) -> str:
    """The path for state that outlasts a reboot: $XDG_STATE_HOME/TOOL or ~/.local/state/TOOL.

    `as_under_cron` ignores that variable, which cron lacks. Nothing is created.
    """
    state = "" if as_under_cron else os.environ.get("XDG_STATE_HOME", "")
    for base, below in (state, tool), (os.environ.get("HOME", ""), f".local/state/{tool}"):
        if os.path.isabs(base) and _is_ours(path := os.path.join(base, below)):
            return path
    import pwd

    try:
        return os.path.join("/", pwd.getpwuid(os.geteuid()).pw_dir, ".local/state", tool)
    except KeyError:
        raise exits.Failure(f"no writable home; set HOME or {tool.upper()}_DIR") from None


def _is_ours(path: str) -> bool:
    """False for a path in another user's home, as su and sudo leave in the environment."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    user = os.geteuid()
    return os.stat(path).st_uid == user or (user != 0 and os.access(path, os.W_OK))


def despite_removal(work: "Callable[[], Result]") -> "Result":
    """Call `work`, which makes a directory and uses it. Start over if that is removed meanwhile."""
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return work()
        except (exits.Failure, FileNotFoundError) as failure:
            if not isinstance(exits.system_cause(failure), FileNotFoundError):
                raise
    return work()


def typed_path(path: str) -> str:
    """A directory as the user typed it, with `~` expanded and likely mistakes refused.

    Neither a crontab nor `--dir=` expands anything, and a stray directory would split a lock.
    """
    if path.endswith("\r"):
        raise exits.Failure(f"the directory ends in CR, from Windows line endings: '{path}'")
    if path.startswith("$") and not os.path.isdir(path):
        raise exits.Failure(f"a variable was not expanded; give the full path: '{path}'")
    return os.path.expanduser(path)


def make_directory(path: str, mode: int = 0o700, *, for_owner: bool = False) -> str:
    """Make the directory and its parents if they are missing, and return its path.

    With `for_owner`, what root makes inside a user's directory becomes that user's.
    """
    if not os.path.isdir(path):
        try:
            if for_owner and os.geteuid() == 0:
                from runutils.common.state import owners

                owners.make_directories(path, mode)
            else:
                os.makedirs(path, mode, exist_ok=True)
        except FileExistsError:
            if os.path.lexists(path) and not os.path.isdir(path):
                os.lstat(path)  # If it was only removed meanwhile, say that instead.
                raise exits.Failure(f"not a directory: '{path}'") from None
        except OSError as error:
            raise exits.cannot("create directory", path, error) from None
    return path


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    """Open or create a state file, without following a symlink or hanging on a FIFO."""
    with exits.TryingTo("open state file", path):
        descriptor = os.open(path, flags | os.O_CREAT | _CAREFULLY, mode)
    return _regular(descriptor, path)


def open_shared(path: str, mode: int = 0o666) -> int:
    """Open or create a lock or a stamp, which every user of its directory needs.

    NFS locks only files open for writing, but another user's file may allow only reading.
    """
    with exits.TryingTo("open state file", path):
        while True:
            try:
                return _regular(_open_existing(path), path)
            except FileNotFoundError:
                if (descriptor := _create_shared(path, mode)) is not None:
                    return descriptor


def _open_existing(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR | _CAREFULLY)
    except (FileNotFoundError, IsADirectoryError):
        raise
    except OSError:
        return os.open(path, os.O_RDONLY | _CAREFULLY)


def _create_shared(path: str, mode: int) -> int | None:
    """None if another process has just created it."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        return None
    share(descriptor, path, mode)
    return descriptor


def share(descriptor: int, path: str, mode: int) -> None:
    """If root has just made that file in another user's directory, give it to that user."""
    if os.geteuid() == 0:
        parent = os.stat(os.path.dirname(path))
        if parent.st_uid or parent.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            from runutils.common.state import owners

            owners.share_file(descriptor, parent, mode)


def _regular(descriptor: int, path: str) -> int:
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise exits.Failure(f"state file is not a regular file: '{path}'")
    return descriptor


def set_in_use(descriptor: int, in_use: bool) -> None:
    """Set or clear the sticky bit, which keeps systemd-tmpfiles from a file and so its directory.

    A flock on the directory would too, but would stall a ratelimit or an nq that shares it.
    """
    try:
        mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
        if bool(mode & stat.S_ISVTX) != in_use:
            os.fchmod(descriptor, mode ^ stat.S_ISVTX)
    except OSError:
        return  # It is another user's, or this system keeps the bit for directories.


def open_directory(path: str) -> int:
    with exits.TryingTo("open directory", path):
        return os.open(path, os.O_RDONLY | os.O_DIRECTORY)


def numbered(path: str, count: int) -> list[str]:
    """The names of `count` files: PATH, PATH.1 and so on. Every count shares the first."""
    return [path, *(f"{path}.{number}" for number in range(1, count))]


def remove(path: str) -> None:
    """Remove the file if it is there. Any other fault is a Failure."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        return
    except OSError as error:
        raise exits.cannot("remove", path, error) from None


def discard(path: str) -> None:
    """Remove it if we can. It may be missing, or another user's in a sticky directory."""
    try:
        os.unlink(path)
    except OSError:
        return

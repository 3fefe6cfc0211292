"""Files that anyone who may write to their directory can use, whatever their maker's umask."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def create(path: Path, text: str = "") -> None:
    """Never through a link that someone else left in the directory."""
    directory = path.parent.stat()
    # Not a chmod afterwards, as another user may come in between. Only the keeper runs this.
    umask = os.umask(0)
    try:
        mode = 0o666 & ~umask | _writers(directory)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    finally:
        os.umask(umask)
    with open(descriptor, "w") as file:
        _adopt(descriptor, directory)
        file.write(text)


def create_or_share(path: Path) -> None:
    """A file of ours from before the directory was shared is opened up."""
    with suppress(FileExistsError):
        return create(path)
    directory, found = path.parent.stat(), path.lstat()
    if stat.S_ISREG(found.st_mode) and _writers(directory) & ~found.st_mode:
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW)) as file:
            found = os.fstat(file.fileno())
            if found.st_uid == os.geteuid() and found.st_nlink == 1:
                os.fchmod(file.fileno(), stat.S_IMODE(found.st_mode) | _writers(directory))
                os.fchown(file.fileno(), -1, directory.st_gid)
    return None


def restore_directory(path: Path, former: os.stat_result) -> None:
    """Make a removed directory again, for the same users."""
    with suppress(FileExistsError):
        path.mkdir(parents=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _adopt(descriptor, former)
            os.fchmod(descriptor, stat.S_IMODE(former.st_mode))
        finally:
            os.close(descriptor)


def create_anew(path: Path, text: str = "") -> Path:
    """Return the name that it got: in a sticky directory, another user's file cannot go."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        path = _own_name(path)
        path.unlink(missing_ok=True)
    create(path, text)
    return path


def rename(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except PermissionError:
        source.replace(_own_name(target))


def versions(path: Path) -> list[os.stat_result]:
    """The status of the file, and of each user's stand-in for it."""
    found = []
    for each in names(path):
        with suppress(FileNotFoundError):
            try:
                # Opening makes NFS fetch the time afresh.
                with each.open() as file:
                    found.append(os.fstat(file.fileno()))
            except PermissionError:
                found.append(each.stat())
    return found


def names(path: Path) -> list[Path]:
    candidates = {path, _own_name(path), *path.parent.glob(f"{path.stem}.*{path.suffix}")}
    return sorted(candidates)


def _own_name(path: Path) -> Path:
    return path.with_suffix(f".{os.geteuid()}{path.suffix}")


def _writers(directory: os.stat_result) -> int:
    if directory.st_mode & stat.S_IWOTH:
        return 0o666
    return 0o660 if directory.st_mode & stat.S_IWGRP else 0o600


def _adopt(descriptor: int, directory: os.stat_result) -> None:
    """Give it the directory's group if we may; root gives it the owner too."""
    with suppress(OSError):
        os.fchown(descriptor, directory.st_uid if os.geteuid() == 0 else -1, directory.st_gid)

"""Files: those that have no name, extended attributes, and mount points."""

import errno
import os
import sys

from runutils.common.system import proc


def open_unnamed(directory: str, mode: int) -> int | None:
    """A new file in that directory, which `give_name` can name later. POSIX has no way: None."""
    if sys.platform == "linux" and proc.is_mounted():
        try:
            return os.open(directory, os.O_WRONLY | os.O_TMPFILE, mode)
        except OSError:
            pass  # Not on every file system; a real fault shows again with a named file.
    return None


def give_name(descriptor: int, path: str) -> None:
    """Name a file that came from `open_unnamed`."""
    # Only with a dir_fd, which is not used, does Python have the call follow /proc's link.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def attribute(file: str | int, name: str) -> bytes | None:
    """An extended attribute, or None if the file lacks it. Python offers them on Linux alone."""
    if sys.platform == "linux":
        try:
            return os.getxattr(file, name)
        except OSError:
            pass
    return None


def attribute_names(file: str | int) -> list[str]:
    if sys.platform == "linux":
        try:
            return os.listxattr(file)
        except OSError:
            pass
    return []


def set_attribute(file: str | int, name: str, value: bytes | None) -> None:
    """Make `attribute` return that value, so None removes it. A fault is an OSError."""
    if sys.platform == "linux":
        if value is not None:
            os.setxattr(file, name, value)
        elif attribute(file, name) is not None:
            os.removexattr(file, name)


def is_mount_point(path: str) -> bool:
    """Whether the regular file at that real path is mounted there, so that no rename replaces it.

    Device numbers cannot tell: a bind mount may keep its directory's, and overlayfs gives plain
    files another. Linux names the mount of each open file. The POSIX way is to try a hard link,
    which cannot lead from one mount to another.
    """
    directory = os.path.dirname(path)
    mounts = _mount_of(path), _mount_of(directory)
    if None not in mounts:
        return mounts[0] != mounts[1]
    trial = f"{directory}/.runutils-{os.urandom(8).hex()}"
    try:
        os.link(path, trial)
    except OSError as error:
        return error.errno == errno.EXDEV
    os.unlink(trial)
    return False


def _mount_of(path: str) -> bytes | None:
    if sys.platform == "linux":
        descriptor = os.open(path, os.O_PATH)
        facts = proc.read("self", f"fdinfo/{descriptor}")
        os.close(descriptor)
        if words := facts.partition(b"mnt_id:")[2].split():
            return words[0]
    return None

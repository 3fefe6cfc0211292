"""Handing over what root creates in a user's directory, so that the user is not locked out.

Only what we have just created changes hands, and by its descriptor, so no link can redirect it.
"""

import os
import stat


def share_file(descriptor: int, parent: os.stat_result, mode: int) -> None:
    """Give a new file to its directory's owner, and `mode` to whoever else may write there."""
    granted = stat.S_IMODE(os.fstat(descriptor).st_mode)
    if parent.st_mode & stat.S_IWGRP:
        granted |= mode & stat.S_IRWXG
    if parent.st_mode & stat.S_IWOTH:
        granted |= mode & stat.S_IRWXO
    try:
        os.fchmod(descriptor, granted)
        os.fchown(descriptor, parent.st_uid, parent.st_gid)
    except OSError:
        return  # Root is squashed here, or the file system has no owners.


def make_directories(path: str, mode: int) -> None:
    """As `os.makedirs`, but each new directory goes to the owner of the one above it."""
    above, name = os.path.split(path.rstrip("/"))
    if above and not os.path.exists(above):
        make_directories(above, 0o777)
    parent = os.open(above or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.mkdir(name, mode, dir_fd=parent)
        _give_directory(parent, name)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
    finally:
        os.close(parent)


def _give_directory(parent: int, name: str) -> None:
    owner = os.fstat(parent)
    if owner.st_uid == 0:
        return
    made = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        if not os.listdir(made):  # Or the owner has renamed another of root's to this name.
            os.fchown(made, owner.st_uid, owner.st_gid)
    except OSError:
        return  # Root is squashed here, or the file system has no owners.
    finally:
        os.close(made)

"""--clear and --prune: removing what memoize wrote, and nothing else."""

import os
import time

from common.state import directories, locks
from memoize.cache import NAMED, PARTIAL, SUFFIX, beside, forget


def sweep(directory: str, older_than: float | None) -> int:
    """Remove entries, all or the old ones, and abandoned drafts. Returns how many entries."""
    removed = 0
    try:
        found = list(os.scandir(directory))
    except FileNotFoundError:
        return 0
    for item in found:
        if item.is_dir(follow_symlinks=False):
            if _is_key(item.name):
                removed += sweep(item.path, older_than)
        elif not item.is_file(follow_symlinks=False):
            continue
        elif item.name.startswith(".") and item.name.endswith(SUFFIX + PARTIAL):
            _remove_if_abandoned(item.path)
        elif _is_ours(item.path) and _is_due(item.path, older_than):
            forget(item.path)
            removed += 1
    return removed


def _is_key(name: str) -> bool:
    return len(name) == 64 and not name.strip("0123456789abcdef")


def _is_ours(path: str) -> bool:
    name = os.path.basename(path)
    if not name.endswith(SUFFIX):
        return False
    return _is_key(name.removesuffix(SUFFIX)) or os.path.exists(beside(path, NAMED))


def _is_due(path: str, older_than: float | None) -> bool:
    try:
        return older_than is None or time.time() - os.stat(path).st_mtime >= older_than
    except FileNotFoundError:
        return False


def _remove_if_abandoned(path: str) -> None:
    try:
        # NFS locks only files open for writing.
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        return  # It has been committed, or is another user's.
    if locks.try_lock(descriptor) and locks.is_at(descriptor, path):
        directories.remove(path)
    os.close(descriptor)

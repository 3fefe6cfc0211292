"""Listing and removing the entries that memoize wrote, and nothing else."""

import os
import time

from runutils.common.cli import durations, messages
from runutils.common.state import directories, locks
from runutils.common.streams import output
from runutils.memoize import cache
from runutils.memoize.cache import DETAILS, FAILURE, NAMED, NEXT_DETAILS, PARTIAL, SUFFIX, beside
from runutils.memoize.lookup import Settings

# How many files a miss reads for the sake of a hint.
_MOST_SEARCHED = 200


class Item:
    """A row of the list. Another user's entry has one too, though we cannot open it."""

    def __init__(self, path: str, now: float) -> None:
        status, entry = os.stat(path), cache.open_entry(path)
        self.path = path
        self.age = now - status.st_mtime
        self.bytes = status.st_size + (
            max(entry.stderr_size, 0) + entry.archive_size if entry else 0
        )
        self.label = (entry and entry.label) or None
        self.command = (entry and entry.command) or None
        self.status = entry.status if entry else 0
        if entry:
            entry.close()


def _scan(directory: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except FileNotFoundError:
        return []


def _files(directory: str) -> list[str]:
    """The regular files there, and in the directories of labels."""
    paths = []
    for each in _scan(directory):
        if each.is_file(follow_symlinks=False):
            paths.append(each.path)
        elif each.is_dir(follow_symlinks=False) and _is_key(each.name):
            paths += _files(each.path)
    return paths


def _items(paths: list[str]) -> list[Item]:
    """The entries among those files, oldest first."""
    items, now = [], time.time()
    for path in filter(_is_entry, paths):
        try:
            items.append(Item(path, now))
        except FileNotFoundError:
            continue
    return sorted(items, key=lambda item: -item.age)


def _is_key(name: str) -> bool:
    return len(name) == 64 and not name.strip("0123456789abcdef")


def _entry_of(path: str, suffix: str) -> str:
    """The inverse of `beside`, or "" if the path is not of that form."""
    directory, name = os.path.split(path)
    is_beside = name.startswith(".") and name.endswith(SUFFIX + suffix)
    return f"{directory}/{name[1:].removesuffix(suffix)}" if is_beside else ""


def _is_entry(path: str) -> bool:
    name = os.path.basename(_entry_of(path, FAILURE) or path)
    return name.endswith(SUFFIX) and (
        _is_key(name.removesuffix(SUFFIX)) or os.path.exists(beside(path, NAMED))
    )


def may_hold(directory: str, command: list[str]) -> bool:
    """Whether there may be an entry of that command, under whatever key."""
    paths = [each.path for each in _scan(directory)]
    is_too_many = len(paths) > _MOST_SEARCHED
    return is_too_many or any(item.command in (command, None) for item in _items(paths))


def sweep(settings: Settings) -> None:
    """Remove the entries that the settings rule out, and what killed writers left."""
    for path in _files(settings.cache_directory()) if settings.clears else ():
        if _entry_of(path, NEXT_DETAILS):
            directories.remove(path)
    paths = _files(settings.cache_directory())
    items = _items(paths)
    total, removed = sum(item.bytes for item in items), 0
    for item in items:
        is_old = settings.prune is not None and item.age >= settings.prune
        is_excess = settings.max_size is not None and total > settings.max_size
        if settings.clears or is_old or is_excess:
            cache.forget(item.path)
            total, removed = total - item.bytes, removed + 1
    for path in paths:
        if _entry_of(path, PARTIAL):
            _remove_if_abandoned(path)
        elif _is_entry(entry := _entry_of(path, DETAILS)) and not os.path.lexists(entry):
            directories.remove(path)
    messages.log(f"removed {removed} entries")


def _remove_if_abandoned(path: str) -> None:
    try:
        # NFS locks only files open for writing.
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        return  # It has been committed, or is another user's.
    if locks.try_lock(descriptor) and locks.is_at(descriptor, path):
        directories.remove(path + DETAILS)
        directories.remove(path)
    os.close(descriptor)


def show(settings: Settings, as_json: bool) -> int:
    import json
    import shlex

    from runutils.common.cli import table

    items = _items(_files(settings.cache_directory()))
    for item in items:
        item.label, item.age = item.label or settings.label or None, round(item.age, 3)
    if as_json:
        output.write(1, f"{json.dumps(list(map(vars, items)), indent=2)}\n".encode())
        return 0
    rows: list[tuple[object, ...]] = [("AGE", "BYTES", "STATUS", "LABEL", "COMMAND")]
    for item in items:
        command = shlex.join(item.command) if item.command else None
        rows.append((durations.show(item.age), item.bytes, item.status, item.label, command))
    if items:
        output.write(1, table.render(rows).encode())
    return 0

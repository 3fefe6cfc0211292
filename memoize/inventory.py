"""Listing and removing the entries that memoize wrote, and nothing else.

The cache's directory may hold the user's own files too. A file is ours only if its name is a key,
or if a `.named` file beside it says so. A sweep waits for no writer: it leaves a locked draft
alone, and `--clear` cancels one by removing its next details.
"""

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
        status = os.stat(path)
        self.path = path
        self.age = now - status.st_mtime
        self.bytes = status.st_size
        self.label: str | None = None
        self.command: list[str] | None = None
        self.status = 0
        if entry := cache.open_entry(path):
            self.bytes += max(entry.stderr_size, 0) + entry.archive_size
            self.label = entry.label or None
            self.command = entry.command or None
            self.status = entry.status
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


def _entry_of(path: str, suffix: str) -> str | None:
    """The inverse of `beside`: the entry to which that file belongs, if it has that suffix."""
    directory, name = os.path.split(path)
    if name.startswith(".") and name.endswith(SUFFIX + suffix):
        return f"{directory}/{name.removeprefix('.').removesuffix(suffix)}"
    return None


def _is_entry(path: str) -> bool:
    """Whether memoize wrote that file, as the entry of a success or of a failure."""
    name = os.path.basename(_entry_of(path, FAILURE) or path)
    if not name.endswith(SUFFIX):
        return False
    return _is_key(name.removesuffix(SUFFIX)) or os.path.exists(beside(path, NAMED))


def may_hold(directory: str, command: list[str]) -> bool:
    """Whether there may be an entry of that command, under whatever key."""
    paths = [each.path for each in _scan(directory)]
    if len(paths) > _MOST_SEARCHED:
        return True
    return any(item.command is None or item.command == command for item in _items(paths))


def sweep(settings: Settings) -> None:
    """Remove the entries that the settings rule out, and what killed writers left."""
    directory = settings.cache_directory()
    if settings.clears:
        _cancel_drafts(directory)  # First, or one could become an entry after we have looked.
    paths = _files(directory)
    unwanted = _unwanted(settings, _items(paths))
    for item in unwanted:
        cache.forget(item.path)
    _remove_leftovers(paths)
    messages.log(f"removed {len(unwanted)} entries")


def _cancel_drafts(directory: str) -> None:
    for path in _files(directory):
        if _entry_of(path, NEXT_DETAILS):
            directories.remove(path)


def _unwanted(settings: Settings, oldest_first: list[Item]) -> list[Item]:
    """The entries that --clear, --prune or --max-size removes."""
    unwanted = []
    bytes_left = sum(item.bytes for item in oldest_first)
    for item in oldest_first:
        is_old = settings.prune is not None and item.age >= settings.prune
        is_excess = settings.max_size is not None and bytes_left > settings.max_size
        if settings.clears or is_old or is_excess:
            unwanted.append(item)
            bytes_left -= item.bytes
    return unwanted


def _remove_leftovers(paths: list[str]) -> None:
    """Remove drafts that have no writer, and details that have no entry."""
    for path in paths:
        if _entry_of(path, PARTIAL):
            _remove_if_abandoned(path)
            continue
        entry = _entry_of(path, DETAILS)
        if entry and _is_entry(entry) and not os.path.lexists(entry):
            directories.remove(path)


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
    """--list: print the entries, oldest first."""
    items = _items(_files(settings.cache_directory()))
    for item in items:
        item.label = item.label or settings.label or None  # An entry may have no details.
        item.age = round(item.age, 3)
    if as_json:
        output.write(1, _as_json(items).encode())
    elif items:
        output.write(1, _as_table(items).encode())
    return 0


def _as_json(items: list[Item]) -> str:
    import json

    fields = ("path", "age", "bytes", "label", "command", "status")
    objects = [{field: getattr(item, field) for field in fields} for item in items]
    return json.dumps(objects, indent=2) + "\n"


def _as_table(items: list[Item]) -> str:
    import shlex

    from runutils.common.cli import table

    rows: list[tuple[object, ...]] = [("AGE", "BYTES", "STATUS", "LABEL", "COMMAND")]
    for item in items:
        command = shlex.join(item.command) if item.command else None
        rows.append((durations.show(item.age), item.bytes, item.status, item.label, command))
    return table.render(rows)

"""--dep and --hash: what files, trees and patterns add to the key."""

import errno
import os
import stat

from common.cli import exits
from common.state import keys
from memoize.settings import Settings

MISSING = "missing"
# The errors that mean no such file, or a link that leads to none.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def key_fields(settings: Settings) -> tuple[list[str], list[str]]:
    """The fields, and the dependencies that do not exist."""
    fields, missing = [], []
    for kind, paths in ("dep", settings.dependencies), ("hash", settings.hashed):
        scanner = _Scanner(kind == "hash", settings)
        for path in paths:
            try:
                version = scanner.version_of(path)
            except OSError as error:
                raise exits.cannot(f"read --{kind}", error.filename or path, error) from None
            fields.append(f"\0{kind}\0{path}\0{version}")
            if version.startswith(MISSING):
                missing.append(path)
    return fields, missing


class _Scanner:
    def __init__(self, by_content: bool, settings: Settings) -> None:
        self._by_content = by_content
        self._settings = settings
        # The directories that are being read, so as not to follow a link in a circle.
        self._entered: set[tuple[int, int]] = set()

    def version_of(self, typed: str) -> str:
        if os.path.lexists(typed) or not any(char in typed for char in "*?[{"):
            return self._named(typed)
        rows, covered = [], "\0"
        for path in _matches(typed):
            if not path.startswith(covered):
                rows.append(f"{path}\0{self._named(path)}")
                covered = os.path.join(path, "")
        return _digest(rows) if rows else MISSING

    def _named(self, path: str) -> str:
        if not (status := _stat(path)):
            return MISSING
        if self._by_content and not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise exits.Failure(f"--hash takes a file or a directory (see --stdin): '{path}'")
        version = self._version(path, status)
        # A link anywhere in the path may lead elsewhere next time. Nothing names a pipe twice.
        if self._by_content or stat.S_ISFIFO(status.st_mode):
            return version
        real = os.path.realpath(path)
        return version if real == os.path.abspath(path) else f"{version} {real}"

    def _version(self, path: str, status: os.stat_result) -> str:
        if stat.S_ISDIR(status.st_mode):
            return self._tree(path, status)
        if not self._by_content:
            return f"{status.st_mtime_ns} {status.st_size}"
        if not stat.S_ISREG(status.st_mode):
            return "special"
        import hashlib

        with open(path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _tree(self, path: str, status: os.stat_result) -> str:
        if not self._entered:
            # The cache may lie inside the tree, and changes with every run.
            self._entered.add(_identity(os.stat(self._settings.cache_root())))
        if _identity(status) in self._entered:
            return "directory"
        self._entered.add(_identity(status))
        rows = []
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for entry in list(os.scandir(descriptor)):
                try:
                    rows.append(f"{entry.name}\0{self._member(path, entry)}")
                except FileNotFoundError:
                    continue  # It was removed just now.
        finally:
            os.close(descriptor)
            self._entered.remove(_identity(status))
        return _digest(sorted(rows))

    def _member(self, directory: str, entry: os.DirEntry[str]) -> str:
        path = f"{directory}/{entry.name}"
        if not entry.is_symlink():
            return self._version(path, entry.stat())
        return self._named(path) if _is_file_or_directory(path) else os.readlink(path)


def _matches(pattern: str) -> list[str]:
    """As bash expands it. Python's glob knows neither braces nor [^...]."""
    import glob
    import re

    if "[:" in pattern:
        raise exits.Failure(f"a pattern takes no [:class:]; use a range: '{pattern}'")
    if not (braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern)):
        return sorted(glob.glob(pattern.replace("[^", "[!"), recursive=True))
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    choices = braces[1].split(",")
    return sorted({path for choice in choices for path in _matches(before + choice + after)})


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def _is_file_or_directory(path: str) -> bool:
    return os.path.isfile(path) or os.path.isdir(path)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _digest(rows: list[str]) -> str:
    return keys.of_label("\0".join(rows))

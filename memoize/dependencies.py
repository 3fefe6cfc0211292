"""--dep and --hash: what files, trees and patterns add to the key.

Each named path gets a version: a text that changes when its files do. For --dep that comes from
their times, sizes, inodes and modes, and for --hash from their contents. A directory's version is a
hash of its members' names and versions. The scan also notes a stamp of each file, so that a second
scan after the run can tell whether the output was made from what the key says.
"""

import errno
import os
import stat

from runutils.common.cli import exits
from runutils.common.state import keys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from runutils.memoize.generated import Generated

MISSING = "missing"
# The errors that mean no such file, or a link that leads to none.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# Running a project's code or checks writes these, so they would change the key of the next run.
_TOOL_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


def is_pattern(typed: str) -> bool:
    return any(char in typed for char in "*?[{") and not os.path.lexists(typed)


def fixed_part(typed: str) -> str:
    """The path itself, or the directory that holds all that a pattern can match."""
    while is_pattern(typed):
        typed = os.path.dirname(typed)
    return typed or "."


class Dependencies:
    """Scans the paths once. `fields` is then what they add to the key."""

    def __init__(
        self,
        deps: list[str],
        hashed: list[str],
        cache_root: "Callable[[], str]",
        generated: "Generated | None",
    ) -> None:
        self._paths = deps + hashed
        self._cache_root = cache_root
        self._generated = generated
        self.fields: list[str] = []
        self.missing: list[str] = []
        # The times, size, inode and mode of each file that was scanned.
        self._stamps: dict[str, str] = {}
        for kind, paths in ("dep", deps), ("hash", hashed):
            for path in paths:
                try:
                    version = self._scan(path, by_content=kind == "hash")
                except OSError as error:
                    raise exits.cannot(f"read --{kind}", error.filename or path, error) from None
                self.fields.append(f"\0{kind}\0{path}\0{version}")
                if version == MISSING:
                    self.missing.append(path)

    @property
    def fault(self) -> str | None:
        """Why nothing may be cached: a dependency that names nothing would never change the key.

        A pattern may match nothing, as long as some other dependency exists.
        """
        is_all = len(self.missing) == len(self._paths)
        if required := [path for path in self.missing if is_all or not is_pattern(path)]:
            return "no such dependency: '" + "', '".join(required) + "'"
        return None

    def changed(self) -> str | None:
        """A file that has changed since the last scan, if any, even if it has been changed back."""
        before, self._stamps = self._stamps, {}
        for path in self._paths:
            try:
                self._scan(path, by_content=False)
            except (OSError, exits.Failure):
                return path
        differences = before.items() ^ self._stamps.items()
        return min((path for path, _ in differences), default=None)

    def _scan(self, typed: str, by_content: bool) -> str:
        """The version of a path or pattern: a text that changes when its files do."""
        self._by_content = by_content
        # Each directory is read once, however many links lead to it.
        self._trees: dict[tuple[int, int], str] = {}
        if not is_pattern(typed):
            return self._named(typed)
        rows = []
        inside_last: str | None = None  # What the paths inside the last match begin with.
        for path in _matches(typed):
            is_covered = inside_last is not None and path.startswith(inside_last)
            if not (is_covered or self._is_left_out(path, typed)):
                rows.append(f"{path}\0{self._named(path)}")
                inside_last = os.path.join(path, "")
        return _digest(rows) if rows else MISSING

    def _is_left_out(self, match: str, pattern: str) -> bool:
        """Whether the match is generated, or in a tool's cache that the pattern does not name."""
        if any(name not in pattern for name in _TOOL_CACHES.intersection(match.split("/"))):
            return True
        if not self._generated:
            return False
        return self._generated.covers(match) or self._is_generated(os.path.realpath(match))

    def _is_generated(self, place: str) -> bool:
        """Whether that real path is generated, or is a directory that holds nothing else.

        `--generates build/out` makes `build` too, which a fresh checkout lacks.
        """
        if not (self._generated and self._generated.leads_through(place)):
            return False
        if place in self._generated.places:
            return True
        return all(self._is_generated(f"{place}/{name}") for name in os.listdir(place))

    def _named(self, path: str) -> str:
        """The version of whatever that path leads to, through any links."""
        if not (status := _stat(path)):
            return MISSING
        if self._by_content and not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise exits.Failure(f"--hash takes a file or a directory (see --stdin): '{path}'")
        version = self._version(path, status)
        # A link anywhere in the path may lead to another directory next time.
        return version if self._by_content else f"{version} {status.st_ino}"

    def _version(self, path: str, status: os.stat_result) -> str:
        if stat.S_ISDIR(status.st_mode):
            self._stamps.setdefault(path, str(status.st_ino))
            return self._tree(path, status)
        times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        stamp = f"{times} {status.st_size} {status.st_ino} {status.st_mode}"
        self._stamps.setdefault(path, stamp)
        if not self._by_content:
            return stamp
        if not stat.S_ISREG(status.st_mode):
            return "special"
        import hashlib

        with open(path, "rb", buffering=0) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # The other bits vary with the umask of a checkout.
        return f"{digest} executable" if status.st_mode & stat.S_IXUSR else digest

    def _tree(self, path: str, status: os.stat_result) -> str:
        if not self._trees:
            # The cache may lie inside the tree, and changes with every run.
            self._trees[_identity(os.stat(self._cache_root()))] = "directory"
        if (identity := _identity(status)) in self._trees:
            return self._trees[identity]
        self._trees[identity] = "directory"
        rows = []
        real_path = os.path.realpath(path) if self._generated else None
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for entry in sorted(os.scandir(descriptor), key=lambda entry: entry.name):
                if entry.name in _TOOL_CACHES:
                    continue
                if real_path and self._is_generated(os.path.join(real_path, entry.name)):
                    continue
                try:
                    rows.append(f"{entry.name}\0{self._member(path, entry)}")
                except FileNotFoundError:
                    continue  # It was removed just now.
        finally:
            os.close(descriptor)
        self._trees[identity] = _digest(rows)
        return self._trees[identity]

    def _member(self, directory: str, entry: os.DirEntry[str]) -> str:
        path = f"{directory}/{entry.name}"
        if not entry.is_symlink():
            return self._version(path, entry.stat())
        leads_to_generated = self._generated and self._generated.covers(path)
        if (os.path.isfile(path) or os.path.isdir(path)) and not leads_to_generated:
            return self._named(path)
        return os.readlink(path)


def _matches(pattern: str) -> list[str]:
    """As bash expands it. Python's glob knows neither braces nor [^...]."""
    import re

    if "[:" in pattern:
        raise exits.Failure(f"a pattern takes no [:class:]; use a range: '{pattern}'")
    if not (braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern)):
        return sorted(_glob(pattern.replace("[^", "[!")))
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    choices = braces[1].split(",")
    return sorted({path for choice in choices for path in _matches(before + choice + after)})


def _glob(pattern: str) -> set[str]:
    """Python's own `**` follows links in circles."""
    import glob

    parts = pattern.split("/")
    if "**" not in parts:
        return set(glob.glob(pattern))
    at = parts.index("**")
    head = "/".join([*parts[:at], ""])  # With its last slash, so that it matches only directories.
    rest = parts[at + 1 :]
    directories = sorted(glob.glob(head)) if head else [""]
    found = set() if rest else set(directories)
    entered = set()
    for directory in directories:  # The list grows as we go.
        escaped = glob.escape(directory)
        found |= _glob(escaped + "/".join(rest or ["*"]))
        if (status := _stat(directory or ".")) and _identity(status) not in entered:
            entered.add(_identity(status))
            directories += sorted(glob.glob(f"{escaped}*/"))
    return found - {""}


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _digest(rows: list[str]) -> str:
    return keys.of_label("\0".join(rows))

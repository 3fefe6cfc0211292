"""--generates: the paths that a command builds, and what they may not overlap."""

import os

from runutils.common.cli import exits
from runutils.common.state import keys


def _place_of(path: str) -> str:
    """Where that name is: links above it are resolved, but not one that it is itself."""
    directory, name = os.path.split(path.rstrip("/") or "/")
    if name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(directory), name)


def _is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(os.path.join(directory, ""))


class Generated:
    """The named paths. An entry knows each by its position, so it can name no other place."""

    def __init__(self, typed: list[str]) -> None:
        keys.working_directory()  # If it has been removed, this says so.
        self.names = sorted({_tidied(path) for path in typed})
        self.places = [_place_of(name) for name in self.names]
        self._links_before = [_link_stamp(place) for place in self.places]

    def covers(self, path: str) -> bool:
        """Whether the path is a generated one, or is inside one, or is a link that leads there."""
        return any(
            _is_within(each, place)
            for each in (_place_of(path), os.path.realpath(path))
            for place in self.places
        )

    def leads_through(self, real_directory: str) -> bool:
        """Whether a generated path lies somewhere below that directory."""
        return any(_is_within(place, real_directory) for place in self.places)

    def refuse_overlap(self, what: str, path: str) -> None:
        """A hit writes over whatever the named paths hold, and must not undo an edit there."""
        for name, place in zip(self.names, self.places, strict=True):
            if _is_within(_place_of(path), place) or _is_within(os.path.realpath(path), place):
                cure = "name only what the command builds"
                raise exits.Failure(f"--generates takes in {what} ({cure}): '{name}'")

    def refuse_inside(self, cache: str) -> None:
        for name, place in zip(self.names, self.places, strict=True):
            if _is_within(place, os.path.realpath(cache)):
                raise exits.Failure(f"--generates is inside the cache: '{name}'")

    def why_incomplete(self) -> str | None:
        """After a run: why these paths are not what it built, if so."""
        for name, place, before in zip(self.names, self.places, self._links_before, strict=True):
            if not os.path.lexists(place):
                return f"the command did not make '{name}'"
            if before and before == _link_stamp(place):
                return f"'{name}' is a link that the command did not make; name where it leads"
        return None


def _tidied(path: str) -> str:
    """One spelling for `out`, `./out` and `out/`. A `..` stays, as it may follow a link."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return ("/" if path.startswith("/") else "") + "/".join(parts) or "."


def _link_stamp(path: str) -> tuple[int, int] | None:
    if not os.path.islink(path):
        return None
    status = os.lstat(path)
    return status.st_ino, status.st_ctime_ns

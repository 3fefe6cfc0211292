"""Finding a command's entry, and serving it."""

import os

from common.cli import durations, exits
from common.process import descriptors, loop
from common.state import keys
from common.streams import output
from memoize import cache
from memoize.cache import Entry
from memoize.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from memoize.about import About


class Lookup:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Where the command reads stdin, if we have used up ours.
        self.stdin: int | None = None
        self.missing_dependencies: list[str] = []
        # Why there can be no entry, if the directory cannot be made.
        self.fault: exits.Failure | None = None
        self._abouts: dict[Entry, About | None] = {}
        self._unusable = "there is no entry"
        fields = self._key_fields()
        self._name = settings.name or keys.of_fields(fields)
        try:
            self.path = self.locate()
        except exits.Failure as failure:
            if settings.mode in ("--cache-only", "--forget") or not _is_from_system(failure):
                raise
            self.path, self.fault = "", failure

    def _key_fields(self) -> list[str]:
        settings, fields = self.settings, list(self.settings.command)
        # No argument can hold a NUL, so none can pass for one of these.
        if settings.workdir and not (settings.file or settings.name):
            fields.append(f"\0workdir\0{keys.working_directory()}")
        if settings.stdin:
            from memoize.stdin import digest

            hashed, self.stdin = digest(always_copies=settings.refresh_after is not None)
            fields.append(f"\0stdin\0{hashed}")
        for name in settings.variables:
            fields.append(
                f"\0env\0{name}" + (f"\0{os.environ[name]}" if name in os.environ else "")
            )
        if (settings.dependencies or settings.hashed) and not (settings.file or settings.name):
            from memoize import dependencies

            more, self.missing_dependencies = dependencies.key_fields(settings)
            fields += more
        return fields

    def locate(self) -> str:
        """The entry's path. The cache's directory is made if it is missing."""
        if self.settings.file:
            return os.path.realpath(self.settings.file)
        return f"{self.settings.cache_directory()}/{self._name}{cache.SUFFIX}"

    def forget(self) -> None:
        cache.forget(self.path)
        cache.forget(cache.beside(self.path, cache.FAILURE))

    def _about(self, entry: Entry) -> "About | None":
        from memoize import about

        if entry not in self._abouts:
            self._abouts[entry] = about.read(entry)
        return self._abouts[entry]

    def entry(self) -> Entry | None:
        """The entry of a success, whatever its age, if it has what this caller asks for."""
        if not (entry := cache.open_entry(self.path)):
            return None
        size = entry.size
        if self.settings.stderr:
            if not (about := self._about(entry)) or not about.has_stderr:
                self._unusable = "the entry was made without --stderr"
                return None
            size += about.stderr_size
        self._unusable = "the entry is empty, and -e is not given"
        return entry if size or self.settings.empty else None

    def failure(self) -> Entry | None:
        """The entry of a failure, if the caller takes one and it is young enough."""
        longest = self.settings.cache_failure
        if longest is None or self.settings.mode == "--refresh" or self.fault:
            return None
        entry = cache.open_entry(cache.beside(self.path, cache.FAILURE))
        if not entry or not entry.is_younger_than(longest) or not (about := self._about(entry)):
            return None
        return entry if about.has_stderr or not self.settings.stderr else None

    def why_missed(self, entry: Entry | None) -> str:
        if self.settings.mode == "--refresh":
            return "--refresh is given"
        if entry is None:
            return self._unusable
        if entry.age < 0:
            return "the entry is from the future"
        age, ttl = durations.show(entry.age), durations.show(self.settings.ttl)
        return f"the entry has expired: it is {age} old, and the TTL is {ttl}"

    def may_stand_in(self, entry: Entry) -> bool:
        grace = self.settings.stale_if_error
        return grace is not None and entry.is_younger_than(self.settings.ttl + grace)

    def serve_hit(self, entry: Entry) -> int:
        exits.log(f"fresh cache is found with size: {entry.size}")
        if self.settings.slide:
            os.utime(entry.descriptor)
        return self._serve(entry)

    def serve_stale(self, entry: Entry, reason: str) -> int:
        exits.say(f"{reason}; serving a stale entry, {durations.show(entry.age)} old")
        return self._serve(entry)

    def serve_failure(self, failure: Entry, old: Entry | None) -> int:
        status = about.status if (about := self._about(failure)) else exits.FAILED
        reason = f"the command failed with status {status}, {durations.show(failure.age)} ago"
        if old and self.may_stand_in(old):
            return self.serve_stale(old, reason)
        exits.log(reason)
        self._serve(failure, with_stdout=not self.settings.buffer)
        return status

    def _serve(self, entry: Entry, with_stdout: bool = True) -> int:
        exits.report("cached")
        if with_stdout:
            _send(1, entry.descriptor, 0, entry.size)
        about = self.settings.stderr and not descriptors.was_closed(2) and self._about(entry)
        if about:
            _send(2, about.descriptor, about.stderr_start, about.stderr_size)
        return 0


def _send(stream: int, file: int, start: int, size: int) -> None:
    try:
        loop.call(output.send_file, stream, file, start, start + size)
    except BrokenPipeError:
        return  # The reader has had enough, which changes no status.


def _is_from_system(error: BaseException | None) -> bool:
    """Whether the system refused us, and not we a directory that is unsafe or mistyped."""
    while isinstance(error, exits.Failure):
        error = error.__context__
    return isinstance(error, OSError) and not isinstance(
        error, FileExistsError | NotADirectoryError
    )

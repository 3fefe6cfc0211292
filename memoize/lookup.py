"""From a command line to its entry: the settings, the key, and whether the entry answers.

An entry is found in two steps. The key, a hash of the arguments and of whatever the options add,
names its file. The entry's details then say whether it answers this caller: `Lookup._mismatch`
lists the reasons why it may not. Nothing here takes a lock or runs the command; `miss` does both.
"""

import os

from runutils.common.cli import durations, exits, messages
from runutils.common.cli.options import Arguments, not_empty
from runutils.common.process import stack
from runutils.common.state import directories, keys
from runutils.common.streams import output
from runutils.common.system import descriptors, signals
from runutils.memoize import cache, inputs
from runutils.memoize.cache import Entry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runutils.memoize.dependencies import Dependencies
    from runutils.memoize.generated import Generated


def parse_variable(name: str) -> str:
    """Refuse a name that no variable can have, as it would never change the key."""
    if not name or any(char in name for char in "=,$ \r"):
        raise ValueError("expected one variable's name; repeat the option for more")
    return name


def parse_size(text: str) -> int:
    from runutils.common.cli import sizes

    return 0 if text.strip() == "0" else sizes.parse(text)


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.ttl = arguments.get("--ttl", durations.parse, 86400.0)
        self.label = arguments.text("--label")
        self.any_directory = arguments.one_of("--workdir", "--any-dir") == "--any-dir"
        self.stdin = arguments.has("--stdin")
        self.variables = sorted(set(arguments.all("--env", parse_variable)))
        self.deps = sorted(set(arguments.all("--dep", str)))
        self.hashed = sorted(set(arguments.all("--hash", str)))
        self.generates = arguments.all("--generates", not_empty)
        self.stderr = arguments.has("--stderr")
        self.cache_failure = arguments.get("--cache-failure", durations.parse, None)
        self.refresh_after = arguments.get("--refresh-after", durations.parse, None)
        self.slide = arguments.has("--slide")
        self.empty = arguments.has("--empty") or bool(self.generates)
        self.stale_if_error = arguments.get("--stale-if-error", durations.parse, None)
        self.buffer = arguments.has("--buffer") or self.stale_if_error is not None
        self.mode = arguments.one_of("--cache-only", "--refresh", "--forget", "--list")
        self.clears = arguments.one_of("--clear", "--prune") == "--clear"
        self.max_size = arguments.get("--max-size", parse_size, None)
        self.prune = arguments.get("--prune", durations.parse, None)
        # The options given that remove entries in bulk.
        self.sweeps = [name for name in ("--clear", "--prune", "--max-size") if arguments.has(name)]
        self.file = arguments.text("--file")
        # The entry's name within the cache, if the user chose one.
        self.name = None if self.file else os.environ.get("MEMOIZE_FILENAME")
        # Whether the key names the entry, and not the user.
        self.is_keyed = not (self.file or self.name)
        self.directory = arguments.text("--dir")
        self.foreground = arguments.has("--foreground")
        self._check(arguments)
        only_names_entry = not self.is_keyed and self.mode in ("--cache-only", "--forget")
        is_optional = self.sweeps or self.mode == "--list" or only_names_entry
        self.command = arguments.operands if is_optional else arguments.command()

    def _check(self, arguments: Arguments) -> None:
        """Refuse options that do not go together."""
        for name in self.sweeps:
            if self.file:
                raise exits.Failure(f"{name} and --file are mutually exclusive (use --forget)")
            arguments.one_of("--list", name)
        arguments.one_of("--list", "--file")
        # Sliding would keep the entry too young ever to be renewed.
        arguments.one_of("--slide", "--refresh-after")
        # A renewal would build in the working directory, behind the caller's back.
        arguments.one_of("--generates", "--refresh-after")
        if self.mode == "--list" and arguments.operands:
            raise exits.Failure(f"--list takes no command: '{arguments.operands[0]}'")
        if self.name and "/" in self.name:
            raise exits.Failure(f"invalid MEMOIZE_FILENAME: '{self.name}' (for a path, use --file)")

    def cache_root(self) -> str:
        """The cache's top directory, which is made if it is missing."""
        return directories.despite_removal(lambda: directories.directory("memoize", self.directory))

    def cache_directory(self) -> str:
        """Where the entries of this label are."""
        root = self.cache_root()
        return f"{root}/{keys.of_label(self.label)}" if self.label else root


class Lookup:
    """One caller's entry: where it is, whether it answers, and serving it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Where the command reads stdin, if we have used up ours.
        self.stdin: int | None = None
        self.dependencies: Dependencies | None = None
        # Why there can be no entry, if the directory cannot be made. `path` is then of no use.
        self.fault: exits.Failure | None = None
        self.path = ""
        # An argument that names input which the key does not cover, so that no entry will do.
        self.named_input: str | None = None
        # The files to which PATH leads the command.
        self.programs: list[str] = []
        # Why the entry that is there does not answer this caller.
        self.unusable: str | None = None
        # The real path of a cache that the user chose, and whether it may move with a checkout.
        self._root: str | None = None
        self._may_move = False
        if settings.directory:
            chosen = os.path.expanduser(settings.directory)
            self._root = os.path.realpath(chosen)
            self._may_move = not os.path.isabs(chosen)
        self.generated = self._find_generated() if settings.generates else None
        self._read_inputs()
        self._names = self._entry_names()
        self._locate_or_note_fault()

    def _locate_or_note_fault(self) -> None:
        """A cache that the system denies us does not keep the command from running."""
        try:
            self.locate()
        except exits.Failure as failure:
            if self.settings.mode in ("--cache-only", "--forget") or not _is_from_system(failure):
                raise
            self.fault = failure

    def _find_generated(self) -> "Generated":
        """The paths of --generates. Raises if a hit would write over something else there."""
        from runutils.memoize.dependencies import fixed_part
        from runutils.memoize.generated import Generated

        settings = self.settings
        generated = Generated(settings.generates)
        generated.refuse_overlap("the working directory", ".")
        for path in *settings.deps, *settings.hashed:
            generated.refuse_overlap(f"the dependency '{path}'", fixed_part(path))
        root = settings.file or self._root or settings.cache_root()
        generated.refuse_overlap("the cache", root)
        generated.refuse_inside(root)
        return generated

    def _read_inputs(self) -> None:
        """Look at what the output depends on: stdin, the dependencies and the programs."""
        settings = self.settings
        self._stdin_hash: str | None = None
        if settings.stdin:
            may_renew = settings.refresh_after is not None
            self._stdin_hash, self.stdin = inputs.hash_stdin(always_copies=may_renew)
        if not settings.is_keyed:
            return
        if settings.deps or settings.hashed:
            from runutils.memoize.dependencies import Dependencies

            self.dependencies = Dependencies(
                settings.deps, settings.hashed, settings.cache_root, self.generated
            )
        self.named_input = inputs.named_descriptor(settings.command, settings.stdin)
        self.programs = [self._portable(path) for path in inputs.program_paths(settings.command)]

    def _entry_names(self) -> list[str]:
        """The names that the entry may have in the cache. A new entry gets the first."""
        settings = self.settings
        if not settings.is_keyed:
            return [settings.name] if settings.name else []
        fields = self._option_fields()
        if settings.any_directory:
            return [keys.of_fields([*settings.command, *fields])]
        return [
            keys.of_fields([*settings.command, f"\0workdir\0{directory}", *fields])
            for directory in self._working_directory_names()
        ]

    def _option_fields(self) -> list[str]:
        """What the options add to the key. Each starts with a NUL, which no argument can hold."""
        fields = []
        if self._stdin_hash:
            fields.append(f"\0stdin\0{self._stdin_hash}")
        for name in self.settings.variables:
            value = f"\0{os.environ[name]}" if name in os.environ else ""
            fields.append(f"\0env\0{name}{value}")
        if self.dependencies:
            fields += self.dependencies.fields
        if self.generated:
            fields += [f"\0generates\0{name}" for name in self.generated.names]
        return fields

    def _working_directory_names(self) -> list[str]:
        """The ways in which a key may name the working directory, the preferred one first.

        One caller may name a cache by a relative path and another by an absolute one, and each
        must find the other's entries.
        """
        absolute = keys.working_directory()
        if self._root is None:
            return [absolute]
        relative = os.path.relpath(absolute, self._root)
        return [relative, absolute] if self._may_move else [absolute, relative]

    def _portable(self, path: str) -> str:
        """A program of the checkout that holds the cache is named from there."""
        if self._root and self._may_move:
            checkout = os.path.commonpath([self._root, keys.working_directory()])
            if path.startswith(f"{checkout}/"):
                return os.path.relpath(path, self._root)
        return path

    def _paths(self) -> list[str]:
        if self.settings.file:
            return [os.path.realpath(self.settings.file)]
        directory = self.settings.cache_directory()
        return [f"{directory}/{name}{cache.SUFFIX}" for name in self._names]

    def locate(self) -> None:
        """Set the entry's path. The cache's directory is made if it is missing."""
        paths = self._paths()
        self.path = next(filter(os.path.lexists, paths), paths[0])

    def forget(self) -> None:
        """Remove the entry and any stored failure, and cancel a run that is writing either."""
        for path in self._paths():
            directories.remove(cache.beside(path, cache.NEXT_DETAILS))
            cache.forget(path)
            cache.forget(cache.beside(path, cache.FAILURE))

    def _open(self, path: str) -> Entry | None:
        """The entry there, whatever its age, if it answers this caller."""
        if entry := cache.open_entry(path):
            self.unusable = self._mismatch(entry)
        return None if self.unusable else entry

    def _mismatch(self, entry: Entry) -> str | None:
        """Why the entry does not answer this caller, whatever its age. None if it does."""
        settings = self.settings
        if settings.is_keyed and not entry.is_intact:  # The user may rewrite a file that they name.
            return "the entry is damaged"
        if settings.stderr and entry.stderr_size < 0:
            return "the entry was made without --stderr"
        if self.named_input:
            return f"an argument is input: '{self.named_input}'"
        if self.dependencies and self.dependencies.fault:
            return self.dependencies.fault
        if self.generated and entry.status == 0 and entry.archive_count == 0:
            return "the entry was made without --generates"
        if not settings.is_keyed:
            return None  # An entry that the user names answers any command, with any input.
        if entry.programs and (others := set(self.programs).difference(entry.programs)):
            return f"the entry was not made by '{min(others)}'"
        for word, version in entry.versions.items():
            if self._has_changed(word, version):
                return f"its program has changed: '{word}'"
        if not settings.stdin and entry.unread < inputs.offered():
            return "the entry was made without input; add </dev/null if there is none"
        return None

    def _has_changed(self, word: str, version: str) -> bool:
        """A program that PATH lacks is no change, as a hit may spare installing it."""
        now = inputs.version_of(word)
        if now is None:
            return "/" in word and self.settings.mode != "--cache-only"
        return now != version

    def restore(self, entry: Entry) -> bool:
        """Put back what the entry's command generated. If that fails, the entry is a miss."""
        if not self.generated:
            return True
        from runutils.memoize import archive

        try:
            archive.restore(
                self.generated.places, entry.details_file, entry.archive_start, entry.archive_count
            )
        except (cache.Unusable, OSError) as error:
            cause = exits.explain(error) if isinstance(error, OSError) else error
            self.unusable = f"cannot restore from the entry: {cause}"
            if self.settings.mode != "--cache-only":
                messages.say(self.unusable)
            return False
        return True

    def entry(self) -> Entry | None:
        """The entry of a success, whatever its age, if it answers this caller."""
        entry = self._open(self.path)
        if entry is None:
            return None
        has_output = entry.size > 0 or (self.settings.stderr and entry.stderr_size > 0)
        if has_output or self.settings.empty:
            return entry
        self.unusable = "the entry is empty, and -e is not given"
        return None

    def failure(self) -> Entry | None:
        """The entry of a failure, if the caller takes one and it is young enough."""
        longest = self.settings.cache_failure
        if longest is None or self.settings.mode == "--refresh" or self.fault:
            return None
        entry = self._open(cache.beside(self.path, cache.FAILURE))
        return entry if entry and entry.is_younger_than(longest) and entry.status else None

    def why_missed(self, entry: Entry | None) -> str:
        """The reason for a miss, for --verbose. `entry` is what `entry()` found."""
        if self.settings.mode == "--refresh":
            return "--refresh is given"
        if entry is None or self.unusable:
            return self.unusable or "there is no entry"
        if entry.is_younger_than(self.settings.ttl):
            return "the entry does not answer this run"
        if entry.age < 0:
            return "the entry is from the future"
        age, ttl = durations.show(entry.age), durations.show(self.settings.ttl)
        return f"the entry has expired: it is {age} old, and the TTL is {ttl}"

    def may_serve_stale(self, entry: Entry) -> bool:
        grace = self.settings.stale_if_error
        return grace is not None and entry.is_younger_than(self.settings.ttl + grace)

    def serve_hit(self, entry: Entry) -> int:
        messages.log(f"fresh cache is found with size: {entry.size}")
        if self.settings.slide:
            os.utime(entry.descriptor)
        return self._serve(entry)

    def serve_stale(self, entry: Entry, reason: str) -> int:
        messages.say(f"{reason}; serving a stale entry, {durations.show(entry.age)} old")
        return self._serve(entry)

    def serve_failure(self, failure: Entry, old: Entry | None) -> int:
        """Replay a stored failure, unless --stale-if-error allows the old entry in its place."""
        reason = f"the command failed with status {failure.status}"
        reason += f", {durations.show(failure.age)} ago"
        if old and self.may_serve_stale(old) and self.restore(old):
            return self.serve_stale(old, reason)
        messages.log(reason)
        self._serve(failure, with_stdout=not self.settings.buffer)
        return failure.status

    def _serve(self, entry: Entry, with_stdout: bool = True) -> int:
        stack.report("cached")
        if with_stdout:
            _send(1, entry.descriptor, 0, entry.size)
        if self.settings.stderr and not descriptors.was_closed(2):
            _send(2, entry.details_file, entry.stderr_start, entry.stderr_size)
        return 0


def _send(stream: int, file: int, start: int, size: int) -> None:
    try:
        if signals.are_held():  # We have waited or run the command. A plain hit needs no loop.
            from runutils.common.process import loop

            loop.call(output.pass_on_file, stream, file, start, start + size)
        else:
            output.pass_on_file(stream, file, start, start + size)
    except BrokenPipeError:
        return  # The reader has had enough, which changes no status.


def _is_from_system(failure: exits.Failure) -> bool:
    """Whether the system refused us, and not we a directory that is unsafe or mistyped."""
    error = exits.system_cause(failure)
    is_mistyped = isinstance(error, FileExistsError | NotADirectoryError)
    return isinstance(error, OSError) and not is_mistyped

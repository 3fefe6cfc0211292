"""A job's history on disk: adding a run, reading the runs, and pruning them.

As a run starts, its runlog writes `ID.running.json` and keeps that flocked. As it ends, runlog puts
the outcome there, appends the same record to `history.jsonl`, and removes the first file. Writers
hold the job's `lock` for each of those two steps. Readers take no lock.

So a KILL or a reboot leaves a `running` record that nobody has locked, which reads as `lost`. A
full disk leaves the outcome in that file. The next run to end moves either one into the history.
"""

import fcntl
import os

from runutils.common.cli import exits, messages
from runutils.common.state import directories, locks
from runutils.common.streams import output
from runutils.runlog.record import Run, to_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

FINISHED, LOCK, DEADLINE, ALERT = "history.jsonl", "lock", "every", "alert"
# The paths of the metrics files that the job has written, each followed by a NUL.
METRICS = "metrics"
# After a run's id: its record while it runs, which it keeps flocked, and the end of its output.
RUNNING, OUTPUT = ".running.json", ".output.json"
# Where a history that is being taken over waits, inside the new one.
TAKEN = "taken"
RECENT_OUTPUTS = 20
# The lock is held for a millisecond, unless its holder was suspended.
LOCK_TIMEOUT = 5.0
# Blanks after the record of a running job, so that its end can be written on a full disk.
RESERVE = b" " * 64


def root_of(chosen: str) -> str:
    return directories.typed_path(chosen) if chosen else directories.lasting_directory("runlog")


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError:
        return b""


def _store(path: str, data: bytes) -> None:
    from runutils.common.state import replacement  # A short, silent run has no need of it.

    replacement.replace(path, data, 0o600, for_owner=True)


class Recording:
    """Records one run. No fault here stops the job: the first is reported, and no more."""

    def __init__(self, chosen: str, key: str, run: Run) -> None:
        self.directory = ""
        self._chosen, self._key, self._run = chosen, key, run
        self._running: int | None = None
        self._has_complained = False
        # Whether the run's end is in the history, so that later runs can count it.
        self.is_stored = False

    def begin(self, old_key: str, deadline: float | None) -> None:
        self.while_locked(lambda: self._note_start(old_key, deadline))

    def save_output(self, data: bytes) -> None:
        if self.directory:
            line = to_line({"id": self._run.id, "output": data.decode(errors="surrogateescape")})
            self._try(_store, self._path(OUTPUT), line)

    def end(self, run: Run, data: bytes, keep: int) -> None:
        line = to_line(run.fields)
        if self._running is not None:  # If the history has no room, a later run moves it there.
            self._try(output.write_at, self._running, line, 0)
        if data and not run.is_skip:
            self.save_output(data)
        self.while_locked(lambda: self._append(line, keep))

    def note_metrics(self, path: str) -> None:
        """Remember that file, for --forget to remove."""

        def note() -> None:
            known, entry = read(f"{self.directory}/{METRICS}"), os.fsencode(path)
            if entry not in known.split(b"\0"):
                _store(f"{self.directory}/{METRICS}", known + entry + b"\0")

        self.while_locked(note)

    def while_locked(self, work: "Callable[[], None]") -> None:
        self._try(self._locked, work)

    def _try(self, work: "Callable[..., None]", *arguments: object) -> None:
        try:
            work(*arguments)
        except (exits.Failure, OSError) as error:
            if not self._has_complained:
                messages.say(f"cannot record the run: {exits.explain(error)}")
            self._has_complained = True

    def _path(self, suffix: str) -> str:
        return f"{self.directory}/{self._run.id}{suffix}"

    def _locked(self, work: "Callable[[], None]") -> None:
        root = directories.make_directory(root_of(self._chosen), for_owner=True)
        self.directory = directories.make_directory(f"{root}/{self._key}", for_owner=True)
        lock = directories.open_shared(f"{self.directory}/{LOCK}", 0o600)
        try:
            if not locks.lock(lock, LOCK_TIMEOUT):
                raise exits.Failure(f"another process keeps it locked: '{self.directory}'")
            work()
        finally:
            os.close(lock)

    def _note_start(self, old_key: str, deadline: float | None) -> None:
        descriptor = directories.open_shared(self._path(RUNNING), 0o600)
        locks.lock(descriptor, LOCK_TIMEOUT)  # Held until we exit.
        try:
            output.write_at(descriptor, to_line(self._run.fields) + RESERVE, 0)
        except OSError:
            directories.remove(self._path(RUNNING))
            raise
        self._running = descriptor
        if old_key:
            self._take_over(old_key)
        path, text = f"{self.directory}/{DEADLINE}", f"{deadline}\n".encode()
        if deadline is not None and read(path) != text:
            _store(path, text)

    def _take_over(self, old_key: str) -> None:
        """Add the runs that are recorded under the command's words as they were typed."""
        taken = f"{self.directory}/{TAKEN}"
        if not os.path.isdir(taken):  # Or a run was KILLed halfway through this.
            try:  # Of several jobs with the same words, this lets only one have them.
                os.rename(f"{os.path.dirname(self.directory)}/{old_key}", taken)
            except FileNotFoundError:
                return
        path, old = f"{self.directory}/{FINISHED}", read(f"{taken}/{FINISHED}")
        lines = (old[: old.rfind(b"\n") + 1] + read(path)).splitlines(keepends=True)
        _store(path, b"".join(dict.fromkeys(lines)))
        for name in os.listdir(taken):
            is_setting = name in (DEADLINE, ALERT) and not os.path.exists(
                f"{self.directory}/{name}"
            )
            if is_setting or name.endswith((RUNNING, OUTPUT)):
                os.rename(f"{taken}/{name}", f"{self.directory}/{name}")
            else:
                os.unlink(f"{taken}/{name}")
        os.rmdir(taken)

    def _append(self, line: bytes, keep: int) -> None:
        path = f"{self.directory}/{FINISHED}"
        old = read(path)
        whole = old.rfind(b"\n") + 1  # A KILL or a full disk may have cut the last line short.
        descriptor = directories.open_shared(path, 0o600)
        try:
            output.write_at(descriptor, line, whole)
            whole += len(line)
        finally:
            os.ftruncate(descriptor, whole)
            os.close(descriptor)
        self.is_stored = True
        directories.remove(self._path(RUNNING))
        names = os.listdir(self.directory)
        # Rewriting the file is slow, so a long history may grow by a twentieth first.
        is_long = old.count(b"\n") >= keep + keep // 100 * 5
        has_many_files = len(names) > 2 * RECENT_OUTPUTS
        if is_long or has_many_files or any(name.endswith(RUNNING) for name in names):
            StoredJob(self.directory).prune(keep)


class StoredJob:
    """The stored runs. Reading them takes no lock that a run waits for."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._names = names_in(directory)
        # In this order, a run that ends meanwhile is seen at least once.
        found = (self._read_unlisted(name) for name in self._names if name.endswith(RUNNING))
        unlisted = [run for run in found if run]
        history = read(f"{directory}/{FINISHED}")
        self._unlisted = [run for run in unlisted if f'"{run.id}"'.encode() not in history]
        self.running = [run for run in self._unlisted if run.outcome == "running"]
        self._lines = history.split(b"\n")[:-1]
        # What has been found damaged so far.
        self.damage: set[str] = set()
        # How often the job must succeed, or 0.
        self.deadline, self.is_deadline_damaged = 0.0, False
        try:
            self.deadline = float(read(f"{directory}/{DEADLINE}") or 0)
        except ValueError:
            self.is_deadline_damaged = True
            self.damage.add(f"the deadline is damaged: '{directory}/{DEADLINE}'")

    def _read_unlisted(self, name: str) -> Run | None:
        """The record in a run's own file, as `lost` if its runlog has died without ending it."""
        try:
            with open(f"{self.directory}/{name}", "rb") as file:
                if not os.fstat(file.fileno()).st_size:
                    return None  # It is new, and its runlog is about to lock it.
                is_over = locks.try_lock(file.fileno(), fcntl.LOCK_SH)
                run = Run.parse(file.readline())
        except FileNotFoundError:
            return None
        last = run.outcome if run and run.outcome != "running" else "lost"
        return run and run.with_fields(outcome=last if is_over else "running")

    def runs(self, is_candidate: "Callable[[bytes], object]" = lambda _: True) -> "Iterator[Run]":
        """The last to end comes first. Lines are parsed lazily, and only if they are candidates."""
        unlisted = self._unlisted[:]
        for number in range(len(self._lines), 0, -1):
            if not is_candidate(line := self._lines[number - 1]):
                continue
            if not (run := Run.parse(line)):
                self.damage.add(f"line {number} is damaged: '{self.directory}/{FINISHED}'")
                continue
            while unlisted and unlisted[-1].ended > run.ended:
                yield unlisted.pop()
            yield run
        yield from reversed(unlisted)

    def failures(self) -> "Iterator[Run]":
        runs = self.runs(lambda line: b'"outcome":"ok"' not in line)
        return (run for run in runs if run.is_failure)

    def last(self, is_wanted: "Callable[[Run], object]") -> Run | None:
        return next(filter(is_wanted, self.runs()), None)

    def last_started(self) -> Run | None:
        """The last run that was no skip, which must not hide how the run before it went."""
        return self.last(lambda run: not run.is_skip)

    def last_start(self) -> float:
        """When the latest run started, skips included. The last to end may have started sooner."""
        latest = max((run.started for run in self.running), default=0.0)
        for run in self.runs():
            if run.ended < latest and run.outcome != "running":
                break
            latest = max(latest, run.started)
        return latest

    def with_id(self, run_id: str) -> Run | None:
        quoted = os.fsencode(f'"{run_id}"')
        runs = self.runs(lambda line: quoted in line)
        return next((run for run in runs if run.id == run_id), None)

    def output(self, run: Run) -> str | None:
        """None if there was none, or it is no longer kept."""
        import json

        try:
            return str(json.loads(read(f"{self.directory}/{run.id}{OUTPUT}"))["output"])
        except (ValueError, KeyError, TypeError):
            return None

    def prune(self, keep: int) -> None:
        """List the runs that were lost, and drop old records and outputs. Needs the job's lock."""
        runs = [run for run in self.runs() if run.outcome != "running"]
        successes = [run for run in runs if run.is_success]
        failures = [run for run in runs if run.is_failure]
        protected = {run.id for run in (*runs[:1], *successes[:1], *failures[:1])}
        others = [run.id for run in runs if run.id not in protected]
        kept = protected.union(others[: max(keep - len(protected), 0)])
        runs = [run for run in runs if run.id in kept]
        if len(runs) != len(self._lines) or len(self._unlisted) != len(self.running):
            lines = (to_line(run.fields) for run in reversed(runs))
            _store(f"{self.directory}/{FINISHED}", b"".join(lines))
        running = {run.id for run in self.running}
        with_output = protected.union([run.id for run in runs if not run.is_skip][:RECENT_OUTPUTS])
        for name in self._names:
            run = name.partition(".")[0]
            is_wanted = run in running or (name.endswith(OUTPUT) and run in with_output)
            if name.endswith((OUTPUT, RUNNING)) and not is_wanted:
                directories.remove(f"{self.directory}/{name}")


def names_in(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except FileNotFoundError:
        return []

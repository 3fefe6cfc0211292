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
    """The file's bytes, or none if it is missing."""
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

    def begin(self, old_key: str | None, deadline: float | None) -> None:
        """Write the run's own file, and the job's deadline if --every gave one."""
        self.while_locked(lambda: self._note_start(old_key, deadline))

    def save_output(self, data: bytes) -> None:
        if self.directory:
            line = to_line({"id": self._run.id, "output": data.decode(errors="surrogateescape")})
            self._try(_store, self._path(OUTPUT), line)

    def end(self, run: Run, data: bytes, keep: int) -> None:
        """Store the outcome and the output, and prune the history to about `keep` runs."""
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
        """Call `work` under the job's lock. A fault is reported, and not raised."""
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

    def _note_start(self, old_key: str | None, deadline: float | None) -> None:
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
        """Add the runs that are recorded under the job's old key.

        The old directory is first renamed into ours, so that of several jobs with the same old key
        only one gets it. A KILL after that leaves it there, and the next run finishes the work.
        """
        taken = f"{self.directory}/{TAKEN}"
        if not os.path.isdir(taken):
            try:
                os.rename(f"{os.path.dirname(self.directory)}/{old_key}", taken)
            except FileNotFoundError:
                return
        path, old = f"{self.directory}/{FINISHED}", read(f"{taken}/{FINISHED}")
        lines = (old[: _end_of_whole_lines(old)] + read(path)).splitlines(keepends=True)
        _store(path, b"".join(dict.fromkeys(lines)))  # A second try would repeat lines.
        for name in os.listdir(taken):
            source, target = f"{taken}/{name}", f"{self.directory}/{name}"
            is_missing_setting = name in (DEADLINE, ALERT) and not os.path.exists(target)
            if is_missing_setting or name.endswith((RUNNING, OUTPUT)):
                os.rename(source, target)
            else:
                os.unlink(source)
        os.rmdir(taken)

    def _append(self, line: bytes, keep: int) -> None:
        path = f"{self.directory}/{FINISHED}"
        old = read(path)
        end = _end_of_whole_lines(old)
        descriptor = directories.open_shared(path, 0o600)
        try:
            output.write_at(descriptor, line, end)
            end += len(line)
        finally:
            os.ftruncate(descriptor, end)
            os.close(descriptor)
        self.is_stored = True
        directories.remove(self._path(RUNNING))
        if self._needs_pruning(old.count(b"\n"), keep):
            StoredJob(self.directory).prune(keep)

    def _needs_pruning(self, earlier_runs: int, keep: int) -> bool:
        """Whether there are too many runs or outputs, or a run that may be lost."""
        names = os.listdir(self.directory)
        # Rewriting the file is slow, so a long history may grow by a twentieth first.
        is_long = earlier_runs >= keep + keep // 100 * 5
        has_many_files = len(names) > 2 * RECENT_OUTPUTS
        return is_long or has_many_files or any(name.endswith(RUNNING) for name in names)


def _end_of_whole_lines(history: bytes) -> int:
    """Where the last whole line ends. A KILL or a full disk may have cut the next one short."""
    return history.rfind(b"\n") + 1


class StoredJob:
    """A job's stored runs, as they were when this was made. No run waits for a reader.

    A run is unlisted while it has its own file and no line in the history. It is then running or
    lost, or it ended on a full disk.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._names = names_in(directory)
        # The runs' own files come before the history, so one that ends meanwhile is not missed.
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
        if run is None:
            return None
        if not is_over:
            return run.with_fields(outcome="running")
        return run.with_fields(outcome="lost") if run.outcome == "running" else run

    def runs(self, is_candidate: "Callable[[bytes], object]" = lambda _: True) -> "Iterator[Run]":
        """The runs, from the last to end to the first.

        Parsing is slow, so a line is parsed only when it is reached, and only if `is_candidate`
        accepts its bytes. Unlisted runs are always included.
        """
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
        """Move lost runs into the history, and drop old records and outputs. Needs the job's lock.

        The last run, the last success and the last failure stay, whatever `keep` is.
        """
        over = [run for run in self.runs() if run.outcome != "running"]
        successes = [run for run in over if run.is_success]
        failures = [run for run in over if run.is_failure]
        protected = {runs[0].id for runs in (over, successes, failures) if runs}
        others = [run.id for run in over if run.id not in protected]
        room = max(keep - len(protected), 0)
        kept_ids = protected.union(others[:room])
        kept = [run for run in over if run.id in kept_ids]
        self._rewrite_history(kept)
        recent = [run.id for run in kept if not run.is_skip][:RECENT_OUTPUTS]
        self._remove_files_of_runs(but_outputs_of=protected.union(recent))

    def _rewrite_history(self, runs: list[Run]) -> None:
        """Make the history hold those runs, which come latest first, unless it does already."""
        has_unlisted_ends = len(self._unlisted) != len(self.running)
        if has_unlisted_ends or len(runs) != len(self._lines):
            lines = (to_line(run.fields) for run in reversed(runs))
            _store(f"{self.directory}/{FINISHED}", b"".join(lines))

    def _remove_files_of_runs(self, but_outputs_of: set[str]) -> None:
        """Remove the own files of the runs that are over, except the outputs of these ids."""
        running = {run.id for run in self.running}
        for name in self._names:
            run_id = name.partition(".")[0]
            if run_id in running:
                continue
            if name.endswith(RUNNING) or (name.endswith(OUTPUT) and run_id not in but_outputs_of):
                directories.remove(f"{self.directory}/{name}")


def names_in(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except FileNotFoundError:
        return []

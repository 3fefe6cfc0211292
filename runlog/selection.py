"""The jobs that a query is about, and the names by which it shows them."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments, not_empty
from runutils.common.state import keys
from runutils.runlog import history
from runutils.runlog.history import StoredJob, names_in
from runutils.runlog.record import Identity, Run


class Selection:
    """The jobs that the command line names, by their labels or by a command; else all."""

    def __init__(self, mode: str, arguments: Arguments) -> None:
        self.labels, command = arguments.all("--label", not_empty), arguments.operands
        if self.labels and command:
            raise exits.Failure(f"{mode} runs no command; put its options first: '{command[0]}'")
        self.root = history.root_of(arguments.text("--dir"))
        # Each name that was asked for, and its directory.
        self.named = {label: self.directory_of(label) for label in self.labels}
        if command:
            directory = self._find(Identity("", command))
            if not os.path.isdir(directory) and os.path.isdir(self.directory_of(" ".join(command))):
                raise exits.Failure(f"that is a label, so give it with -l: '{' '.join(command)}'")
            self.named[shlex.join(keys.with_absolute_programs(command))] = directory
        self.description = ", ".join(self.named) or self.root
        # The directories that `jobs` could not read. One damaged record spoils no other.
        self.unreadable: set[str] = set()

    def directory_of(self, label: str) -> str:
        return f"{self.root}/{keys.of_label(label)}"

    def _find(self, identity: Identity) -> str:
        """A history under the command's words as typed counts until a run has taken it over."""
        if identity.old_key and os.path.isdir(old := f"{self.root}/{identity.old_key}"):
            return old
        return f"{self.root}/{identity.key}"

    def includes(self, label: str) -> bool:
        return label in self.labels or not self.named

    def jobs(self) -> Iterator[tuple[StoredJob, Run]]:
        """Each job that has a run, and its last. One that cannot be read is named on stderr."""
        directories = list(self.named.values()) or [
            f"{self.root}/{name}" for name in names_in(self.root) if len(name) == 64
        ]
        for directory in directories:
            try:
                job = StoredJob(directory)
            except OSError as error:
                messages.say(f"cannot read a job: {exits.explain(error)}")
                self.unreadable.add(directory)
                continue
            if last := next(job.runs(), None):
                yield job, last
            for damage in sorted(job.damage):
                messages.say(damage)
            if job.damage and (last is None or job.is_deadline_damaged):
                self.unreadable.add(directory)


def distinct_names(runs: list[Run]) -> list[str]:
    """The name of each run's job, with its directory where two jobs would look the same."""
    jobs = Counter(name for name, _ in {(run.name(), run.directory) for run in runs})
    return [
        f"{run.name()} (in {run.directory})"
        if run.directory and jobs[run.name()] > 1
        else run.name()
        for run in runs
    ]

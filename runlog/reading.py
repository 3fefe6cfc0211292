"""Reading the history. It takes no lock that a run could wait for, and creates nothing."""

import json
import os
from contextlib import suppress
from datetime import datetime
from typing import Any

from runlog.files import FINISHED, OUTPUT, RUNNING, read
from runlog.record import NO_FAILURES, SUCCESSES
from runlog.retention import read_unfinished


class Run:
    def __init__(self, directory: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.id: str = fields["id"]
        self.outcome: str = fields["outcome"]
        self.started = datetime.fromisoformat(fields["started"]).timestamp()
        self.seconds: float | None = fields["seconds"]
        self.ended = self.started + (self.seconds or 0)
        self.is_success = self.outcome in SUCCESSES
        self.is_failure = self.outcome not in NO_FAILURES
        self._directory = directory

    def output(self) -> str | None:
        """None if there was none, or it is no longer kept."""
        with suppress(ValueError, KeyError):
            return str(json.loads(read(f"{self._directory}/{self.id}{OUTPUT}"))["output"])
        return None


def runs_in(directory: str) -> list[Run]:
    """One label's runs, oldest first. A damaged line is passed over."""
    # In this order, a run that ends meanwhile is seen at least once, and its end wins.
    names = [name for name in _names_in(directory) if name.endswith(RUNNING)]
    lines = [read_unfinished(f"{directory}/{name}") for name in names]
    runs = {}
    for line in (*lines, *read(f"{directory}/{FINISHED}").splitlines()):
        with suppress(ValueError, KeyError, TypeError):
            run = Run(directory, json.loads(line))
            runs[run.id] = run
    return [run for _, run in sorted(runs.items())]


def all_labels(root: str) -> list[list[Run]]:
    keys = (name for name in _names_in(root) if len(name) == 64)
    return [runs for key in keys if (runs := runs_in(f"{root}/{key}"))]


def last_success(runs: list[Run]) -> Run | None:
    return max((run for run in runs if run.is_success), key=lambda run: run.ended, default=None)


def _names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []

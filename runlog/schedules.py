"""When the crontab says that each job is due.

A line is due only from when a query first saw it, as we cannot know how long it has been there.
Those moments are kept in the history, in a file for each host and user. Each query that can read
the crontab rewrites that file if a line has come or gone. So a line that is removed and put back
starts afresh.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Option
from runutils.common.state import directories, replacement
from runutils.runlog import crontab, history

# A job that is due this very minute is not late.
_GRACE = 60


class Schedules:
    def __init__(self, root: str, options: Sequence[Option]) -> None:
        """`root` is the history's directory, and `options` are runlog's own."""
        # By label: each schedule, and when it was first seen.
        self._first_seen: dict[str, dict[str, float]] = defaultdict(dict)
        # Why the schedules cannot be trusted, if so.
        self.fault: str | None = None
        host = os.uname().nodename.replace("/", "_")
        self._path = f"{root}/crontab-{os.geteuid()}-{host}.json"
        try:
            self._update(root, options)
        except (OSError, exits.Failure) as error:
            self.fault = f"cannot keep track of the crontab: {exits.explain(error)}"

    def _update(self, root: str, options: Sequence[Option]) -> None:
        stored = self._load()
        try:
            text = crontab.read()
        except (OSError, exits.Failure):
            if stored:
                raise
            return  # This user may not use cron.
        if text is None:
            return
        for line in crontab.lines_of(text, options):
            if line.history != os.path.realpath(root):
                messages.log(f"passing over {line.label}, whose history is '{line.history}'")
            elif _is_valid(line.schedule):
                seen = stored.get(line.label, {}).get(line.schedule, time.time())
                self._first_seen[line.label][line.schedule] = seen
        if self._first_seen != stored:
            directories.make_directory(root, for_owner=True)
            data = json.dumps(self._first_seen).encode() + b"\n"
            replacement.replace(self._path, data, 0o600, for_owner=True)

    def _load(self) -> dict[str, dict[str, float]]:
        try:
            stored = json.loads(history.read(self._path) or b"{}")
            return {
                label: {schedule: float(moment) for schedule, moment in moments.items()}
                for label, moments in stored.items()
            }
        except (ValueError, TypeError, AttributeError):
            self.fault = f"the crontab's lines count from now, as this was damaged: '{self._path}'"
            return {"": {}}  # No crontab gives this, so the file is written again.

    def labels(self) -> list[str]:
        return list(self._first_seen)

    def missed(self, label: str, last_start: float) -> float | None:
        """The first time at which the job was due since its last start, if it is late for that."""
        times = [
            _next_after(schedule, max(first_seen, last_start))
            for schedule, first_seen in self._first_seen.get(label, {}).items()
        ]
        return min((due for due in times if due and due + _GRACE <= time.time()), default=None)


def _is_valid(schedule: str) -> bool:
    try:
        CronSim(schedule, datetime.now(UTC))
    except CronSimError as error:
        messages.log(f"passing over a schedule: {error}: '{schedule}'")
        return False
    return True


def _next_after(schedule: str, moment: float) -> float | None:
    # In the hour that comes twice in autumn, the next time by the clock may be in the past.
    times = CronSim(schedule, datetime.fromtimestamp(moment, _system_zone()))
    return next((due.timestamp() for due in times if due.timestamp() > moment), None)


@cache
def _system_zone() -> tzinfo:
    """cron goes by this one, whatever TZ says in a crontab or in the caller's shell."""
    try:
        with open("/etc/localtime", "rb") as file:
            return ZoneInfo.from_file(file)
    except FileNotFoundError:
        return UTC

"""Whether a command's tree reads or writes, by the counters that Linux keeps.

Each sample compares every process's counters with those of the sample before. A process's total
includes the children that it has reaped, and every program reads a little just to start. So the
work of live threads is kept apart from that of ended ones: any read counts in a process that we
have seen before, but a new process or an ended child must have done more than start.
"""

import time
from collections import Counter

from runutils.common import suite
from runutils.common.process.tree import Tree
from runutils.common.system import accounting, proc
from runutils.common.system.processes import Process

# What our own programs read and write while they wait is no work of the command's.
OURS = {*suite.COMMANDS, "lock-guard", "output-relay"}
# Nor is sqlock's heartbeat, which goes through a client that this process starts.
KEEPER = "lock-keeper"
# Merely starting, as `sleep` does in a loop, reads headers in pieces smaller than this.
START_UP_READ = 2048


def _exceeds_start_up(counts: Counter[str]) -> bool:
    return counts["written"] > 0 or counts["read"] > max(counts["calls"], 1) * START_UP_READ


class _Work:
    """The counters of one process."""

    def __init__(self, live: Counter[str], ended: Counter[str]) -> None:
        self.live = live  # Of its threads that still run.
        self.ended = ended  # Of its threads that have ended, and the children that it has reaped.


def _work_of(pid: int, name: str | None) -> _Work | None:
    """None if we may not read that process's counters."""
    total = accounting.io_of(pid)
    if not total:
        return None
    live = accounting.io_of_live_threads(pid)
    if live is None:
        live = total
    return _Work(live=Counter() if name in OURS else live, ended=total - live)


def _has_worked(before: _Work | None, now: _Work) -> bool:
    """Whether a process has read or written between two samples. `before` is None for a new one."""
    if before is None:
        return _exceeds_start_up(now.live) or _exceeds_start_up(now.ended)
    if now.live["read"] > before.live["read"] or now.live["written"] > before.live["written"]:
        return True
    return _exceeds_start_up(now.ended - before.ended)


class Activity:
    """Knows when a tree last read or wrote: since its start, or only from now on."""

    def __init__(self, pid: int, leads_group: bool, from_start: bool) -> None:
        self._tree = Tree(pid, leads_group=leads_group)
        # What each process had done at the last sample, by its identity.
        self._seen: dict[tuple[int, str], _Work] = {}
        # The processes whose counters we may not read, as after sudo.
        self.hidden: list[Process] = []
        # When a sample last found work, by the monotonic clock.
        self.moved_at: float | None = None
        self.sample()
        if not from_start:
            self.moved_at = None

    def sample(self) -> None:
        """Read the counters again, and update `moved_at` and `hidden`."""
        members = self._tree.members()
        names = {each.pid: proc.name_of(each.pid) for each in members}
        before, self._seen = self._seen, {}
        self.hidden = []
        for process in members:
            if KEEPER in (names[process.pid], names.get(process.parent)):
                continue
            work = _work_of(process.pid, names[process.pid])
            if work is None:
                self.hidden.append(process)
                continue
            if _has_worked(before.get(process.identity), work):
                self.moved_at = time.monotonic()
            self._seen[process.identity] = work

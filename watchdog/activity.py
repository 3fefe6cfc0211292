"""Whether a command's tree reads or writes, by the counters that Linux keeps."""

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


class Activity:
    """Knows when a tree last read or wrote: since its start, or only from now on."""

    def __init__(self, pid: int, leads_group: bool, from_start: bool) -> None:
        self._tree = Tree(pid, leads_group=leads_group)
        # At the last sample, for each process: what its live threads had done, and the ended ones.
        self._seen: dict[tuple[int, str], tuple[Counter[str], Counter[str]]] = {}
        # The processes whose counters we may not read, as after sudo.
        self.hidden: list[Process] = []
        self.moved_at = 0.0
        self.sample()
        if not from_start:
            self.moved_at = 0.0

    def sample(self) -> None:
        members = self._tree.members()
        names = {each.pid: proc.name_of(each.pid) for each in members}
        before, self._seen, self.hidden = self._seen, {}, []
        for process in members:
            if KEEPER in (names[process.pid], names.get(process.parent)):
                continue
            if not (total := accounting.io_of(process.pid)):
                self.hidden.append(process)
                continue
            if (live := accounting.io_of_live_threads(process.pid)) is None:
                live = total
            own, ended = Counter() if names[process.pid] in OURS else live, total - live
            own_before, ended_before = before.get(process.identity, (Counter(), Counter()))
            has_read = process.identity in before and own["read"] > own_before["read"]
            if has_read or any(map(_exceeds_start_up, (own - own_before, ended - ended_before))):
                self.moved_at = time.monotonic()
            self._seen[process.identity] = own, ended

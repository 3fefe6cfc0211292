"""Summing up what the wrappers of a stack have reported. `stack` describes their lines."""

import os

from runutils.common.process import stack

# The outcomes with which a gate turns its command away.
_NOT_RUN = ("skipped", "refused", "timeout")


class Summary:
    """What the stack below a reader has done so far."""

    def __init__(self) -> None:
        # What a wrapper said of the last attempt, if anything, and which tool that was.
        self.outcome = self.tool = ""
        # The name of a gate that turned its command away, in the stack or in the job's script.
        self.closed_gate: str | None = None
        # For each start of the job: its time, and whether it may yet turn out to be a wrapper's.
        self._starts: list[tuple[float, bool]] = []
        # Only what a member started as its command counts, and not its hooks.
        self._members = {os.getpid()}

    @property
    def attempts(self) -> int:
        return len(self._starts)

    @property
    def first_start(self) -> float:
        """By the monotonic clock, or 0 if the job has not started."""
        return self._starts[0][0] if self._starts else 0.0

    @property
    def may_be_wrapper(self) -> bool:
        """Whether that first start may yet turn out to be a wrapper's."""
        return bool(self._starts) and self._starts[0][1]

    def add(self, line: str) -> None:
        sender, moment, tool, event, *details = line.split()
        pid = int(sender)
        if event == "join":
            self._add_join(pid, is_listed=details[0] == "listed")
        elif event == "turned-away":
            if int(details[0]) == os.getpid():
                self.closed_gate = tool
        elif pid in self._members and event == "start":
            self._members.add(int(details[0]))
            self._starts.append((float(moment), details[1] == "unsure"))
            self.outcome = ""
        elif pid in self._members and event != "read":
            self._add_outcome(event, tool)

    def _add_join(self, pid: int, is_listed: bool) -> None:
        # After a hit, a listed wrapper is only renewing the cache in the background.
        if pid in self._members or (is_listed and self.outcome != "cached"):
            self._members.add(pid)
            if self._starts:
                self._starts.pop()  # That was this wrapper's start, and not the job's.

    def _add_outcome(self, event: str, tool: str) -> None:
        if event == "ok":
            if self.outcome not in _NOT_RUN:  # A gate's refusal is still no run.
                self.outcome = ""
        elif event != "killed" or not self.outcome:  # Why it was killed says more than that it was.
            self.outcome, self.tool = event, tool


class Reports:
    """Reads our own reports, and those of the wrappers that we start."""

    def __init__(self) -> None:
        self._offset = stack.begin_reading()

    def summary(self) -> Summary:
        summary = Summary()
        for line in stack.reports_from(self._offset):
            summary.add(line)
        return summary

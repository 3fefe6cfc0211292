"""The file `.nq/order`, which has the unfinished jobs and lists in the order of their turns.

Each row is `ID KIND NUMBER`, and there are three kinds:

- `ID last 0`: the id last submitted.
- `ID checked COUNT`: apart from the entries, that many logs up to that id are known to be finished.
- any other: an entry, with its kind and its -j.
"""

from runutils.common.jobs import jobid

# The kinds of entry: with no option, with --first, with a condition, and one of C nq.
PLAIN, FIRST, CONDITIONAL, FOREIGN = "plain", "first", "conditional", "foreign"


class Entry:
    """A single job or a list, in the order."""

    def __init__(self, name: str, kind: str, limit: int) -> None:
        self.name = name
        self.kind = kind
        self.limit = limit


class Order:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # Ids are compared with these two, so "" stands for one before all others.
        self.last = self.checked = ""
        self.checked_count = 0

    def load(self, text: str) -> None:
        """Take in the file's rows, and pass over those that are damaged."""
        for row in text.splitlines():
            try:
                name, kind, number = row.split()
            except ValueError:
                continue
            if not jobid.is_id(name) or not number.isdecimal():
                continue
            if kind == "last":
                self.last = name
            elif kind == "checked":
                self.checked, self.checked_count = name, int(number)
            else:
                self.entries.append(Entry(name, kind, int(number)))

    def text(self) -> str:
        rows = []
        if self.last:
            rows.append(f"{self.last} last 0\n")
        if self.checked:
            rows.append(f"{self.checked} checked {self.checked_count}\n")
        rows += [f"{entry.name} {entry.kind} {entry.limit}\n" for entry in self.entries]
        return "".join(rows)

"""Which files are flocked, found without a lock call that could turn another caller away."""

import os
from functools import cached_property

from common.process import processes
from common.state import holders


class Census:
    """The flocks that Linux shows us, each source read once and only if needed. Elsewhere: none."""

    def taker(self, path: str) -> int | None:
        """The pid that took the file's lock, or one that inherited it; None if it is free."""
        try:
            name = holders.listed_name(os.lstat(path))
        except FileNotFoundError:
            return None
        # The table hides a dead taker's lock inside a container, and misnames devices on btrfs.
        return self._table[name] if name in self._table else self._descriptors.get(name)

    @cached_property
    def _table(self) -> dict[bytes, int]:
        return dict(holders.listed_flocks())

    @cached_property
    def _descriptors(self) -> dict[bytes, int]:
        """This reads every descriptor of every process, so it is the last resort."""
        takers: dict[bytes, int] = {}
        for process in processes.living() if processes.has_proc() else []:
            for file in holders.locked_by(process.pid):
                takers.setdefault(holders.listed_name(file), process.pid)
        return takers

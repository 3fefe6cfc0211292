"""A store whose replies wait until what they report is on disk.

Changes are made in memory at once. All those of one turn of the event loop share a commit, and
while it is written the next turn's requests gather in their sockets.
"""

import asyncio
import os
import sqlite3
from asyncio import Future

from common.cli import exits
from lq.stores.base import Outcome, Result, Unavailable
from lq.stores.datafile import DataFile
from lq.stores.memory import MemoryStore

# After a failed write, overdue leases wait this long instead of failing again at once.
_EXPIRY_BACKOFF = 1.0


class DurableStore(MemoryStore):
    def __init__(self, path: str) -> None:
        self._data_file = DataFile(path, lambda: asyncio.get_running_loop().call_soon(self._commit))
        self._pending_replies: list[tuple[Future[Result], Result]] = []
        self._last_fault = ""
        super().__init__(self._data_file)

    async def open(self) -> None:
        self._restore(None)
        self.schedule_expiry()

    async def close(self) -> None:
        await super().close()
        self._commit()
        self._data_file.close()

    def answer(self, result: Result) -> Outcome:
        # Reads wait too, or they could report a change that is then undone.
        if not self._data_file.changed:
            return result
        future: Future[Result] = Future()
        self._pending_replies.append((future, result))
        return future

    def answer_waiter(self, future: Future[Result], result: Result) -> None:
        if self._data_file.changed:
            self._pending_replies.append((future, result))
        else:
            future.set_result(result)

    def _commit(self) -> None:
        """Write the buffered changes, and send the replies that were waiting for them."""
        changed, pending, self._pending_replies = self._data_file.changed, self._pending_replies, []
        if not changed:
            return
        try:
            self._data_file.commit()
        except sqlite3.Error as error:
            self._undo(changed, f"cannot write the data file: {error}")
            for future, _ in pending:
                future.set_exception(Unavailable(f"{self._last_fault}; nothing was changed"))
            return
        self._last_fault = ""
        for future, result in pending:
            future.set_result(result)

    def _undo(self, changed: set[bytes], fault: str) -> None:
        """After a failed commit, reload the changed queues from the data file."""
        if fault != self._last_fault:
            exits.say(f"{fault}: '{self._data_file.path}'")
        self._last_fault = fault
        try:
            self._restore(changed)
        except exits.Failure as failure:
            # Memory and disk now differ, so any further reply could be wrong.
            exits.say(str(failure))
            os._exit(failure.status)
        for name in changed:
            self.serve_waiters(name)
        self.schedule_expiry(not_before=_EXPIRY_BACKOFF)

    def _restore(self, names: set[bytes] | None) -> None:
        for name, (rows, states) in self._data_file.read(names):
            self.queues.restore(name, rows, states)

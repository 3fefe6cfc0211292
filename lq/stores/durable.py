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
from lq.stores.datafile import Record
from lq.stores.memory import MemoryStore

# After a failed write, overdue leases wait this long instead of failing again at once.
_EXPIRY_BACKOFF = 1.0


class DurableStore(MemoryStore):
    def __init__(self, path: str) -> None:
        self._record = Record(path, lambda: asyncio.get_running_loop().call_soon(self._commit))
        self._held: list[tuple[Future[Result], Result]] = []
        self._last_fault = ""
        super().__init__(self._record)

    async def open(self) -> None:
        self._restore(None)
        self.set_alarm()

    async def close(self) -> None:
        await super().close()
        self._commit()
        self._record.close()

    def answer(self, result: Result) -> Outcome:
        # Reads wait too, or they could report a change that is then undone.
        if not self._record.changed:
            return result
        future: Future[Result] = Future()
        self._held.append((future, result))
        return future

    def answer_waiter(self, future: Future[Result], result: Result) -> None:
        if self._record.changed:
            self._held.append((future, result))
        else:
            future.set_result(result)

    def _commit(self) -> None:
        changed, held, self._held = self._record.changed, self._held, []
        if not changed:
            return
        try:
            self._record.commit()
        except sqlite3.Error as error:
            self._undo(changed, f"cannot write the data file: {error}")
            for future, _ in held:
                future.set_exception(Unavailable(f"{self._last_fault}; nothing was changed"))
            return
        self._last_fault = ""
        for future, result in held:
            future.set_result(result)

    def _undo(self, changed: set[bytes], fault: str) -> None:
        if fault != self._last_fault:
            exits.say(f"{fault}: '{self._record.path}'")
        self._last_fault = fault
        try:
            self._restore(changed)
        except exits.Failure as failure:
            # Memory and disk now differ, and any further answer could be a lie.
            exits.say(str(failure))
            os._exit(failure.status)
        for name in changed:
            self.serve_waiters(name)
        self.set_alarm(not_before=_EXPIRY_BACKOFF)

    def _restore(self, names: set[bytes] | None) -> None:
        for name, (rows, marks) in self._record.read(names):
            self.queues.restore(name, rows, marks)

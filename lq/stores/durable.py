"""A store whose replies wait until what they report is on disk.

Changes are made in memory at once. All those of a few turns of the event loop share a commit, and
while it is written further requests gather in their sockets. Replies go out only after the commit,
so a crash loses nothing that a client was told of.

A commit that fails is undone in memory. If several requests shared it, each is then done again with
a commit of its own, so that one that is too large for the disk does not fail the others.
"""

import asyncio
from asyncio import Future
from functools import partial

from runutils.common.cli import messages
from runutils.lq.stores.base import (
    AT_THE_END,
    Lines,
    Outcome,
    Placement,
    Result,
    Take,
    Unavailable,
    Wait,
    abort,
    memory_for,
)
from runutils.lq.stores.datafile import DataFile
from runutils.lq.stores.memory import Arguments, MemoryStore, Operation, no_operation
from runutils.lq.stores.operations import now

# After a failed commit, overdue lines wait this long instead of failing again at once.
_EXPIRY_BACKOFF = 1.0
# The last commit's clients need this many turns to get their replies and ask again. With fewer,
# clients fall into groups that pay for a commit each.
_TURNS_PER_COMMIT = 3

# The replies that wait for a commit: the result of each, and the call that gave it.
Pending = dict[Future[Result], tuple[Result, Operation, Arguments]]


class DurableStore(MemoryStore):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._pending: Pending = {}
        self._is_commit_due = self._has_said_full = False

    async def open(self) -> None:
        self._data_file = DataFile(self._path, self.queues)
        self.identity = self._data_file.identity
        self._note_history()
        self._data_file.reserve.fit(self.memory_used())
        self.run_unawaited(self.queues.grant_grace)  # This also starts the expiry timer.

    async def close(self) -> None:
        self._commit_after(0)
        await super().close()
        self._data_file.close()

    async def check(self) -> None:
        self._data_file.check()

    def add(self, name: bytes, lines: Lines, placement: Placement = AT_THE_END) -> Outcome:
        self._require_room(lines)
        return self.run(self.queues.add, name, lines, placement)

    def replace(self, name: bytes, lines: Lines) -> Outcome:
        self._require_room(lines)
        return self.run(self.queues.replace, name, lines)

    def _require_room(self, lines: Lines) -> None:
        """Raise Unavailable if the lines would take the room that is kept for finishing others."""
        if not lines:
            return
        added = memory_for(len(lines), sum(map(len, lines)))
        admits = partial(self._data_file.reserve.admits, self.memory_used(), added)
        if not (has_room := admits()):
            self._data_file.make_room()
            has_room = admits()
        if has_room:
            self._has_said_full = False
            return
        fault = "the data file's disk is too full to add lines"
        if not self._has_said_full:
            self._has_said_full = True
            messages.say(f"{fault}: '{self._path}'")
        raise Unavailable(f"{fault}; nothing was changed")

    def _note_history(self) -> None:
        if history := self._data_file.history:
            self.timeline.revision, self.timeline.history = str(history[0]), history

    def finish(self, outcome: Outcome, operation: Operation, arguments: Arguments) -> Outcome:
        if not self.queues.log:
            return outcome
        if not self._is_commit_due:
            self._is_commit_due = True
            self._commit_after(_TURNS_PER_COMMIT)
        if isinstance(outcome, Future):
            return outcome
        # Reads wait too, or they could report a change that is then undone.
        future: Future[Result] = Future()
        self._pending[future] = outcome, operation, arguments
        return future

    def answer_waiter(self, future: Future[Result], lines: Lines, take: Take, wait: Wait) -> None:
        if self.queues.log:
            self._pending[future] = lines, self._wait_again, (take, wait)
        else:
            future.set_result(lines)

    def _wait_again(self, take: Take, wait: Wait) -> Outcome:
        return [] if wait.is_over() else self._take_or_wait(take, wait)

    def _commit_after(self, turns: int) -> None:
        """Commit once the event loop has made this many turns."""
        if turns:
            asyncio.get_running_loop().call_soon(self._commit_after, turns - 1)
            return
        try:
            self._commit()
        except Exception as error:
            abort(error)

    def _commit(self) -> None:
        """Write the logged changes, and send the replies that wait."""
        self._is_commit_due = False
        if not self.queues.log:
            return
        pending, self._pending = self._pending, {}
        try:
            self._data_file.commit(self.queues.log)
        except Unavailable as fault:
            self._recover(pending, fault)
            return
        self.queues.keep()
        self._note_history()
        self._data_file.reserve.trim(self.memory_used())
        for future, (result, _, _) in pending.items():
            future.set_result(result)

    def _recover(self, pending: Pending, fault: Unavailable) -> None:
        """Undo a failed commit. If requests shared it, let each try a commit of its own."""
        self.queues.undo()
        self._no_expiry_before = now() + _EXPIRY_BACKOFF
        # Waiters that the commit served made no request of their own.
        requests = sum(operation != self._wait_again for _, operation, _ in pending.values())
        for future, (_, operation, arguments) in pending.items():
            if requests > 1:
                self._repeat_alone(future, operation, arguments)
            else:
                future.set_exception(Unavailable(f"{fault}; nothing was changed"))
        # A line that is back in its place may be what a later waiter wants.
        self.queues.to_serve.update(dict.fromkeys(self._waiters))
        self.run_unawaited(no_operation)

    def _repeat_alone(
        self, future: Future[Result], operation: Operation, arguments: Arguments
    ) -> None:
        """Do an undone operation again, commit it at once, and give its outcome to `future`."""
        if operation == self._take_or_wait:
            operation = self._wait_again
        if isinstance(outcome := self.run(operation, *arguments), Future):
            outcome.add_done_callback(partial(_copy_outcome, future))
            self._commit()
        else:
            future.set_result(outcome)


def _copy_outcome(future: Future[Result], source: Future[Result]) -> None:
    if error := source.exception():
        future.set_exception(error)
    else:
        future.set_result(source.result())

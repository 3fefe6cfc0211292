"""The state that all connections share, and its health and metrics."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from time import monotonic
from urllib.parse import quote_from_bytes

from runutils.common.cli.prometheus import family
from runutils.common.system import descriptors, processes
from runutils.lq import history
from runutils.lq.server.budget import Budget
from runutils.lq.server.http import HttpError
from runutils.lq.server.replies import Reply
from runutils.lq.server.settings import Settings
from runutils.lq.stores.base import Outcome, Result, Store, Unavailable

# File descriptors reserved for listening, for the store, and for replying 503 to excess clients.
_SPARE_DESCRIPTORS = 48


class Service:
    def __init__(self, settings: Settings, store: Store, on_loopback: bool) -> None:
        self.settings, self.store, self.on_loopback = settings, store, on_loopback
        self.budget = Budget(store, settings.max_memory, settings.limits.line)
        store.reserve = self.budget.reserve
        limit = descriptors.raise_limit()
        self.most_connections = max(limit - _SPARE_DESCRIPTORS, limit // 2)
        # How many replies have had each status.
        self.replies: defaultdict[int, int] = defaultdict(int, {200: 0, 503: 0})
        self._writes: list[Callable[[], None]] = []

    def write_soon(self, write: Callable[[], None]) -> None:
        """Write a turn's replies together, which serves a fifth more requests than one by one."""
        if not self._writes:
            asyncio.get_running_loop().call_soon(self._write_all)
        self._writes.append(write)

    def _write_all(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            write()

    def sizes(self) -> Reply | Awaitable[Reply]:
        """List the queues, with the headers that show whether the store has gone back in time."""

        async def when_stored(sizes: asyncio.Future[Result]) -> Reply:
            return self._with_history(await sizes)

        sizes: Outcome = self.store.sizes()
        if isinstance(sizes, asyncio.Future):
            return when_stored(sizes)
        return self._with_history(sizes)

    def _with_history(self, sizes: Result) -> Reply:
        timeline = self.store.timeline
        headers = f"LQ-History: {history.show(timeline.history) or 'none'}\r\n"
        if timeline.went_back_at is not None:
            headers += f"LQ-Went-Back: {(monotonic() - timeline.went_back_at) * 1000:.0f}\r\n"
        return Reply(sizes, headers.encode())

    async def health(self) -> Reply:
        try:
            await self.store.check()
        except Unavailable:
            # Anyone may ask, and the cause may name the store's address or user.
            raise HttpError(503, "the store is failing") from None
        return Reply([b"ok"])

    async def metrics(self) -> Reply:
        sizes, leases, expiries, waiters = await self.store.statistics()
        by_queue = [(_queue_labels(name), size) for name, size in sorted(sizes.items())]
        by_status = [({"code": str(code)}, count) for code, count in sorted(self.replies.items())]
        used, limit = self.store.memory_used(), self.settings.max_memory
        lines = [
            *family("lq_lines", "Lines in each queue.", by_queue),
            *family("lq_leases", "Lines that have a lease.", [({}, leases)]),
            *family("lq_lease_expiries_total", "Leases that ran out.", [({}, expiries)]),
            *family("lq_waiters", "Requests that wait for a line.", [({}, waiters)]),
            *family("lq_requests_total", "Requests answered, by status.", by_status),
            *family("lq_memory_bytes", "Estimated memory of the queues.", [({}, used)]),
            *family("lq_memory_limit_bytes", "The value of --max-memory.", [({}, limit)]),
        ]
        if size := processes.resident_memory():
            lines += family("process_resident_memory_bytes", "Resident memory.", [({}, size)])
        return Reply([*map(str.encode, lines)], type="text/plain; version=0.0.4; charset=utf-8")


def _queue_labels(name: bytes) -> dict[str, str]:
    try:
        return {"queue": name.decode()}
    except UnicodeDecodeError:
        # Labels must be UTF-8. The second keeps this apart from a queue that is really so named.
        return {"queue": quote_from_bytes(name), "encoding": "percent"}

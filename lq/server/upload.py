"""A request whose body is arriving, and the memory that it may take."""

from collections.abc import Callable

from lq.server.body import Body
from lq.server.http import Head, HttpError
from lq.server.route import Route
from lq.server.service import Service
from lq.stores.base import Lines


class Upload:
    def __init__(
        self, service: Service, head: Head, route: Route, evict: Callable[[HttpError], None]
    ) -> None:
        """`evict` is called to refuse the request, if an older one needs its memory."""
        self.route = route
        self._length = head.length or 0
        self._budget = service.budget
        self._body = Body(service.limits)
        self.claim = self._budget.open(route.adds, self._length, evict)

    def feed(self, data: bytes) -> None:
        body = self._body
        body.feed(data)
        if data:
            self._budget.grow(self.claim, body.count, body.size, max(self._length - body.size, 0))

    def finish(self) -> Lines | None:
        self._budget.hand_over(self.claim)
        return self._body.finish()

"""What a request asks of the store."""

from collections.abc import Callable
from typing import NamedTuple

from lq.stores.base import Lines, Outcome, Wait

# Called with the body's lines or None if there is no body, the wait, and a new lease's holder.
Action = Callable[[Lines | None, Wait | None, bytes], Outcome]


class Route(NamedTuple):
    """The store operation for a request. Requests with the same headers share one route."""

    action: Action
    # How many seconds it may wait for a line.
    wait: float = 0
    grants_lease: bool = False
    # Whether the body's lines stay in the store.
    adds: bool = False

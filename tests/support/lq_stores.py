"""A pytest plugin: the `lq` fixture runs a test once on each store."""

import pytest

from tests.support.lq_redis import RedisServer
from tests.support.lq_server import Server

# The options that choose each store. A store that needs a server asks `request` for its fixture.
STORES = {
    "memory": lambda request: (),
    "data": lambda request: ("--data", "queues.db"),
    "redis": lambda request: ("--store", request.getfixturevalue("redis").url),
}


@pytest.fixture
def redis(spawn):
    return RedisServer(spawn)


@pytest.fixture(params=STORES)
def lq(request, spawn):
    """A server with no queues. `is_durable` says whether they outlive it."""
    server = Server(spawn, *STORES[request.param](request))
    server.is_durable = request.param != "memory"
    yield server
    assert server.stop() == 0
    assert server.log.count("\n") == 1, server.log

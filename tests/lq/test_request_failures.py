"""Whichever step of a request fails, the client gets a reply and the server goes on."""

import asyncio

import pytest

from lq.server import connection
from lq.server.body import Body, Limits
from lq.server.budget import Budget
from lq.server.guards import Guards
from lq.server.http import Reader
from lq.server.replies import LongBody
from lq.server.service import Service
from lq.stores.base import Unavailable
from lq.stores.memory import MemoryStore
from tests.support.helpers import PATIENCE, seq
from tests.support.lq_server import raw_request, replies

CLOSE = "Connection: close"
LINES = seq(60_000).encode()


def ask_while_failing(monkeypatch, step, error, sent):
    """Fill q, and make `step` fail once. Return the reply to `sent`, and then the sizes."""
    original, errors = getattr(*step), [error]

    def fail(*arguments):
        if errors:
            raise errors.pop()
        return original(*arguments)

    async def scenario():
        service = Service(MemoryStore(), Guards(b"", ""), Limits(2**30, 2**20), 30, 2**30)
        service.most_connections = 9
        server = await asyncio.get_running_loop().create_server(
            lambda: connection.Connection(service, set()), "127.0.0.1", 0
        )

        async def ask(request):
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(request)
            [reply] = replies(await asyncio.wait_for(reader.read(), PATIENCE))
            writer.close()
            await writer.wait_closed()
            return reply

        async with server:
            await ask(raw_request("POST /q", CLOSE, body=LINES))
            monkeypatch.setattr(*step, fail)
            reply = await ask(sent)
            assert not errors
            return reply, (await ask(raw_request("GET /", CLOSE))).body

    return asyncio.run(scenario())


@pytest.mark.parametrize(
    "step",
    [
        *((Reader, name) for name in ("feed", "head", "body")),
        *((Body, name) for name in ("feed", "finish")),
        (Guards, "check"),
        (Budget, "grow"),
        (MemoryStore, "replace"),
    ],
)
def test_running_out_of_memory_is_503(monkeypatch, step):
    sent = raw_request("PUT /q", CLOSE, body=b"a")
    reply, sizes = ask_while_failing(monkeypatch, step, MemoryError(), sent)
    assert (reply.status, sizes) == (503, b"q 60000\n")
    assert b"out of memory" in reply.body


@pytest.mark.parametrize(("error", "status"), [(KeyError("why"), 500), (Unavailable("why"), 503)])
def test_any_failure_of_the_store_is_named(monkeypatch, error, status):
    sent = raw_request("POST /q/shift?wait=1h", CLOSE)
    reply, sizes = ask_while_failing(monkeypatch, (MemoryStore, "take"), error, sent)
    assert (reply.status, sizes) == (status, b"q 60000\n")
    assert b"why" in reply.body


@pytest.mark.parametrize(
    "step", [(connection, "body_of"), (connection, "frame"), (LongBody, "next_block")]
)
def test_lines_that_were_taken_arrive_although_memory_runs_out(monkeypatch, step):
    sent = raw_request("POST /q/shift?n=60000", CLOSE)
    assert ask_while_failing(monkeypatch, step, MemoryError(), sent) == ((200, LINES), b"")


def test_a_change_with_no_reply_says_that_it_was_made(monkeypatch):
    sent = raw_request("DELETE /q", CLOSE)
    reply, sizes = ask_while_failing(monkeypatch, (connection, "body_of"), KeyError(), sent)
    assert (reply.status, sizes) == (500, b"")
    assert b"took effect" in reply.body

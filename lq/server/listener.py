"""Runs the server: opens the store, listens for clients, and shuts down on a signal."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments
from runutils.lq.server import sockets
from runutils.lq.server.connection import Connection
from runutils.lq.server.http import HttpError
from runutils.lq.server.service import Service
from runutils.lq.server.settings import Settings, choose_store
from runutils.lq.stores.base import abort

# Seconds that unfinished replies are given at shutdown.
SHUTDOWN_GRACE = 5.0
_BACKLOG = 1024
_CHOOSE_ACCESS = "set a token with LQ_TOKEN or --token-file, or serve anyone with --no-auth"


def serve(arguments: Arguments) -> int:
    if arguments.has("--debug"):
        messages.speak_as("lq", verbose=True)
    asyncio.run(_serve(arguments, Settings(arguments)))
    return 0


async def _serve(arguments: Arguments, settings: Settings) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_log_error)
    stop = _stop_on_signal(loop)
    connections: set[Connection] = set()
    # The address names the default data file, so it is bound first. No client is accepted until
    # `start_serving`, by when `service` exists.
    server = await _bind(lambda: Connection(service, connections), settings)
    hosts = [each.getsockname()[0] for each in server.sockets]
    on_loopback = all(ipaddress.ip_address(host).is_loopback for host in hosts)
    if settings.is_private and not on_loopback:
        raise exits.Failure(f"anyone could reach {settings.host}: {_CHOOSE_ACCESS}")
    store, place = choose_store(arguments, min(hosts), settings.port)
    service = Service(settings, store, on_loopback)
    await store.open()
    gc.freeze()  # Spares the collector from walking the loaded queues again and again.
    try:
        await server.start_serving()
        if settings.is_private and not all(map(sockets.can_identify_users, server.sockets)):
            raise exits.Failure(f"this system cannot tell who a client is: {_CHOOSE_ACCESS}")
        urls = " and ".join(_url(settings, *each.getsockname()[:2]) for each in server.sockets)
        messages.say(
            f"listening on {urls} {_audience(settings, on_loopback)}, with queues in {place}"
        )
        await stop.wait()
        server.close()
        await _close_all(connections)
    finally:
        await store.close()


def _stop_on_signal(loop: asyncio.AbstractEventLoop) -> asyncio.Event:
    """Return an event that TERM, INT or HUP sets. One that our caller ignores stays ignored."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, stop.set)
    return stop


async def _bind(new_connection: Callable[[], Connection], settings: Settings) -> asyncio.Server:
    try:
        return await asyncio.get_running_loop().create_server(
            new_connection,
            settings.host,
            settings.port,
            backlog=_BACKLOG,
            start_serving=False,
            ssl=settings.tls,
            ssl_handshake_timeout=settings.client_timeout if settings.tls else None,
        )
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, socket.gaierror):
            cause = os.strerror(error.errno)
        else:
            cause = "no such address on this machine"
        raise exits.Failure(f"cannot listen on {settings.host}:{settings.port}: {cause}") from None


def _url(settings: Settings, host: str, port: int) -> str:
    scheme = "https" if settings.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _audience(settings: Settings, on_loopback: bool) -> str:
    if settings.is_private:
        return "(this user only; a token and --bind 0.0.0.0 open it to others)"
    if on_loopback:
        return "(this machine only; --bind 0.0.0.0 opens it to others)"
    return "(for clients with the token)" if settings.token else "(warning: open to anyone)"


async def _close_all(connections: set[Connection]) -> None:
    """Let each connection finish its replies, and abort those still open after the grace period."""
    for connection in list(connections):
        connection.finish(HttpError(503, "the server is stopping"))
    deadline = time.monotonic() + SHUTDOWN_GRACE
    while connections and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    for connection in list(connections):
        connection.transport.abort()


# The cache of one leaves out consecutive repeats.
_say_if_new = lru_cache(maxsize=1)(messages.say)


def _log_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an error of asyncio's as one line, without a traceback."""
    error = context.get("exception")
    if isinstance(error, MemoryError):
        abort(error)
    # When accept runs out of descriptors, asyncio retries a second later, even if we have closed
    # the socket by then. That error is harmless.
    if not (isinstance(error, ValueError) and "_start_serving" in context["message"]):
        _say_if_new(context["message"] + (f": {exits.explain(error)}" if error else ""))

"""Runs the server: opens the store, listens for clients, and shuts down on a signal."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from common.cli import exits
from common.process import descriptors
from lq.server.body import Limits
from lq.server.connection import Connection
from lq.server.guards import Guards
from lq.server.service import Service
from lq.stores.base import Store

# Seconds that unfinished replies are given at shutdown.
SHUTDOWN_GRACE = 5.0
# File descriptors reserved for listening, for the store, and for replying 503 to excess clients.
_SPARE_DESCRIPTORS = 48
_BACKLOG = 1024


class Listener(NamedTuple):
    """The server's settings."""

    host: str
    port: int
    token: bytes
    tls: ssl.SSLContext | None
    limits: Limits
    client_timeout: float
    max_memory: int


def load_certificate(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key or None, password="")
    except OSError as error:
        is_content = isinstance(error, ssl.SSLError)
        cause = "not a PEM certificate and its unencrypted key" if is_content else error.strerror
        files = "', '".join(filter(None, (certificate, key)))
        raise exits.Failure(f"cannot load --tls-cert and --tls-key: {cause}: '{files}'") from None
    return context


async def serve(store: Store, listener: Listener) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_ErrorLog().report)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, stop.set)
    guards = Guards(listener.token, listener.host)
    service = Service(store, guards, listener.limits, listener.client_timeout, listener.max_memory)
    limit = descriptors.raise_limit()
    service.most_connections = max(limit - _SPARE_DESCRIPTORS, limit // 2)
    connections: set[Connection] = set()
    await store.open()
    gc.freeze()
    try:
        server = await _listen(lambda: Connection(service, connections), listener)
        addresses = [each.getsockname()[:2] for each in server.sockets]
        guards.on_loopback = all(ipaddress.ip_address(host).is_loopback for host, _ in addresses)
        _announce(addresses, listener, guards.on_loopback)
        await stop.wait()
        server.close()
        await _close_all(connections)
    finally:
        await store.close()


async def _listen(new_connection: Callable[[], Connection], listener: Listener) -> asyncio.Server:
    try:
        return await asyncio.get_running_loop().create_server(
            new_connection,
            listener.host,
            listener.port,
            backlog=_BACKLOG,
            ssl=listener.tls,
            ssl_handshake_timeout=listener.client_timeout if listener.tls else None,
        )
    except (OSError, UnicodeError) as error:
        is_errno = isinstance(error, OSError) and not isinstance(error, socket.gaierror)
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if is_errno and code else "no such address on this machine"
        raise exits.Failure(f"cannot listen on {listener.host}:{listener.port}: {cause}") from None


def _announce(addresses: list[tuple[str, int]], listener: Listener, on_loopback: bool) -> None:
    if not on_loopback and not listener.token:
        exits.say("warning: anyone who can reach this port can change the queues; set LQ_TOKEN")
    scheme = "https" if listener.tls else "http"
    urls = (f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}" for host, port in addresses)
    hint = " (this machine only; --bind 0.0.0.0 opens it to others)" if on_loopback else ""
    exits.say(f"listening on {' and '.join(urls)}{hint}")


async def _close_all(connections: set[Connection]) -> None:
    """Let each connection finish its replies, and abort those still open after the grace period."""
    for connection in list(connections):
        connection.finish()
    deadline = time.monotonic() + SHUTDOWN_GRACE
    while connections and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    for connection in list(connections):
        connection.abort()


class _ErrorLog:
    """Logs asyncio's errors as one line each, without tracebacks or consecutive repeats."""

    def __init__(self) -> None:
        self._last = ""

    def report(self, _loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        # When accept runs out of descriptors, asyncio retries a second later, even if we have
        # closed the socket by then. That error is harmless.
        if isinstance(error, ValueError) and "_start_serving" in context["message"]:
            return
        line = context["message"] + (f": {exits.explain(error)}" if error else "")
        if line != self._last:
            exits.say(line)
        self._last = line

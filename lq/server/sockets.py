"""Asks the kernel about a client's socket, for facts that asyncio reports late or not at all."""

import os
import socket
from asyncio import Transport
from contextlib import suppress

from runutils.common.system import sockets


def _descriptor(transport: Transport) -> int:
    """Return the socket's file descriptor, or -1 if it is closed.

    A TLS transport still claims to be open for one turn of the event loop after that.
    """
    ours = transport.get_extra_info("socket")
    return ours.fileno() if ours else -1


def is_open(transport: Transport) -> bool:
    """Whether the client is still connected, even if asyncio has yet to see it leave."""
    if transport.is_closing() or (descriptor := _descriptor(transport)) < 0:
        return False
    return not sockets.peer_has_closed(descriptor)


def unsent_bytes(transport: Transport) -> int:
    """Count the bytes not yet delivered, in asyncio's buffer and in the kernel's.

    The kernel's holds megabytes, so a slow reader's progress may show only there.
    """
    return transport.get_write_buffer_size() + sockets.unsent_bytes(_descriptor(transport))


def can_identify_users(listening: socket.socket) -> bool:
    address = listening.getsockname()
    return sockets.owner(listening.family, address, (address[0], 0)) is not None


def is_own_user_or_root(transport: Transport) -> bool:
    """Whether the client on loopback is one of those two. One that has closed is neither."""
    if ours := transport.get_extra_info("socket"):
        with suppress(OSError):
            uid = sockets.owner(ours.family, ours.getpeername(), ours.getsockname())
            # This fails after a reset, when the addresses may have passed to another connection.
            ours.getpeername()
            return uid in (0, os.geteuid())
    return False

"""Asks the kernel about a client's socket, for facts that asyncio reports late or not at all."""

import fcntl
import select
import sys
import termios
from asyncio import Transport
from contextlib import suppress

_PEER_CLOSED = getattr(select, "POLLRDHUP", 0)


def _descriptor(transport: Transport) -> int:
    """Return the socket's file descriptor, or -1 if it is closed.

    A TLS transport still claims to be open for one turn of the event loop after that.
    """
    socket = transport.get_extra_info("socket")
    return socket.fileno() if socket else -1


def is_open(transport: Transport) -> bool:
    """Whether the client is still connected, even if asyncio has yet to see it leave."""
    if transport.is_closing() or (descriptor := _descriptor(transport)) < 0:
        return False
    poller = select.poll()
    poller.register(descriptor, _PEER_CLOSED)
    return not poller.poll(0)


def unsent_bytes(transport: Transport) -> int:
    """Count the bytes not yet delivered, in asyncio's buffer and in the kernel's.

    The kernel's holds megabytes, so a slow reader's progress may show only there.
    """
    size = transport.get_write_buffer_size()
    with suppress(OSError, ValueError):
        in_kernel = fcntl.ioctl(_descriptor(transport), termios.TIOCOUTQ, bytes(4))
        size += int.from_bytes(in_kernel, sys.byteorder)
    return size

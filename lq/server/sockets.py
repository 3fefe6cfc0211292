"""What the kernel knows about a client before the event loop does."""

import fcntl
import select
import sys
import termios
from asyncio import Transport
from contextlib import suppress

_DEPARTED = getattr(select, "POLLRDHUP", 0)


def _descriptor(transport: Transport) -> int:
    """Negative once the socket is closed, which TLS tells us a turn of the loop later."""
    socket = transport.get_extra_info("socket")
    return socket.fileno() if socket else -1


def is_open(transport: Transport) -> bool:
    if transport.is_closing() or (descriptor := _descriptor(transport)) < 0:
        return False
    poller = select.poll()
    poller.register(descriptor, _DEPARTED)
    return not poller.poll(0)


def backlog(transport: Transport) -> int:
    """Unsent bytes, with the kernel's megabytes, where a slow reader's progress shows."""
    size = transport.get_write_buffer_size()
    with suppress(OSError, ValueError):
        in_kernel = fcntl.ioctl(_descriptor(transport), termios.TIOCOUTQ, bytes(4))
        size += int.from_bytes(in_kernel, sys.byteorder)
    return size

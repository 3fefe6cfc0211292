"""Asks the kernel about a client's socket, for facts that asyncio reports late or not at all."""

import fcntl
import os
import select
import socket
import struct
import sys
import termios
from asyncio import Transport
from contextlib import suppress
from functools import cache
from typing import Any

from runutils.common.streams import output

_PEER_CLOSED = getattr(select, "POLLRDHUP", 0)
# From sock_diag(7): a netlink header and an inet_diag_req_v2, and the fields we need of the reply.
_DIAG_REQUEST = struct.Struct("=IHH8x BB2xi 2s2s16s16sIq")
_DIAG_REPLY = struct.Struct("=4xH10x xB62xII")
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_LOOPBACK_INTERFACE, _ANY_STATE, _NO_COOKIE, _TCP_LISTEN = 1, -1, -1, 10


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
    return not output.poll(descriptor, _PEER_CLOSED)


def unsent_bytes(transport: Transport) -> int:
    """Count the bytes not yet delivered, in asyncio's buffer and in the kernel's.

    The kernel's holds megabytes, so a slow reader's progress may show only there.
    """
    size = transport.get_write_buffer_size()
    with suppress(OSError, ValueError):
        in_kernel = fcntl.ioctl(_descriptor(transport), termios.TIOCOUTQ, bytes(4))
        size += int.from_bytes(in_kernel, sys.byteorder)
    return size


@cache
def _sock_diag() -> socket.socket:
    """Open the netlink socket once, so that it is there when descriptors run out."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)


def _owner(family: int, local: Any, remote: Any) -> int | None:
    """Return the uid of the loopback socket with these addresses, or None if it is unknown.

    A remote port of 0 asks for a listening socket.
    """
    ports = local[1].to_bytes(2), remote[1].to_bytes(2)
    hosts = socket.inet_pton(family, local[0]), socket.inet_pton(family, remote[0])
    header = _DIAG_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    query = family, socket.IPPROTO_TCP, _ANY_STATE, *ports, *hosts, _LOOPBACK_INTERFACE, _NO_COOKIE
    with suppress(AttributeError, OSError, struct.error):
        _sock_diag().send(_DIAG_REQUEST.pack(*header, *query))
        kind, state, uid, inode = _DIAG_REPLY.unpack_from(_sock_diag().recv(4096))
        # A closed socket has no inode, and may read as root's. For one that is gone altogether,
        # the kernel reports whichever listens on its port.
        if kind == _SOCK_DIAG_BY_FAMILY and inode and (state == _TCP_LISTEN) == (remote[1] == 0):
            return int(uid)
    return None


def can_identify_users(listening: socket.socket) -> bool:
    address = listening.getsockname()
    return _owner(listening.family, address, (address[0], 0)) is not None


def is_own_user_or_root(transport: Transport) -> bool:
    """Whether the client on loopback is one of those two. One that has closed is neither."""
    if ours := transport.get_extra_info("socket"):
        with suppress(OSError):
            uid = _owner(ours.family, ours.getpeername(), ours.getsockname())
            # This fails after a reset, when the addresses may have passed to another connection.
            ours.getpeername()
            return uid in (0, os.geteuid())
    return False

"""Facts about TCP sockets: who owns the other end, whether it has closed, and what is unsent."""

import fcntl
import os
import select
import socket
import stat
import struct
import sys
import termios
from contextlib import suppress
from functools import cache
from typing import Any

from runutils.common.system import proc

# From sock_diag(7): a netlink header and an inet_diag_req_v2, and the fields we need of the reply.
_DIAG_REQUEST = struct.Struct("=IHH8x BB2xi 2s2s16s16sIq")
_DIAG_REPLY = struct.Struct("=4xH10x xB62xII")
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_LOOPBACK_INTERFACE, _ANY_STATE, _NO_COOKIE, _TCP_LISTEN = 1, -1, -1, 10
_PIDFD_GETFD = 438


def peer_has_closed(descriptor: int) -> bool:
    """Whether the other end has stopped sending. Only Linux sees that behind unread data."""
    events = select.POLLIN
    if sys.platform == "linux":
        events |= select.POLLRDHUP
    poller = select.poll()
    poller.register(descriptor, events)
    if (found := dict(poller.poll(0)).get(descriptor, 0)) != select.POLLIN:
        return bool(found)
    borrowed = socket.socket(fileno=descriptor)
    try:
        return not borrowed.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    finally:
        borrowed.detach()


def unsent_bytes(descriptor: int) -> int:
    """How much waits in the kernel to be delivered. POSIX has no way: 0."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            answer = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(answer, sys.byteorder)
    return 0


def owner(family: int, local: Any, remote: Any) -> int | None:
    """The uid of the loopback socket with these addresses, or None if it is unknown.

    A remote port of 0 asks for a listening socket. POSIX has no way.
    """
    if netlink := _sock_diag():
        return _owner_by_sock_diag(netlink, family, local, remote)
    return _owner_in_table(family, local, remote)


@cache
def _sock_diag() -> socket.socket | None:
    """Open the netlink socket once, so that it is there when descriptors run out."""
    if sys.platform == "linux":
        with suppress(OSError):
            return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
    return None


def _owner_by_sock_diag(netlink: socket.socket, family: int, local: Any, remote: Any) -> int | None:
    ports = local[1].to_bytes(2), remote[1].to_bytes(2)
    hosts = socket.inet_pton(family, local[0]), socket.inet_pton(family, remote[0])
    header = _DIAG_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    query = family, socket.IPPROTO_TCP, _ANY_STATE, *ports, *hosts, _LOOPBACK_INTERFACE, _NO_COOKIE
    with suppress(OSError, struct.error):
        netlink.send(_DIAG_REQUEST.pack(*header, *query))
        kind, state, uid, inode = _DIAG_REPLY.unpack_from(netlink.recv(4096))
        # A closed socket has no inode, and may read as root's. For one that is gone altogether,
        # the kernel reports whichever listens on its port.
        if kind == _SOCK_DIAG_BY_FAMILY and inode and (state == _TCP_LISTEN) == (remote[1] == 0):
            return int(uid)
    return None


def _owner_in_table(family: int, local: Any, remote: Any) -> int | None:
    """Search /proc's table of all sockets, which is slower, but there in a sandbox too."""
    wanted = _as_in_table(family, *local[:2]), _as_in_table(family, *remote[:2])
    table = proc.read("net", "tcp6" if family == socket.AF_INET6 else "tcp").decode()
    for row in map(str.split, table.splitlines()[1:]):
        _, here, there, state, _, _, _, uid, _, inode, *_ = row
        listens = int(state, 16) == _TCP_LISTEN
        is_match = (listens and remote[1] == 0) or there == wanted[1]
        if here == wanted[0] and is_match and inode != "0":
            return int(uid)
    return None


def _as_in_table(family: int, host: str, port: int) -> str:
    words = memoryview(socket.inet_pton(family, host)).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


def wait_for_hangup_of(pid: int) -> None:
    """Wait until our child dies or a socket of its closes; return at once if we cannot see that."""
    # A seccomp filter may answer pidfd_getfd by killing us.
    if sys.platform == "linux" and b"Seccomp:\t0" in proc.read("self", "status"):
        with suppress(OSError, ImportError, AttributeError), select.epoll() as poller:
            import ctypes

            pidfd = os.pidfd_open(pid)
            poller.register(pidfd, select.EPOLLIN)
            links = os.scandir(f"/proc/{pid}/fd")
            sockets = [int(each.name) for each in links if stat.S_ISSOCK(each.stat().st_mode)]
            for number in sockets:
                if (copy := ctypes.CDLL(None).syscall(_PIDFD_GETFD, pidfd, number, 0)) < 0:
                    return
                poller.register(copy, select.EPOLLRDHUP)
                os.close(copy)  # epoll goes on watching for as long as the child has it open.
            if sockets:
                poller.poll()

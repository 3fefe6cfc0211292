"""Replaying a pipe or socket, so that every attempt gets the same input."""

import _thread
import fcntl
import os
import select
import sys

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.streams import output
from runutils.common.streams.spool import Spool
from runutils.common.system.signals import signal

_CAN_PEEK = sys.platform == "linux"
_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_SPLICE_F_NONBLOCK = 2
_SHARED = "cannot replay the input: something else is reading it"


def _peek(source: int, pipe: int) -> int:
    """Copy what waits in a pipe or socket, and return how much that was. Linux only."""
    if not output.is_pipe(source):
        import socket

        with socket.socket(fileno=os.dup(source)) as peer:
            return os.write(pipe, peer.recv(output.BLOCK, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    import ctypes

    tee = ctypes.CDLL(None, use_errno=True).tee
    count: int = tee(source, pipe, ctypes.c_size_t(output.BULK), _SPLICE_F_NONBLOCK)
    if count < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return count


def _signal_this_thread(pipe: int) -> None:
    """Have Linux send us IO whenever the pipe's other end is read or closed."""
    owner = (each.to_bytes(4, sys.byteorder) for each in (_F_OWNER_TID, _thread.get_native_id()))
    fcntl.fcntl(pipe, _F_SETOWN_EX, b"".join(owner))
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


class Recorder:
    """Feeds each attempt what earlier ones took from a pipe or socket, and then the rest."""

    def __init__(self, source: int) -> None:
        self.source = source
        self.failure: exits.Failure | None = None
        self._record = Spool()
        self._exhausted = False
        self._feeder: loop.Task | None = None

    def open(self) -> None:
        self.reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._stop, self._stop_writer = os.pipe()

    def feed(self, last: bool) -> None:
        """The attempt has started."""
        self._last = last
        os.close(self.reader)
        self._feeder = loop.Task(self._feed)

    def close(self) -> None:
        """The attempt is over."""
        os.close(self._stop_writer)
        feeder, self._feeder = self._feeder, None
        if feeder is None:
            os.close(self.reader)
            os.close(self._writer)
        # The feeder is stuck only if another reader took the bytes that it was about to read.
        elif not loop.deliver(feeder, loop.PARTING_GRACE):
            self.failure = exits.Failure(_SHARED)
            return
        os.close(self._stop)

    def _feed(self) -> None:
        try:
            offset = 0
            while data := self._record.read(offset):
                self._write(data)
                offset += len(data)
            pass_on = self._read_ahead
            if _CAN_PEEK:
                _signal_this_thread(self._writer)
                _signal_this_thread(self._stop)
                pass_on = self._peek_and_feed
            while not self._exhausted:
                self._wait_for(self._writer, select.POLLOUT)
                has_data = self._wait_for(self.source, select.POLLIN) & select.POLLIN
                try:
                    count = pass_on() if has_data else 0
                except BlockingIOError:
                    continue  # Another reader was quicker.
                self._exhausted = not count
                if offset < output.BULK <= offset + count:
                    output.widen(self.source)
                    output.widen(self._writer)
                offset += count
        finally:
            os.close(self._writer)

    def _peek_and_feed(self) -> int:
        """Give the command a copy of what waits, and then take as much as it has read."""
        try:
            count = _peek(self.source, self._writer)
        except ImportError:  # Python can be built without ctypes.
            return self._read_ahead()
        # poll tells when a pipe has room, but not when it is empty.
        while (unread := output.bytes_waiting(self._writer)) and not self._is_over():
            signal.sigtimedwait([signal.SIGIO], 1)  # Linux 5.6 to 5.13 may not send it.
        consumed = count - unread
        while consumed > 0 and output.bytes_waiting(self.source):
            consumed -= len(self._take(min(consumed, output.BLOCK)))
        if consumed > 0:
            self.failure = exits.Failure(_SHARED)
        return count

    def _read_ahead(self) -> int:
        data = self._take(output.BLOCK)
        self._write(data)
        return len(data)

    def _take(self, count: int) -> bytes:
        data = os.read(self.source, count)
        if not self._last and not self.failure:
            try:
                self._record.write(data)
            except exits.Failure as failure:
                self.failure = failure  # This attempt is unharmed, but there can be no other.
        return data

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            self._wait_for(self._writer, select.POLLOUT)
            view = view[os.write(self._writer, view) :]

    def _is_over(self) -> bool:
        return not (output.has_reader(self._writer) and output.has_reader(self._stop))

    def _wait_for(self, descriptor: int, event: int) -> int:
        poller = select.poll()
        poller.register(self._stop, 0)
        poller.register(self._writer, 0)
        poller.register(descriptor, event)
        ready = dict(poller.poll())
        if self._is_over():
            raise BrokenPipeError
        return ready[descriptor]

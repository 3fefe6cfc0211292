"""Sleeping until a log grows, a job ends, or a job is queued."""

import os
import select
import struct
import threading

from common.jobs.joblog import Log
from common.streams import output

POLL_INTERVAL = 0.25
_IN_MODIFY = 0x2
_IN_ATTRIB = 0x4
_IN_MOVED_TO = 0x80
_IN_CREATE = 0x100
_IN_Q_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")


class Changes:
    """Waits for changes with inotify, or by polling where that is not available."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._ended, self._ended_writer = os.pipe()
        self._poller.register(self._ended, select.POLLIN)
        self._poller.register(1, 0)  # Reports only that stdout's reader has gone.
        self._inotify = self._open_inotify()
        self._must_poll = self._inotify < 0
        if not self._must_poll:
            self._poller.register(self._inotify, select.POLLIN)

    def _open_inotify(self) -> int:
        try:
            import ctypes

            self._libc = ctypes.CDLL(None)
            return int(self._libc.inotify_init1(os.O_CLOEXEC))
        except (ImportError, AttributeError, OSError):
            return -1

    def _watch(self, descriptor: int, events: int) -> None:
        """Add an inotify watch on an open file, wherever it has been moved since it was opened."""
        path = b"/proc/self/fd/%d" % descriptor
        if self._inotify < 0 or self._libc.inotify_add_watch(self._inotify, path, events) < 0:
            self._must_poll = True

    def watch_queue(self, directory: int, starts: bool) -> None:
        """Watch for new jobs, and with `starts` for the execute bit or a write on any log."""
        self._watch(directory, _IN_MOVED_TO | _IN_CREATE | starts * (_IN_ATTRIB | _IN_MODIFY))

    def pause(self) -> None:
        """Sleep for a moment, while there is nothing to watch yet."""
        if self._poller.poll(POLL_INTERVAL * 1000):
            raise BrokenPipeError

    def watch_job(self, log: Log) -> threading.Event:
        """Watch the log for output, and return an event that is set when the job is over."""
        over = threading.Event()

        def await_end() -> None:
            try:
                log.wait_for_returncode()
            finally:
                over.set()
                os.write(self._ended_writer, b"!")

        self._watch(log.descriptor, _IN_MODIFY)
        threading.Thread(target=await_end, daemon=True).start()
        return over

    def wait(self) -> list[str] | None:
        """Wait for a change. Returns the names that it concerns, or None if we cannot tell."""
        events = b""
        for descriptor, _ in self._poller.poll(POLL_INTERVAL * 1000 if self._must_poll else None):
            if descriptor == 1:
                raise BrokenPipeError
            data = os.read(descriptor, output.BLOCK)
            events += data if descriptor == self._inotify else b""
        names = []
        while events:
            _, mask, _, length = _EVENT.unpack_from(events)
            if mask & _IN_Q_OVERFLOW:
                return None
            end = _EVENT.size + length
            names.append(os.fsdecode(events[_EVENT.size : end].rstrip(b"\0")))
            events = events[end:]
        return None if self._must_poll else names

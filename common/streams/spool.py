"""Bytes held for later: in memory while they are few, then in an unlinked file."""

import os

from runutils.common.cli import exits
from runutils.common.streams import output
from runutils.common.streams.capture import Sink
from runutils.common.system import descriptors

IN_MEMORY = 4 * 1024 * 1024
# After holding a result for this long, a tool tells whoever watches why none has come.
NOTICE_AFTER = 10.0
_SPOOL = "spool to a temporary file"


def _open_file() -> tuple[int, str]:
    """A new file with no name, and its directory."""
    if not (directory := os.environ.get("TMPDIR")):
        try:  # Unlike /tmp, /var/tmp is hardly ever in RAM. But a container's may be read-only.
            return descriptors.open_unlinked("/var/tmp", "runutils"), "/var/tmp"
        except OSError:
            directory = "/tmp"
    with exits.TryingTo(_SPOOL, directory):
        return descriptors.open_unlinked(directory, "runutils"), directory


class Spool(Sink):
    def __init__(self, destination: int | None = None) -> None:
        self.destination = destination
        self.size = 0
        self._memory = bytearray()
        self._file: int | None = None
        self._directory = ""

    def write(self, data: bytes) -> None:
        """Append all of the data or, on Failure, none of it."""
        if self._file is None and self.size + len(data) <= IN_MEMORY:
            self._memory += data
        else:
            file = self._spill()
            with exits.TryingTo(_SPOOL, self._directory):
                output.write_at(file, data, self.size)
        self.size += len(data)

    def as_input(self) -> int:
        """The file of what is held, for a command to read. No `write` may have failed."""
        return self._spill()

    def _spill(self) -> int:
        """The file that holds everything, made now if there is none."""
        if self._file is None:
            descriptor, self._directory = _open_file()
            try:
                output.write_at(descriptor, self._memory, 0)
            except OSError as error:
                os.close(descriptor)
                raise exits.cannot(_SPOOL, self._directory, error) from None
            self._file, self._memory = descriptor, bytearray()
        return self._file

    def read(self, offset: int) -> bytes:
        """The next block from there."""
        count = min(output.BLOCK, self.size - offset)
        if self._file is None:
            return bytes(self._memory[offset : offset + count])
        return os.pread(self._file, count, offset)

    def send(self, descriptor: int) -> None:
        """Write everything there, and forget it."""
        try:
            if self._file is not None:
                output.pass_on_file(descriptor, self._file, 0, self.size)
            elif self._memory:
                output.pass_on(descriptor, bytes(self._memory))
        finally:
            self.clear()

    def clear(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._memory, self._file, self.size = bytearray(), None, 0


class Held(Spool):
    """Output held for a stream. What cannot be held is passed on, so that nothing is lost."""

    holds = True

    def __init__(self, stream: int, limit: int | None = None) -> None:
        super().__init__(stream)
        self.stream = stream
        # Why it has stopped holding, if it has.
        self.overflow: exits.Failure | None = None
        self._limit = limit

    def write(self, data: bytes) -> None:
        if not self.overflow:
            try:
                if self._limit is not None and self.size + len(data) > self._limit:
                    raise exits.Failure(f"cannot hold more than {self._limit // 2**20} MiB")
                super().write(data)
                return
            except exits.Failure as failure:
                self.overflow = failure
            self.start_streaming()
        output.pass_on(self.stream, data)

    def start_streaming(self) -> None:
        self.send(self.stream)

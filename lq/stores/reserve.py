"""Room kept on the data file's disk, so that lines can be leased, settled and deleted if it fills.

A settled line grows by its report, and even a deletion first grows the write-ahead log. So lines
are added only while there is room for both. Other programs could take that room, so the first part
of it is held by FILE.reserve, whose bytes mean nothing. A write that finds the disk full borrows
from that file, which then takes back what is left over. It stays while lq is down, as opening the
data file needs room too.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The reserve grows and shrinks by multiples of this many bytes.
STEP = 128 * 1024
_LEAST = 2 * STEP
_MOST_HELD = 16 * 1024 * 1024


def _room_for(memory: int) -> int:
    """The room to keep for queues that take this much memory, which bounds their size on disk."""
    return _LEAST + memory * 3 // 2 // STEP * STEP


class Reserve:
    def __init__(self, data_path: str) -> None:
        self._path, self._directory = f"{data_path}.reserve", os.path.dirname(data_path)
        self.size = 0
        with suppress(OSError):
            self.size = os.path.getsize(self._path)

    def fit(self, memory: int) -> None:
        """Hold what queues of this size need, or as much of it as there is room for."""
        self._resize(min(_room_for(memory), _MOST_HELD))

    def trim(self, memory: int) -> None:
        """Give up what queues of this size are far from needing."""
        if self.size > 2 * _room_for(memory):
            self.fit(memory)

    def admits(self, memory: int, added: int) -> bool:
        """Whether there is room for lines that add this much memory. If so, hold their share."""
        room = _room_for(memory + added)
        try:
            disk = os.statvfs(self._directory)
        except OSError:
            return True  # The write will tell.
        available = disk.f_bavail * disk.f_frsize + self.size
        # Some file systems have no size to report.
        if disk.f_blocks and available < room + added + STEP:
            return False
        before, wanted = self.size, min(room, _MOST_HELD)
        if before < wanted:
            self._resize(wanted)
        if self.size < wanted:
            self._resize(before)
            return False
        return True

    def loans(self, is_deletion: bool) -> list[int]:
        """The sizes to try borrowing, smallest first. The last step is kept for deletions."""
        most = self.size if is_deletion else self.size - STEP
        sizes = [STEP * 4**power for power in range(4)]
        return [*(size for size in sizes if size < most), most] if most > 0 else []

    @contextmanager
    def lending(self, size: int) -> Iterator[None]:
        """Free this many bytes for a while, and then take back as many as the disk has left."""
        before = self.size
        self._resize(max(before - size, 0))
        try:
            yield
        finally:
            self._resize(before)

    def _resize(self, size: int) -> None:
        """Get as near to the size as the disk allows."""
        if size == self.size:
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(self._path, flags, 0o600), "wb", 0) as file:
            self.size = file.seek(0, os.SEEK_END)
            if size < self.size:
                self.size = file.truncate(size)
            while self.size < size:
                # Zeros would take no room where the file system compresses.
                self.size += file.write(os.urandom(min(STEP, size - self.size)))

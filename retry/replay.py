"""Giving every attempt all of stdin."""

import os


class Stdin:
    """A terminal or device, which each attempt simply inherits."""

    def open(self) -> int | None:
        """What the next attempt reads, if not our own stdin."""
        return None

    def feed(self, last: bool) -> None:
        """Called when the attempt has started."""

    def close(self) -> None:
        """Called when the attempt is over."""


class Rewound(Stdin):
    def __init__(self) -> None:
        self._start = os.lseek(0, 0, os.SEEK_CUR)

    def open(self) -> None:
        os.lseek(0, self._start, os.SEEK_SET)

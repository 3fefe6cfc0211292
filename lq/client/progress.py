"""The worker's status line, which shows its queue's counts on a terminal."""

from contextlib import suppress

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.streams.status import Status
from runutils.lq.client.connection import counts_of
from runutils.lq.client.settings import Settings

_LAST_COUNTS_TIMEOUT = 1.0


class Progress:
    def __init__(self, settings: Settings, status: Status) -> None:
        self._settings = settings
        self._status = status
        self._latest = ""
        status.follow(self._fetch)

    def close(self) -> None:
        """Leave the final counts on the screen, or the latest if the server is slow to answer."""
        if self._status.is_live:
            with suppress(exits.Failure):
                loop.call(self._fetch, timeout=_LAST_COUNTS_TIMEOUT)
        self._status.close(self._latest)

    def _fetch(self) -> str:
        counts = counts_of(self._settings.queue, self._settings.server.sizes())
        if not counts["delayed"]:
            del counts["delayed"]
        self._latest = ", ".join(f"{count} {state}" for state, count in counts.items())
        return self._latest

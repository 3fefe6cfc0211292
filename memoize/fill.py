"""Filling an entry at the command's pace while stdout follows at the reader's."""

from common.cli import exits
from common.process import loop
from common.streams import output
from common.streams.pump import Sink
from memoize.draft import Draft

TYPE_CHECKING = False
if TYPE_CHECKING:
    from common.streams.spool import Spool


class Fill(Sink):
    destination = 1

    def __init__(self, draft: Draft | exits.Failure, streaming: bool) -> None:
        """In place of the draft, it may be given the reason that there is none."""
        self.size = 0
        # Why the entry could not be written, if so.
        self.failure: exits.Failure | None = None
        self._file, self._path = -1, ""
        self._streaming = streaming
        # What came after that failure, if it is not to be streamed.
        self._rest: Spool | None = None
        self._sent = 0
        self._full = False
        self._grew = loop.Semaphore()
        self._caught_up = loop.Semaphore()
        self._follower: loop.Task | None = None
        if isinstance(draft, Draft):
            self._file, self._path = draft.descriptor, draft.entry_path
        else:
            self._do_without_entry(draft)

    def write(self, data: bytes) -> None:
        if self._follower:
            self._follower.check()
        if self.failure:
            if self._rest:
                self._rest.write(data)
            else:
                output.write(1, data)
            return
        try:
            output.write_at(self._file, data, self.size)
        except OSError as error:
            self._do_without_entry(exits.cannot("write the cache entry", self._path, error))
            self.write(data)
            return
        self.size += len(data)
        if self._streaming:
            self._wake_follower()

    def _do_without_entry(self, failure: exits.Failure) -> None:
        self.failure = failure
        if not self._streaming:
            from common.streams import spool

            self._rest = spool.Spool()
        elif self.size:
            self._follow_to_end()
            self._caught_up.wait()

    def deliver(self, timeout: float | None) -> None:
        """Wait until stdout has had everything."""
        if self.size:
            loop.deliver(self._follow_to_end(), timeout)
        if self._rest and self._rest.size:
            loop.deliver(loop.Task(self._rest.send, 1), timeout)

    def _follow_to_end(self) -> loop.Task:
        self._full = True
        return self._wake_follower()

    def _wake_follower(self) -> loop.Task:
        self._grew.post()
        self._follower = self._follower or loop.Task(self._follow)
        return self._follower

    def _follow(self) -> None:
        try:
            while not (self._full and self._sent == self.size):
                self._grew.wait()
                end = self.size
                output.send_file(1, self._file, self._sent, end)
                self._sent = end
        finally:
            self._caught_up.post()

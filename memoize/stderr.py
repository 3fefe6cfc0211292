"""--stderr: passing the command's stderr on, and holding a copy for the entry."""

from common.cli import exits
from common.streams import output
from common.streams.spool import Spool


class Copy(Spool):
    def __init__(self) -> None:
        super().__init__(destination=2)
        # Why the copy is not whole, if so.
        self.failure: exits.Failure | None = None

    def write(self, data: bytes) -> None:
        output.write(2, data)
        if not self.failure:
            try:
                super().write(data)
            except exits.Failure as failure:
                self.failure = failure

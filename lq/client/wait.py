"""lq wait."""

import time

from common.cli import exits
from common.cli.options import Arguments
from lq.client.asking import named_queue, patiently
from lq.client.remote import counts_of
from lq.client.status import unfinished

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5


def run(arguments: Arguments) -> int:
    server, name = named_queue(arguments)
    # One reply has all the counts, so a line that is changing state is not missed.
    counts, pause, said = counts_of(name, server.sizes()), _FIRST_PAUSE, 0
    while left := unfinished(counts):
        if left != said:
            exits.log(f"{left} left")
        time.sleep(pause)
        pause, said = min(2 * pause, _LONGEST_PAUSE), left
        counts = counts_of(name, patiently(server.sizes))
    exits.log(f"{counts['done']} done, {counts['failed']} failed")
    return 1 if counts["failed"] else 0

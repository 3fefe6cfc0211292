"""Writing on a disk that may be full for a while."""

import errno
import os

from runutils.common.jobs import records

# Nothing tells us when there is room again, so we try this often, in seconds.
RETRY_INTERVAL = 0.5


def is_lacking(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def append(record: int, event: tuple[str, str]) -> bool:
    """Add an event to an open record. False if that must be tried again when there is room.

    Readers pass over the part that a short write leaves, so the next try writes all of it. An event
    that fails for any other reason is given up, as waiting would not help.
    """
    data = records.encode([event])
    try:
        return os.write(record, data) == len(data)
    except OSError as error:
        return not is_lacking(error)

"""Knowing the queue's own files in a list, where `find .` puts them if the queue is here."""

import os

from runutils.common.jobs import jobid
from runutils.common.jobs.queuedir import ARCHIVES, STATE, Queue


def is_own_file(line: str, queue: Queue) -> bool:
    """Whether the line is the path of `.nq/` or of a file in it, or of one of the queue's logs."""
    if "," not in line and STATE not in line:
        return False
    directory, name = os.path.split(line.rstrip("/"))
    if os.path.basename(directory) == STATE:
        directory, name = os.path.split(directory)
    if name == STATE:
        return _leads_to(directory, queue.descriptor)
    # A log that is being made has a dot before its id. So has the claim on a log in NQFAILDIR.
    if not jobid.is_id(name.removeprefix(".").removesuffix(STATE)):
        return False
    archives = filter(None, map(os.environ.get, ARCHIVES))
    places: list[int | str] = [queue.descriptor, *archives]
    return any(_leads_to(directory, place) for place in places)


def _leads_to(directory: str, place: int | str) -> bool:
    try:
        return os.path.samestat(os.stat(directory or "."), os.stat(place))
    except OSError:
        return False

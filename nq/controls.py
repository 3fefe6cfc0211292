"""What --pause and --set-jobs have set, kept as notes on the queue's directory."""

from common.cli import exits
from common.jobs.queuedir import Queue
from common.state import locks
from nq import order


def is_paused(queue: Queue) -> bool:
    return bool(queue.read_note("paused"))


def jobs_set(queue: Queue) -> int:
    """How many jobs may run at a time, or 0 if each goes by its own -j."""
    text = queue.read_note("jobs")
    return int(text) if text.isdecimal() else 0


def change(queue: Queue, subject: str, text: str) -> int:
    """Jobs start under the same lock, so none goes by the old value once this returns."""
    lock = order.lock(queue)
    try:
        queue.write_note(subject, text)
        if queue.read_note(subject) != text:
            raise exits.Failure(f"cannot write in the queue's directory: '{queue.path}'")
    finally:
        locks.release(lock)
    queue.announce_change()
    return 0

"""Waiting for a slot, when none was free.

A waiter blocks in the kernel on the file that kept it out of each slot, which takes a thread for
each. So with -j the waiters form a queue, and only the first of them watches the slots.
"""

import os

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.state import gates, holders, locks
from runutils.common.system import proc, processes
from runutils.once.slot import LockFile, Slot, take_free

# While we wait for the holder of a deleted file, we look at the slots this often.
_RECHECK = 1.0


def would_deadlock(slots: list[Slot]) -> bool:
    """Whether every slot is held by an ancestor of ours, which will not end before we do."""
    return all(any(map(_held_by_ancestor, slot.files)) for slot in slots)


def _held_by_ancestor(file: LockFile) -> bool:
    if file.old_holder is not None:
        return file.old_holder in proc.ancestors(os.getpid())
    try:
        with holders.open_to_read(file.path) as opened:
            if holders.held_by_ancestor(opened.fileno()):
                return True
        holder = holders.find(file.path)  # For systems whose kernel shows no locks.
        return bool(holder and holder.pid and holder.pid in proc.ancestors(os.getpid()))
    except OSError:
        return False


def wait_for_slot(slots: list[Slot], gate: gates.Gate) -> Slot | None:
    """Wait until we have taken one of the slots. None if the gate's time runs out."""
    if len(slots) == 1:
        return _watch(slots, gate)
    last = slots[-1].files[0]
    queue = locks.WaitQueue(LockFile(last.directory, f"{last.name}.queue").open())
    slot = None
    while slot is None and gate.time_left() != 0:
        queue.wait(gate.time_left())
        slot = take_free(slots)
        if slot is None and queue.is_first:
            slot = _watch(slots, gate)
    queue.leave()
    return slot


def _watch(slots: list[Slot], gate: gates.Gate) -> Slot | None:
    """Try the slots whenever one may have become free, until we have one or time runs out."""
    while True:
        old_holders = [slot.busy.old_holder for slot in slots if slot.busy.old_holder is not None]
        if old_holders:
            # The new file of that slot is free, so waiting for its lock would be spinning.
            timeout = loop.sooner(gate.time_left(), _RECHECK)
            loop.call(processes.wait_for_exit, old_holders[0], timeout)
        else:
            watched = {_open_busy(slot): slot for slot in slots}
            winner = locks.lock_any(list(watched), gate.time_left())
            if winner is None:
                return None
            if _take_rest(watched[winner]):
                return watched[winner]
        if (free := take_free(slots)) or gate.time_left() == 0:
            return free


def _take_rest(slot: Slot) -> bool:
    """Take a slot whose busy file we have just locked, or else let go of that file."""
    if slot.busy is not slot.files[0]:
        slot.busy.unlock()  # Files are taken in order, so we must start over.
        return False
    return slot.busy.confirm() and slot.try_take(first_is_held=True)


def _open_busy(slot: Slot) -> int:
    """Open the file that kept us out. If a logout has removed it, open the slot's first."""
    try:
        return slot.busy.open()
    except exits.Failure:
        if not slot.busy.directory.is_gone_after_logout():
            raise
    slot.busy = slot.files[0]
    return slot.busy.open()

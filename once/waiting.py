"""Waiting for a slot, when none was free."""

import os

from runutils.common.cli import exits
from runutils.common.process import loop
from runutils.common.state import gates, holders, locks
from runutils.common.system import proc, processes
from runutils.once.slot import LockFile, Slot, take_free

_RECHECK = 1.0


def would_deadlock(slots: list[Slot]) -> bool:
    return all(any(map(_held_by_ancestor, slot.files)) for slot in slots)


def _held_by_ancestor(file: LockFile) -> bool:
    if file.old_holder is not None:
        return file.old_holder in proc.ancestors(os.getpid())
    try:
        with holders.open_to_read(file.path) as opened:
            if holders.held_by_ancestor(opened.fileno()):
                return True
        holder = holders.find(file.path)  # Its record tells where the kernel shows no locks.
        return bool(holder and holder.pid and holder.pid in proc.ancestors(os.getpid()))
    except OSError:
        return False


def wait_for_slot(slots: list[Slot], gate: gates.Gate) -> Slot | None:
    if len(slots) == 1:
        return _wait_at_front(slots, gate)
    # Watching a slot takes a thread, so only the first in line watches them all.
    last = slots[-1].files[0]
    line = locks.WaitQueue(LockFile(last.directory, f"{last.name}.queue").open())
    slot = None
    while slot is None and gate.time_left() != 0:
        line.wait(gate.time_left())
        slot = take_free(slots) or (_wait_at_front(slots, gate) if line.first else None)
    line.leave()
    return slot


def _wait_at_front(slots: list[Slot], gate: gates.Gate) -> Slot | None:
    while True:
        if pids := [slot.busy.old_holder for slot in slots if slot.busy.old_holder is not None]:
            # Its slot's file is free, so waiting for that would be spinning.
            loop.call(processes.wait_for_exit, pids[0], loop.sooner(gate.time_left(), _RECHECK))
        else:
            watched = {_open_busy(slot): slot for slot in slots}
            winner = locks.lock_any(list(watched), gate.time_left())
            if winner is None:
                return None
            slot = watched[winner]
            if slot.busy is not slot.files[0]:
                slot.busy.unlock()
            elif slot.busy.confirm() and slot.try_take(first_is_held=True):
                return slot
        if (free := take_free(slots)) or gate.time_left() == 0:
            return free


def _open_busy(slot: Slot) -> int:
    try:
        return slot.busy.open()
    except exits.Failure:
        if not slot.busy.directory.is_gone_after_logout():
            raise
    slot.busy = slot.files[0]
    return slot.busy.open()

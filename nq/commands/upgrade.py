"""Taking over the notes of a queue that a release before 2.0.0 made."""

import os
from contextlib import suppress

from runutils.common.jobs import foreign, jobid, joblog, records
from runutils.common.jobs.foreign import ForeignRecord
from runutils.common.jobs.queuedir import Queue
from runutils.common.system import files
from runutils.nq.running.schedule import Schedule

_QUEUE_NOTES = ("last", "finished", "slots", "urgent", "paused", "jobs")


def take_over(queue: Queue) -> None:
    """The order is written last, and says that it is done. Where we may not write, nothing is."""
    with suppress(OSError), queue:
        if queue.has_state("order"):
            return
        here = queue.descriptor
        notes = {each: foreign.read_note(here, each, f".nq-{each}", here) for each in _QUEUE_NOTES}
        queue.make_state()
        for name in "paused", "jobs":
            queue.write_state(name, notes[name])
        last, _, returncode = notes["last"].partition(" ")
        for record in _finished(queue, last):
            _store(record)
        schedule = Schedule(queue)
        if jobid.is_id(last):
            schedule.last = last
            if returncode and not queue.has_state(last) and queue.open(last) is None:
                end = ("end", f"1 {jobid.milliseconds(last)} {returncode} 0")
                fields = [("line", ""), end, records.event("forget", 1)]
                os.close(queue.create_state(last, records.encode(fields)))
        schedule.save()
        for name in _QUEUE_NOTES:
            with suppress(OSError):
                files.set_attribute(here, f"user.nq.{name}", None)
            with suppress(OSError):
                os.unlink(f".nq-{name}", dir_fd=here)


def _finished(queue: Queue, last: str) -> list[ForeignRecord]:
    """The queue's finished jobs, with those whose logs have moved to NQFAILDIR."""
    archive = os.path.abspath(os.environ.get("NQFAILDIR") or os.devnull)
    own = [ForeignRecord(queue, name) for name in filter(jobid.pid, queue.listing())]
    names = filter(jobid.pid, os.listdir(archive) if os.path.isdir(archive) else [])
    moved = [ForeignRecord(queue, name, archive) for name in names if name <= last]
    for record in own + moved:
        record.refresh()
    # A note names the queue by its device and inode, which a copy does not keep.
    status = os.fstat(queue.descriptor)
    ours = {f"{status.st_dev}:{status.st_ino}", *(each.notes.get("queue") for each in own)} - {""}
    found = own + [record for record in moved if record.notes.get("queue") in ours]
    return [record for record in found if record.owner >= 0 and not record.is_alive]


def _store(record: ForeignRecord) -> None:
    """Another user's job is left as it is, as a record of ours would make it ours."""
    if os.geteuid() not in (0, record.owner):
        return
    job, queue = record.jobs[0], record.queue
    record.settings |= {"NQFAILDIR": record.place} if record.place else {}
    fields = [*record.opening_fields(), ("line", "")]
    if job.started > 0:
        fields.append(("start", f"1 {job.started}"))
    if job.returncode is not None:
        fields.append(("end", f"1 {job.ended} {job.returncode} {job.size}"))
    file = queue.create_state(record.name, records.encode(fields))
    os.fchown(file, record.owner, -1)
    os.close(file)
    with suppress(OSError):
        if record.place:
            joblog.claim(record.place, record.name)

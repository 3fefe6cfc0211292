"""Taking over the notes of a queue that a release before 2.0.0 made.

Those releases had no `.nq/`. They kept notes in extended attributes of the directory and the logs,
or else in files beside them. Under the queue's lock, we write the controls, then a record for each
finished job, and last the order. The order says that the takeover is done, so one that crashed
before then is repeated. The queue's old notes are removed only afterwards.
"""

import os
from contextlib import suppress

from runutils.common.jobs import foreign, jobid, joblog, records
from runutils.common.jobs.foreign import ForeignRecord
from runutils.common.jobs.queuedir import Queue
from runutils.common.system import files
from runutils.nq.running.schedule import Schedule

_QUEUE_NOTES = ("last", "finished", "slots", "urgent", "paused", "jobs")


def take_over(queue: Queue) -> None:
    """Convert the queue, unless another nq has just done so, or we may not write there."""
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
                _store_outcome(queue, last, returncode)
        schedule.save()
        _remove_notes(queue)


def _store_outcome(queue: Queue, job_id: str, returncode: str) -> None:
    """Record how the last job ended, though its log is gone, as the next --if-ok depends on it."""
    end = ("end", f"1 {jobid.milliseconds(job_id)} {returncode} 0")
    fields = [("line", ""), end, records.event("forget", 1)]
    os.close(queue.create_state(job_id, records.encode(fields)))


def _remove_notes(queue: Queue) -> None:
    for name in _QUEUE_NOTES:
        with suppress(OSError):
            files.set_attribute(queue.descriptor, f"user.nq.{name}", None)
        with suppress(OSError):
            os.unlink(f".nq-{name}", dir_fd=queue.descriptor)


def _finished(queue: Queue, last: str) -> list[ForeignRecord]:
    """The queue's finished jobs, with those whose logs have moved to NQFAILDIR."""
    own = [ForeignRecord(queue, name) for name in filter(jobid.pid, queue.listing())]
    archived = _in_failure_directory(queue, last)
    for record in own + archived:
        record.refresh()
    # Queues may share NQFAILDIR, so a log's note names its queue by device and inode. A copy of the
    # queue has other numbers, but the logs in it still have the original's.
    status = os.fstat(queue.descriptor)
    our_names = {f"{status.st_dev}:{status.st_ino}"}
    our_names.update(name for record in own if (name := record.notes.get("queue")))
    found = own + [record for record in archived if record.notes.get("queue") in our_names]
    return [record for record in found if record.owner >= 0 and not record.is_alive]


def _in_failure_directory(queue: Queue, last: str) -> list[ForeignRecord]:
    """The jobs in NQFAILDIR that are no newer than the queue's last."""
    archive = os.environ.get("NQFAILDIR")
    if not archive or not os.path.isdir(archive := os.path.abspath(archive)):
        return []
    names = filter(jobid.pid, os.listdir(archive))
    return [ForeignRecord(queue, name, archive) for name in names if name <= last]


def _store(record: ForeignRecord) -> None:
    """Write the job's record, unless it is another user's: a record of ours would make it ours."""
    if os.geteuid() not in (0, record.owner):
        return
    job, queue = record.jobs[0], record.queue
    if record.place:
        record.settings["NQFAILDIR"] = record.place
    fields = [*record.opening_fields(), ("line", "")]
    if job.started > 0:
        fields.append(("start", f"1 {job.started}"))
    if job.returncode is not None:
        fields.append(("end", f"1 {job.ended} {job.returncode} {job.size}"))
    file = queue.create_state(record.name, records.encode(fields))
    os.fchown(file, record.owner, -1)
    os.close(file)
    if record.place:
        with suppress(OSError):
            joblog.claim(record.place, record.name)

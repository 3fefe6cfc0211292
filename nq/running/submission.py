"""The steps that single jobs and lists share: entering the queue, starting a job, and ending it.

Entering happens under the queue's lock: the environment is stored, then the record is made, then
the order is saved, and last the caller makes the locked file that has the new id. A crash on the
way leaves at most a job that is lost, or an entry that counts for nothing as its file is unlocked.

Ending goes the other way: first the end is added to the record, then the log gets its status line
and is put away, and only then is the log unlocked. So whoever sees the lock free can read the end.
"""

import errno
import fcntl
import os
import stat

from runutils.common import program
from runutils.common.cli import exits, messages
from runutils.common.jobs import jobid, joblog, records
from runutils.common.jobs.queuedir import Queue
from runutils.common.jobs.records import FAILURES, Job, Record
from runutils.common.process import loop
from runutils.common.state import locks
from runutils.common.system import descriptors
from runutils.common.system.signals import signal
from runutils.nq.running import environments
from runutils.nq.running.order import CONDITIONAL, FIRST, PLAIN, Entry
from runutils.nq.running.schedule import Obstacle, Schedule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LONGEST_REPLY = 8192
# As the value of "if-ok": whichever job was submitted last.
PREVIOUS = "previous"


class Submission(Record):
    """A record in the hands of the processes that queue and run its jobs."""

    def __init__(self, queue: Queue, name: str = "", file: int = -1, held: int = -1) -> None:
        """A new one has no name and no file until it enters the queue."""
        super().__init__(queue, name)
        self.file = file
        # The log of the job that --if-ok needs, if C nq queued it and may remove that log.
        self.held = held
        self.is_rerun = False

    @property
    def entry(self) -> Entry:
        kind = CONDITIONAL if self.settings.keys() & {"if-ok", "if-all-ok"} else PLAIN
        limit = int(self.settings["jobs"])
        return Entry(self.name, FIRST if "first" in self.settings else kind, limit)

    def read_opening(self) -> None:
        """Read the settings and the command, but none of the rows, of which there may be many."""
        cursor = records.Cursor()
        while fields := cursor.read(self.file):
            for key, value in fields:
                if key in ("queued", "reruns", "line"):
                    return
                if key == "option":
                    self.options.append(value)
                elif key == "argument":
                    self.command.append(value)
                else:
                    self.settings[key] = value

    def descriptors(self) -> list[int]:
        """Those that its jobs need until they start."""
        return [each for each in (self.queue.descriptor, self.file, self.held) if each >= 0]

    def enter(self, ending: object, rows: list[tuple[str, str]]) -> Schedule:
        """Under the queue's lock: take an id with that ending, a locked record and a place.

        The caller then makes the file that has that id, and holds its lock. Our environment is
        stored as its jobs', under the same lock, so --clean never finds that without the record.
        """
        queue = self.queue
        queue.make_state()
        order = Schedule(queue)
        order.discover()
        if self.settings.get("if-ok") == PREVIOUS:
            self._depend_on(order.last)
        running = [name for name in order.slots if name]
        _close_inherited_logs(queue, [entry.name for entry in order.entries] + running)
        self.settings["environment"] = environments.store(queue)
        self.name, self.is_list = order.add(ending, self.entry), ending == jobid.LIST
        self.file = queue.create_state(self.name, records.encode(self.opening_fields() + rows))
        try:
            order.save()
        except OSError:
            os.unlink(self.name, dir_fd=queue.state)
            raise
        return order

    def _depend_on(self, job_id: str) -> None:
        """Make it the job that --if-ok needs. If it has left no record and no log, none is."""
        if self.queue.has_state(job_id):
            self.settings["if-ok"] = job_id
        elif (log := self.queue.open(job_id)) is not None:
            self.settings["if-ok"], self.held = job_id, log
        else:
            self.settings["if-ok"] = ""

    def failure(self, error: Exception) -> exits.Failure:
        """What to report of an error in queueing it."""
        if isinstance(error, OSError):
            path = os.path.join(self.settings.get("directory", ""), self.queue.path)
            return exits.cannot("queue a job", os.path.normpath(path), error)
        return exits.Failure(exits.explain(error))

    def obstacle(self, order: Schedule) -> Obstacle | None:
        """What its first job waits for: an outcome that its condition needs, or else its turn."""
        if awaited := self._awaited_outcome(order):
            return Obstacle([awaited], lock=awaited)
        return order.obstacle(self.entry)

    def _awaited_outcome(self, order: Schedule) -> str | None:
        """The unfinished job or list that must end before its condition can be judged."""
        if "if-all-ok" in self.settings:
            return max((name for name in order.unfinished() if name < self.name), default=None)
        if not (needed := self.settings.get("if-ok")):
            return None
        name = jobid.record_of(needed)
        return name if self.queue.is_locked(name) else None

    def check_condition(self) -> None:
        """Raise if --if-ok or --if-all-ok skips its first job."""
        if self.entry.kind != CONDITIONAL:
            return
        from runutils.common.jobs.history import History

        history = History(self.queue)
        if needed := self.settings.get("if-ok"):
            if self.held >= 0:
                history.load_foreign(needed, held=self.held)
            if job := history.job(needed):
                job.record.await_status()
            if not job or job.returncode != 0 or (needed != job.id and job.record.is_cut_short):
                raise skipped_after(needed)
        elif "if-all-ok" in self.settings and (failed := self._earlier_failure(history.scan())):
            raise exits.Failure(f"skipped, as an earlier job did not succeed: {failed}")

    def _earlier_failure(self, known: list[Record]) -> str | None:
        """The id of a job or list that makes --if-all-ok skip us.

        A rerun keeps the place of its first run, so it does not depend on jobs queued after that.
        """
        our_place = jobid.split(self._first_id(known))
        for record in known:
            if record.name >= self.name:
                continue
            record.await_status()
            if record.is_cut_short:
                return record.name
            for job in record.jobs:
                if job.state not in FAILURES or _was_mended_before(job, self.name):
                    continue
                if jobid.split(job.origin) < our_place:
                    return job.id
        return None

    def _first_id(self, known: list[Record]) -> str:
        """The id under which our first job was first queued."""
        for record in known:
            if record.name == self.name and record.jobs:
                return record.jobs[0].origin
        return self.name

    def finish(self, job_id: str, log: int, returncode: int) -> None:
        """Once the record has the job's end: add that to the log, put it away, and unlock it."""
        archive = self.settings.get("NQFAILDIR" if returncode else "NQDONEDIR")
        removes = not returncode and "remove-log" in self.settings
        _write(log, joblog.status_line(returncode), is_running=False)
        try:
            if removes:
                os.unlink(job_id, dir_fd=self.queue.descriptor)
            elif archive:
                os.makedirs(archive, exist_ok=True)
                if returncode:
                    joblog.claim(archive, job_id)
                _move(job_id, self.queue.descriptor, f"{archive}/{job_id}")
        except OSError as error:
            action = "remove the log" if removes else f"move the log to '{archive}'"
            complain(log, f"cannot {action}: {error.strerror}")
        finally:
            locks.release(log)


def _was_mended_before(job: Job, name: str) -> bool:
    """Whether the failure was forgotten, or queued again no later than the job `name`."""
    if job.is_forgotten:
        return True
    if not job.rerun:
        return False
    return jobid.record_of(job.rerun) <= name


def begin_log(job_id: str, log: int, slot: int) -> dict[str, str]:
    """Show in the log that its job runs. Returns the job's variables."""
    _write(log, b"\n", is_running=True)
    return {"NQSLOT": str(slot), "NQJOBID": job_id}


def end_event(job_id: str, log: int, returncode: int) -> tuple[str, str]:
    """The log must stay locked until this is in the record, or the job would seem lost."""
    return records.event("end", jobid.number_of(job_id), returncode, os.fstat(log).st_size)


def detach(work: "Callable[[int], int]") -> str:
    """Run `work` in a child with a session of its own, and pass it a pipe.

    Returns what it writes there, or "" once it closes the pipe. By then no hang-up can reach it.
    """
    reader, reply = os.pipe()
    if os.fork() == 0:
        os.close(reader)
        os.setsid()
        loop.restore()
        for number in signal.SIGCHLD, signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)  # Even if the submitter ignores them.
        program.end_with(lambda: work(reply))
    os.close(reply)
    with open(reader, "rb", buffering=0) as pipe:
        return os.fsdecode(pipe.read(_LONGEST_REPLY))


def skipped_after(job_id: str) -> exits.Failure:
    return exits.Failure(f"skipped, as the job before did not succeed: {job_id}")


def complain(log: int, message: str) -> None:
    _write(log, f"nq: {messages.printable(message)}\n".encode())


def _write(log: int, data: bytes, is_running: bool | None = None) -> None:
    """Append to a log. C nq's tools take the owner's execute bit for a running job."""
    try:
        if is_running is not None:
            mode = stat.S_IMODE(os.fstat(log).st_mode) & ~stat.S_IXUSR
            os.fchmod(log, mode | stat.S_IXUSR if is_running else mode)
        os.write(log, data)
    except OSError:
        return  # A full disk stops no job, and the record still has its end.


def _move(name: str, directory: int, target: str) -> None:
    """Unlike shutil.move, this shows no partial copy on another file system."""
    try:
        os.rename(name, target, src_dir_fd=directory)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        import shutil

        from runutils.common.state.replacement import Replacement

        log = os.open(name, os.O_RDONLY, dir_fd=directory)
        with open(log, "rb") as source, Replacement(target, 0o666) as new:
            with open(new.descriptor, "wb", closefd=False) as copy:
                shutil.copyfileobj(source, copy)
            new.commit()
        os.unlink(name, dir_fd=directory)


def _close_inherited_logs(queue: Queue, names: list[str]) -> None:
    """Close the log of the job that submitted us, or we might wait for a lock that we hold."""
    for descriptor in filter(os.get_inheritable, descriptors.all_open()):
        if descriptor > 2 and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
            for log in filter(None, map(queue.open, names)):
                is_same = os.path.sameopenfile(descriptor, log)
                os.close(log)
                if is_same:
                    os.close(descriptor)
                    break

"""Where a parked job or supervisor wakes, even after an upgrade. So this must never move."""

import os

from runutils.common import program
from runutils.common.cli import exits
from runutils.common.cli.options import Arguments, Tool
from runutils.common.jobs import jobid
from runutils.common.jobs.queuedir import Queue
from runutils.nq.running import parking, single
from runutils.nq.running.submission import Submission


def resume(arguments: Arguments) -> int:
    if arguments.operands[0] != parking.FORMAT:
        os.write(1, b"\n\n")  # The log's first line may not be ended yet.
        raise exits.Failure("nq was upgraded while this job waited; use nq --rerun")
    role, job_id, (directory, *files) = parking.unpark(arguments.operands)
    queue = Queue(directory)
    if role == "supervisor":
        return single.supervise(queue, job_id, jobid.pid(job_id))
    if role == "runner":
        from runutils.nq.running import runner

        lock, *own = files
        return runner.resume(Submission(queue, job_id, *own), lock)
    submission = Submission(queue, job_id, *files)
    submission.read(submission.file)
    single.wait_for_turn(submission)
    return single.execute(submission)


def wake() -> None:
    program.run(Tool("nq", (), resume))

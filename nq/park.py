"""The entry point of a parked job or supervisor whose wait is over. See flock.py for parking.

Processes parked by earlier releases call `nq.park.wake` by that name, so it must never move.
"""

from common import program
from common.cli.options import Arguments
from common.cli.tool import Tool
from nq import flock
from nq.state import Job, Parked


def resume(arguments: Arguments) -> int:
    parked = Parked.from_arguments(arguments.operands)
    flock.unpark(parked)
    if isinstance(parked.waiter, Job):
        from nq import job

        job.resume(parked.waiter)
    from nq import supervisor

    return supervisor.supervise(parked.waiter)


def wake() -> None:
    program.run(Tool("nq", (), resume))

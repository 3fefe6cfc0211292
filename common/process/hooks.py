"""Running a user's shell command beside the job, such as one that reports a failure."""

from runutils.common.process.child import Child
from runutils.common.process.launch import Command
from runutils.common.system import descriptors
from runutils.common.system.signals import signal


def start_script(script: str, variables: dict[str, str], stdin: int | None = None) -> Child:
    """Its output goes to stderr, so as not to mix with the job's. Its stdin is empty by default."""
    destination = "/dev/null" if descriptors.was_closed(2) else "&2"
    source = " </dev/null" if stdin is None else ""
    words = ["/bin/sh", "-c", f"exec >{destination}{source}; {script}"]
    return Child(Command(words, variables=variables), stdin=stdin)


def run_script(
    script: str, variables: dict[str, str], timeout: float, stdin: int | None = None
) -> int | None:
    """Returns its status, or None if it had to be killed."""
    hook = start_script(script, variables, stdin)
    if not (in_time := hook.wait(timeout)):
        hook.terminate([signal.SIGKILL], 0)
    status = hook.finish().status
    return status if in_time else None

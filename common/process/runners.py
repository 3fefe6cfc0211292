"""Whether a pipe is the log of a CI runner or of a Kubernetes pod.

A runner reads a step's stdout and stderr from two pipes, just as a program does that captures a
command. Only the pipe's origin tells them apart, so we follow it up to the outermost process that
writes to it, and ask whether a runner started that one. A log that is taken for a result only
comes late, but a result that is taken for a log is corrupt. So every doubt makes it a result.
"""

import os
import stat

from runutils.common import suite
from runutils.common.system import proc


def is_log(pid: int, stream: int) -> bool:
    """Whether that stream, of ours or of an ancestor's, goes straight to such a log."""
    pipe = proc.open_file(pid, stream)
    if pipe is None or not stat.S_ISFIFO(pipe.st_mode):
        return False
    if os.environ.get(suite.POD_VARIABLE) and _is_pod_log(pipe):
        return True
    variables = {name.encode() for name in suite.STEP_VARIABLES if os.environ.get(name)}
    if not variables:
        return False
    step = outermost_writer(pid, pipe)
    return _is_step(step, variables) and not _is_read_below(step, pipe, variables)


def has_open(pid: int, stream: int, file: os.stat_result) -> bool:
    """Whether we can see that the process has that file as that stream."""
    found = proc.open_file(pid, stream)
    return found is not None and os.path.samestat(found, file)


def outermost_writer(pid: int, file: os.stat_result) -> int:
    """The furthest ancestor with that file as its stdout or stderr, or else the process itself."""
    outermost = pid
    for ancestor in proc.ancestors(pid):
        if has_open(ancestor, 1, file) or has_open(ancestor, 2, file):
            outermost = ancestor
    return outermost


def _is_pod_log(pipe: os.stat_result) -> bool:
    """A pod with a stdin may be someone's `kubectl run -i ... >dump`."""
    if not (has_open(1, 1, pipe) or has_open(1, 2, pipe)):
        return False
    stdin = proc.open_file(1, 0)
    if stdin is not None and not _is_null(stdin):
        return False
    return not _is_read_below(1, pipe, {suite.POD_VARIABLE.encode()})


def _is_null(file: os.stat_result) -> bool:
    """A container's /dev/null and the one that its runtime opened are two files."""
    return stat.S_ISCHR(file.st_mode) and file.st_rdev == os.stat(os.devnull).st_rdev


def _is_step(pid: int, variables: set[bytes]) -> bool:
    """Whether a runner started that process, and gave it pipes of its own."""
    stderr = proc.open_file(pid, 2)
    if stderr is None or not stat.S_ISFIFO(stderr.st_mode) or _is_tool(pid) or proc.is_fork(pid):
        return False
    if not (parent := proc.parent_of(pid)):
        return True  # The runner is outside our container.
    if has_open(parent, 2, stderr) or _may_be_adopted(pid, parent):
        return False
    environment = proc.initial_environment(parent)
    if environment is None:
        return _is_gitlab_runner(parent)  # Any other user's process may be capturing us.
    # GitLab exports its variables inside a subshell, which so seems never to have had them.
    if b"CI_JOB_ID" in variables and proc.is_fork(parent):
        return False
    return variables.isdisjoint(environment)


def _is_tool(pid: int) -> bool:
    return pid == proc.own_pid() or proc.name_of(pid) in suite.COMMANDS


def _may_be_adopted(pid: int, parent: int) -> bool:
    """An orphan's new parent lacks the variable too, but did not make the pipe."""
    return parent == 1 or proc.session_of(pid) not in (pid, proc.session_of(parent))


def _is_gitlab_runner(pid: int) -> bool:
    """As a service it is root's, and starts each step through su."""
    if proc.name_of(pid) == "su":
        pid = proc.parent_of(pid)
    return proc.name_of(pid) == "gitlab-runner"


def _is_read_below(pid: int, pipe: os.stat_result, variables: set[bytes]) -> bool:
    """Whether a command of the step reads the pipe, as `{ ...; } > >(jq)` redirects the shell."""
    for child in proc.children(pid):
        is_reader = any(os.path.samestat(file, pipe) for file in proc.files_read(child))
        if is_reader and not variables.isdisjoint(proc.initial_environment(child) or variables):
            return True
        if _is_read_below(child, pipe, variables):
            return True
    return False

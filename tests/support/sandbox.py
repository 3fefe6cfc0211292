"""A clean environment for one test, and the hunt for what it left running.

The fixture runner shares this with pytest, so it imports only what is cheap.
"""

import os
import signal
import sys
import time

TOOL_VARIABLES = (
    "LQ_",
    "MEMOIZE_",
    "NQ",
    "ONCE_",
    "PREFIX_",
    "RATELIMIT_",
    "RETRY_",
    "RUNLOG_",
    "RUNUTILS_",
    "SPEW_",
    "SQLOCK_",
    "WATCHDOG_",
)
# With these, the tools would take a test's pipes for the log of the CI that runs the suite.
RUNNER_VARIABLES = ("GITHUB_RUN_ID", "CI_JOB_ID", "BUILD_BUILDID", "KUBERNETES_SERVICE_HOST")
TRACEBACK = "Traceback (most recent call last)"


def new_mark():
    """Name a variable for a test's processes to inherit. Marks can nest."""
    return f"TEST_MARK_{os.urandom(8).hex()}"


def clean_environment(root, mark):
    """Our environment without the tools' settings, and with state under root."""
    env = {
        k: v for k, v in os.environ.items() if not k.startswith(TOOL_VARIABLES + RUNNER_VARIABLES)
    }
    # Installing needs the user's package index and cache, which the new home would hide.
    env.setdefault("PIP_CONFIG_FILE", os.path.expanduser("~/.config/pip/pip.conf"))
    env.setdefault("UV_CACHE_DIR", os.path.expanduser("~/.cache/uv"))
    for variable, name in ("XDG_RUNTIME_DIR", "state"), ("TMPDIR", "tmp"), ("HOME", "home"):
        env[variable] = os.path.join(root, name)
        os.mkdir(env[variable], 0o700)
    env["XDG_STATE_HOME"] = os.path.join(root, "history")
    path = env.get("PATH", os.defpath).split(os.pathsep)
    scripts = os.path.dirname(sys.executable)
    if scripts not in path:
        path.insert(0, scripts)
    return env | {"PATH": os.pathsep.join(path), mark: "1"}


def give_children_default_signals():
    """Undo nohup and `&`: exec keeps a signal ignored, but resets a handler."""
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def read_proc(pid, name):
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def marked_processes(mark):
    """Map pid to command line. A zombie has no environment, so is never listed."""
    pids = filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else [])
    return {
        int(pid): os.fsdecode(read_proc(pid, "cmdline").replace(b"\0", b" ")).strip()
        for pid in pids
        if f"{mark}=".encode() in read_proc(pid, "environ")
    }


def end_leftovers(mark, grace):
    """Allow marked processes grace seconds to end, then kill and describe them."""
    deadline = time.monotonic() + grace
    killed = {}
    while found := marked_processes(mark):
        if time.monotonic() >= deadline:
            killed |= found
            for pid in found:
                try:
                    os.kill(pid, signal.SIGKILL)
                except ProcessLookupError:
                    continue
        time.sleep(0.05)
    return [f"left a process behind: {pid} {line}" for pid, line in killed.items()]

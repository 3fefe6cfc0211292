"""Run one end-to-end case: run_fixture.py tests/fixtures/TOOL/CASE [COMMAND...]

A case is a directory with any of these files:

  description               what the case shows
  args                      the tool's arguments, one a line
  stdin                     its input (default: /dev/null)
  run                       an executable run in place of the tool, which is $BIN
  expected-stdout           the exact output
  expected-stdout-contains  fragments that must appear, one a line
  expected-stderr-contains  the same for stderr
  expected-exit             the status (default: 0; 128+N for signal N)
  needs-linux               why the case is passed over under FIXTURE_IMITATE

A traceback or a process left behind also fails a case. Cases under stack/ give
their whole command line, and must pass with and without RUNUTILS_FUSE=0.

A case under every-GROUP/ runs for each COMMAND named, or else for the whole group
(see support/commands.py). In its files, {tool} and {TOOL} stand for the command's
name, and {plain} for the options with which it runs a command once, unchanged.

With FIXTURE_IMITATE=bsd,nfs the tools run as on those systems (see support/imitation.py).

Many run at once, hence the few imports and the long time limits.
"""

import os
import signal
import sys

# In place of tests/, whose folders have the names of the packages that they test.
sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from tests.support import sandbox  # noqa: E402

CASE_FILES = {
    "args",
    "description",
    "expected-exit",
    "expected-stderr-contains",
    "expected-stdout",
    "expected-stdout-contains",
    "needs-linux",
    "run",
    "stdin",
}
TIME_LIMIT = int(os.environ.get("FIXTURE_TIME_LIMIT") or 300)
GRACE = int(os.environ.get("FIXTURE_GRACE") or 15)
IMITATED = os.environ.get("FIXTURE_IMITATE")


class BadCaseError(Exception):
    """The case cannot be run as written."""


def read(path):
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def lines(text):
    return text.removesuffix("\n").split("\n") if text else []


def load(directory):
    case = {}
    for name in sorted(os.listdir(directory)):
        if name not in CASE_FILES:
            raise BadCaseError(f"unknown file: {name}")
        case[name] = read(f"{directory}/{name}")
        if name.endswith(("-contains", "needs-linux")) and not case[name].strip():
            raise BadCaseError(f"{name} is empty")
    if not case.get("expected-exit", "0").strip().isdecimal():
        raise BadCaseError("expected-exit is not a number")
    return case


def fill_in(case, tool, plain):
    """A shared case, as it would be written for one tool."""
    import shlex

    words = {
        "{tool}": tool,
        "{TOOL}": tool.upper(),
        "{plain}\n": "".join(f"{word}\n" for word in plain),
        "{plain} ": "".join(f"{shlex.quote(word)} " for word in plain),
    }
    for placeholder, replacement in words.items():
        case = {name: text.replace(placeholder, replacement) for name, text in case.items()}
    return case


def save(case, directory):
    os.mkdir(directory)
    for name, text in case.items():
        with open(f"{directory}/{name}", "wb") as file:
            file.write(os.fsencode(text))
    if "run" in case:
        os.chmod(f"{directory}/run", 0o700)
    return directory


def which(program, env):
    for directory in os.get_exec_path(env):
        path = os.path.join(directory, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise BadCaseError(f"not on PATH: {program}")


def imitating_launchers():
    from tests.support import imitation

    try:
        return imitation.launchers(IMITATED.split(","))
    except ValueError as error:
        raise BadCaseError(f"FIXTURE_IMITATE: {error}") from None


def command_line(directory, case, tool, env):
    args = lines(case.get("args", ""))
    if "run" in case:
        return [f"{directory}/run", *args]
    if tool != "stack":
        return [env["BIN"], *args]
    if not args:
        raise BadCaseError("a stack needs args or run")
    return [which(args[0], env), *args[1:]]


def become(argv, env, stdin, root):
    """By hand, as some builds of Python have no posix_spawn that can start a session."""
    create = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    streams = [(stdin, os.O_RDONLY), (f"{root}/stdout", create), (f"{root}/stderr", create)]
    try:
        os.setsid()
        for number, (path, flags) in enumerate(streams):
            os.dup2(os.open(path, flags, 0o600), number)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execve(argv[0], argv, env)
    except OSError as error:
        print(f"cannot run the case: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(255)


def execute(argv, env, stdin, root):
    """Return the status as a shell reports it, or None if time ran out."""
    pid = os.fork()
    if pid == 0:
        become(argv, env, stdin, root)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(pid, signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, TIME_LIMIT)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    time_left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    if not time_left:
        return None
    return 128 - status if status < 0 else status


def mismatches(case, status, output):
    expected_status = int(case.get("expected-exit", 0))
    if status is None:
        yield f"timed out after {TIME_LIMIT}s"
    elif status != expected_status:
        yield f"exit status {status}, expected {expected_status}"
    if case.get("expected-stdout", output["stdout"]) != output["stdout"]:
        yield quote("stdout differs, expected", case["expected-stdout"])
    for stream, text in output.items():
        for fragment in lines(case.get(f"expected-{stream}-contains", "")):
            if fragment not in text:
                yield f"{stream} lacks {fragment!r}"
    if sandbox.TRACEBACK in output["stderr"]:
        yield "a traceback on stderr"


def quote(title, text):
    shown = [f"    {line!r}" for line in text[:4000].splitlines(keepends=True)]
    return "\n".join([f"{title}:", *(shown or ["    (nothing)"])])


def run_once(directory, case, tool, settings, shared=False):
    """Run the case in a fresh directory, and return what went wrong."""
    mark = sandbox.new_mark()
    root = os.path.abspath(f"{os.environ.get('TMPDIR') or '/tmp'}/fixture-{mark}")
    os.mkdir(root, 0o700)
    try:
        env = sandbox.clean_environment(root, mark) | settings
        if IMITATED:
            env["PATH"] = f"{imitating_launchers()}:{env['PATH']}"
        if tool != "stack":
            env["BIN"] = which(tool, env)
        files = directory
        if shared:
            files = save(case, f"{root}/case")
            env["SQLOCK_URL"] = f"file://{root}/locks"  # its default is a real MySQL server
        os.mkdir(f"{root}/work")
        os.chdir(f"{root}/work")
        stdin = f"{files}/stdin" if "stdin" in case else os.devnull
        status = execute(command_line(files, case, tool, env), env, stdin, root)
        leftovers = sandbox.end_leftovers(mark, 0 if status is None else GRACE)
        output = {name: read(f"{root}/{name}") for name in ("stdout", "stderr")}
    except KeyboardInterrupt:
        sandbox.end_leftovers(mark, 0)
        raise
    finally:
        os.chdir(directory)
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", root)
    problems = [*mismatches(case, status, output), *leftovers]
    if not problems:
        return []
    return [
        *lines(case.get("description", "")),
        *(f"with {name}={value}" for name, value in settings.items()),
        *([f"imitating {IMITATED}"] if IMITATED else []),
        *problems,
        *(quote(name, text) for name, text in output.items()),
    ]


def check_group(directory, case, group, tools):
    from tests.support.commands import GROUPS, plain_options

    if not GROUPS.get(group):
        raise BadCaseError(f"no commands in the group: {group}")
    problems = []
    for tool in tools or GROUPS[group]:
        own_case = fill_in(case, tool, plain_options(tool))
        if found := run_once(directory, own_case, tool, {}, shared=True):
            problems += [f"for {tool}:", *found]
    return problems


def check(directory, tools):
    case = load(directory)
    if IMITATED and "needs-linux" in case:
        return []
    tool = os.path.basename(os.path.dirname(directory))
    if tool.startswith("every-"):
        return check_group(directory, case, tool, tools)
    if tools:
        raise BadCaseError("only a case under every-GROUP/ takes the names of commands")
    problems = run_once(directory, case, tool, {})
    if tool == "stack" and not problems:
        return run_once(directory, case, tool, {"RUNUTILS_FUSE": "0"})
    return problems


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sandbox.give_children_default_signals()
    try:
        problems = check(os.path.abspath(sys.argv[1]), sys.argv[2:])
    except (BadCaseError, OSError) as error:
        problems = [str(error)]
    if problems:
        # One write, so that the reports of parallel runners stay apart.
        sys.stderr.write("\n  ".join([f"FAIL {sys.argv[1]}", *problems]) + "\n")
        sys.exit(1)


if __name__ == "__main__":
    main()

"""Facts about one process: its name, its ancestors, and what it was started with.

Every run loads this module. `processes` has the table of all processes, which most never need.
"""

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# The position in `stat_fields` of the address at which the command line is stored.
_ARGUMENTS_ADDRESS = 45
# Those of the session and of the kernel's flags, and the flag PF_FORKNOEXEC.
_SESSION, _FLAGS, _FORKED_WITHOUT_EXEC = 3, 6, 0x40


def read(pid: int | str, name: str) -> bytes:
    """One of Linux's files about a process, or nothing."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def is_mounted() -> bool:
    """Whether this system has Linux's /proc."""
    return os.path.exists("/proc/self/stat")


def stat_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name: the state, the parent, and so on."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).rpartition(b")")[2].split()
        finally:
            os.close(descriptor)
    except OSError:
        return []


def parent_of(pid: int) -> int:
    """The parent of a process, even of a zombie; 0 if it is gone or out of sight."""
    if fields := stat_fields(pid):
        return int(fields[1])
    return 0 if is_mounted() else _parent_by_ps(pid)


def _parent_by_ps(pid: int) -> int:
    import subprocess

    answer = subprocess.run(["ps", "-o", "ppid=", "-p", str(pid)], capture_output=True, check=False)
    return int(answer.stdout.strip() or 0)


def ancestors(pid: int) -> "Iterator[int]":
    """The parent of a process, that one's parent, and so on. Without /proc, each costs a ps."""
    seen = {0}
    while (pid := parent_of(pid)) not in seen:
        seen.add(pid)
        yield pid


def visible_ancestors() -> list[int]:
    """Those of our own ancestors that /proc lets us look into. Without /proc there are none."""
    found: list[int] = []
    pid = os.getppid()
    while pid and pid not in found and (fields := stat_fields(pid)):
        found.append(pid)
        pid = int(fields[1])
    return found


def descriptor_path(pid: int, descriptor: int) -> str:
    """The path that leads to an open file of one of the `visible_ancestors`."""
    return f"/proc/{pid}/fd/{descriptor}"


def own_pid() -> int:
    """Ours as /proc counts, which may be that of an outer pid namespace. Without /proc it is 0."""
    try:
        return int(os.readlink("/proc/self"))
    except OSError:
        return 0


def open_file(pid: int, descriptor: int) -> os.stat_result | None:
    """What a process has at that descriptor, or None if it is closed or out of sight."""
    try:
        return os.stat(descriptor_path(pid, descriptor))
    except OSError:
        return None


def is_terminal(pid: int, descriptor: int) -> bool:
    try:
        path = os.readlink(descriptor_path(pid, descriptor))
    except OSError:
        return False
    return path.startswith(("/dev/pts/", "/dev/tty", "/dev/console"))


def files_read(pid: int) -> "Iterator[os.stat_result]":
    """The files that a process has open for reading."""
    for number in _numbers_in(f"/proc/{pid}/fd"):
        path = descriptor_path(pid, number)
        try:
            if os.lstat(path).st_mode & stat.S_IRUSR:  # The link's mode is the descriptor's.
                yield os.stat(path)
        except OSError:
            continue


def _numbers_in(directory: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(directory)]
    except OSError:
        return []


def children(pid: int) -> list[int]:
    """Those that its main thread started."""
    return [int(word) for word in read(pid, f"task/{pid}/children").split()]


def session_of(pid: int) -> int | None:
    fields = stat_fields(pid)
    return int(fields[_SESSION]) if fields else None


def is_fork(pid: int) -> bool:
    """Whether a process still runs its parent's program, as a subshell does."""
    fields = stat_fields(pid)
    return bool(fields and int(fields[_FLAGS]) & _FORKED_WITHOUT_EXEC)


def name_of(pid: int) -> str:
    """The name that top shows, or "" if it is unknown."""
    return os.fsdecode(read(pid, "comm")).removesuffix("\n")


def rename(name: str) -> None:
    """Set the name that top shows for us, and that pkill matches. POSIX has no way."""
    try:
        descriptor = os.open("/proc/self/comm", os.O_WRONLY)
        try:
            os.write(descriptor, os.fsencode(name))
        finally:
            os.close(descriptor)
    except OSError:
        return


def initial_environment(pid: int | str = "self") -> dict[bytes, bytes] | None:
    """The variables that a process was started with, or None if we cannot see them."""
    try:
        with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        return None
    return {name: value for name, equals, value in reversed(entries) if equals}


def command_line(pid: int | str = "self") -> list[str]:
    """The words that ps shows. There are none without /proc, or during an exec."""
    return os.fsdecode(read(pid, "cmdline")).split("\0")[:-1]


def overwrite_command_line(words: list[str]) -> None:
    """Have ps show these words for ours, each cut or padded to the length of the one it replaces.

    POSIX has no way.
    """
    sizes = [len(os.fsencode(word)) for word in command_line()]
    fitted = [os.fsencode(new)[:size].ljust(size) for new, size in zip(words, sizes, strict=True)]
    try:
        if address := int(stat_fields("self")[_ARGUMENTS_ADDRESS]):
            with open("/proc/self/mem", "r+b") as memory:
                memory.seek(address)
                memory.write(b"\0".join(fitted))
    except (OSError, IndexError):
        return

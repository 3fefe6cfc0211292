"""Makes the tools run as they would on another system, by changing their interpreter as it starts.

  bsd    Linux's extras are gone: whatever macOS or FreeBSD lacks, going by their manuals
  nfs    flock and fcntl locks exclude each other, as on NFS, macOS and the BSDs
  full   no thread can start while the working directory has a file named `full`

They can be combined. This shows that a tool does without those features, and no more: the kernel
is still Linux, and other programs, such as ps, are the real ones. Only flock(1) is replaced.

`launchers` makes a small virtual environment, whose .pth file adds the real one's packages and
calls `begin`. So the environment variables stay as they were, and only our tools are affected.
"""

import _signal
import _socket
import _thread
import builtins
import errno
import fcntl
import io
import os
import select
import stat
import sys

MISSING_FROM_BSD = [
    (os, ["waitid", "pidfd_open", "sched_getaffinity"]),
    (os, ["splice", "copy_file_range", "fdatasync", "pipe2", "eventfd", "memfd_create"]),
    (os, ["getxattr", "listxattr", "removexattr", "setxattr", "O_PATH", "O_TMPFILE"]),
    (fcntl, ["F_GETPIPE_SZ", "F_SETPIPE_SZ", "F_SETSIG"]),
    (fcntl, ["F_NOTIFY", "DN_ATTRIB", "DN_CREATE", "DN_MODIFY", "DN_MULTISHOT"]),
    (select, ["epoll", "EPOLLIN", "EPOLLRDHUP", "POLLRDHUP"]),
    (_signal, ["pidfd_send_signal", "sigtimedwait", "sigwaitinfo"]),
    (_socket, ["AF_NETLINK", "SO_PEERCRED"]),
]
# The real flock(1) would not see the locks of nfs. This one knows only `flock FILE COMMAND...`.
FLOCK = """import fcntl, os, sys
if sys.argv[1].startswith("-"):
    sys.exit("flock: the imitation has no options")
file = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT, 0o666)
fcntl.flock(file, fcntl.LOCK_EX)
os.set_inheritable(file, True)
sys.exit(os.spawnvp(os.P_WAIT, sys.argv[2], sys.argv[2:]))
"""
_has_begun = False


def intercept(module, names, replacement):
    """Send calls of those functions to replacement, with the original as its first argument."""

    def stand_in_for(original):
        return lambda *arguments, **options: replacement(original, *arguments, **options)

    for name in names:
        if hasattr(module, name):
            setattr(module, name, stand_in_for(getattr(module, name)))


def hide_proc(original, *arguments, **options):
    path = arguments[0] if arguments else None
    if isinstance(path, str | bytes | os.PathLike) and f"{os.fsdecode(path)}/".startswith("/proc/"):
        return original(f"/nonexistent{os.fsdecode(path)}", *arguments[1:], **options)
    return original(*arguments, **options)


def refuse_pipes(original, target, *arguments, **options):
    """A pipe has no mode, owner or times that could be set."""
    if isinstance(target, int) and stat.S_ISFIFO(os.fstat(target).st_mode):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return original(target, *arguments, **options)


class BsdPoll:
    """Unlike Linux's, it reports no hang-up or error on a descriptor with no event asked for."""

    def __init__(self, make_poll):
        self.make_poll = make_poll
        self.masks = {}

    def register(self, file, mask=select.POLLIN | select.POLLPRI | select.POLLOUT):
        self.masks[file] = mask

    def modify(self, file, mask):
        self.masks[file] = mask

    def unregister(self, file):
        self.masks.pop(file)

    def poll(self, timeout=None):
        watched = self.make_poll()
        for file in filter(self.masks.get, list(self.masks)):
            watched.register(file, self.masks[file])
        return watched.poll(timeout)


def become_bsd():
    import sysconfig

    sysconfig.get_config_vars()  # Loads a module that is named after the real platform.
    sys.platform = "freebsd14"
    for module, names in MISSING_FROM_BSD:
        for name in names:
            if hasattr(module, name):
                delattr(module, name)
    for module in builtins, io, os:
        intercept(module, ["open"], hide_proc)
    intercept(os, ["access", "listdir", "lstat", "readlink", "scandir", "stat", "utime"], hide_proc)
    intercept(os, ["chmod", "chown", "fchmod", "fchown", "utime"], refuse_pipes)
    make_poll = select.poll
    select.poll = staticmethod(lambda: BsdPoll(make_poll))  # selectors stores it in a class.


def lock_as_nfs(flock, file, operation):
    """Lock every byte, in the name of the open file, which is what Linux's NFS client does."""
    import struct

    if not stat.S_ISREG(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode):
        flock(file, operation)
        return
    kinds = {
        fcntl.LOCK_SH: fcntl.F_RDLCK,
        fcntl.LOCK_EX: fcntl.F_WRLCK,
        fcntl.LOCK_UN: fcntl.F_UNLCK,
    }
    whole_file = struct.pack("h", kinds[operation & ~fcntl.LOCK_NB]).ljust(32, b"\0")
    may_wait = not operation & fcntl.LOCK_NB
    fcntl.fcntl(file, fcntl.F_OFD_SETLKW if may_wait else fcntl.F_OFD_SETLK, whole_file)


def become_nfs():
    intercept(fcntl, ["flock"], lock_as_nfs)


def start_unless_full(start, *arguments, **options):
    if os.path.exists("full"):
        raise RuntimeError("can't start new thread")
    return start(*arguments, **options)


def become_full():
    intercept(_thread, ["start_new_thread", "start_joinable_thread"], start_unless_full)


SYSTEMS = {"bsd": become_bsd, "nfs": become_nfs, "full": become_full}


def exec_with_site(execve, path, words, environment):
    """nq wakes a parked job with `python -S`, which would leave our .pth file unread."""
    if sys.executable in words and "-S" in words[words.index(sys.executable) :]:
        words = list(words)
        del words[words.index("-S", words.index(sys.executable))]
    execve(path, words, environment)


def begin(systems):
    """Change this interpreter. Python may read a .pth file twice."""
    global _has_begun
    if _has_begun:
        return
    _has_begun = True
    intercept(os, ["execve"], exec_with_site)
    for system in systems:
        SYSTEMS[system]()


def launchers(systems, environment=sys.prefix):
    """A directory for PATH, with the tools of that virtual environment as on those systems.

    It is made once, inside that environment. Its `../bin/python` imitates them too.
    """
    systems = sorted(set(systems))
    if not systems or not SYSTEMS.keys() >= set(systems):
        raise ValueError(f"can imitate {', '.join(SYSTEMS)}, not '{','.join(systems)}'")
    edition = int(os.stat(__file__).st_mtime)  # An edit here may change what is built.
    home = f"{environment}/imitations/{edition}/{'-'.join(systems)}"
    if not os.path.isdir(home):
        _build(systems, environment, home)
    return f"{home}/tools"


def _build(systems, environment, home):
    """Many runners may come here at once. Each makes a draft, and the first to rename it wins."""
    import shutil
    from pathlib import Path

    from runutils.common import suite

    real, draft = Path(environment), Path(f"{home}.{os.getpid()}")
    real_site = next(real.glob("lib/python3.*/site-packages"))
    site = draft / real_site.relative_to(real)
    for directory in site, draft / "bin", draft / "tools":
        directory.mkdir(parents=True)
    shutil.copy(real / "pyvenv.cfg", draft)
    (draft / "bin/python").symlink_to((real / "bin/python").resolve())
    (site / "imitation.py").symlink_to(Path(__file__).resolve())
    (site / "imitation.pth").write_text(
        f"import site; site.addsitedir({str(real_site)!r})\n"
        f"import imitation; imitation.begin({systems!r})\n"
    )
    for name in suite.COMMANDS:
        if (real / "bin" / name).exists():
            body = (real / "bin" / name).read_text().partition("\n")[2]
            (draft / "tools" / name).write_text(f"#!{home}/bin/python\n{body}")
            (draft / "tools" / name).chmod(0o755)
    if "nfs" in systems:
        (draft / "tools/flock").write_text(f"#!{home}/bin/python\n{FLOCK}")
        (draft / "tools/flock").chmod(0o755)
    try:
        draft.rename(home)
    except OSError:
        shutil.rmtree(draft)

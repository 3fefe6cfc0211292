"""How the wrappers of a stack talk to each other.

In `runlog watchdog retry CMD`, each wrapper must know something that only another can tell it:

    what                                        from     to                 written in
    whether a pipe is a log or a result         outer    inner              a note
    that held output is progress                inner    watchdog           a note
    that a pipe's last writer has been awaited  inner    outer              a note
    each start, skip, timeout and so on         inner    runlog, spew -o    the reports

A *note* describes one pipe that a wrapper gives its command in place of stdout or stderr. The
*reports* are one file, to which each wrapper appends a line for each event. Both are files with
no name, so nothing is left of them once the wrappers are gone, however they end.

The command's environment must stay the caller's, so no variable can say where these files are.
A wrapper keeps them at descriptor 237 and the numbers after it, and knows them by their first
word. A wrapper further in comes by them in one of three ways:

1. On one command line it inherits them. A command gets these descriptors only if one of its words
   is the name of a tool, as in `retry ...` and `nice retry ...`. This needs only POSIX.
2. A script inherits nothing. A wrapper that it starts opens the files of its nearest ancestor that
   has any, through /proc. It takes the notes, but it does not join the reports, as a step of a
   script is not the job. Only a gate reports from there, to say that it did not run its command.
3. sudo closes descriptors, and hides its caller's /proc. So a note is also copied to the pipe
   itself, where Linux allows that: the kind is in its mode bits, and progress is its mtime.
"""

import fcntl
import os
import stat
import sys
import time

from runutils.common import suite
from runutils.common.cli import messages
from runutils.common.system import descriptors, proc

# The kinds of stream. A log is for people to read. A result is for a program, so it must be exact.
# KEPT is a result that is stored, and it stays one whatever wraps the command further in.
# Each value is also the bit that stands for the kind in a pipe's mode.
RESULT, LOG, KEPT = 0, stat.S_IXUSR, stat.S_IXGRP
# Two more bits of that mode: the pipe is a wrapper's, and its last writer has been awaited.
_OURS, _AWAITED = stat.S_ISVTX, stat.S_IXOTH

# The first word of each file, which is also the name that /proc shows for it.
_REPORTS, _NOTE = "runutils-reports", "runutils-note"
# A note is a line of text. These are the offsets of the two fields that inner wrappers fill in.
_PROGRESS_AT, _AWAITED_AT = 128, 136
_PROGRESS_INTERVAL = 0.05

# The notes of the wrappers around us.
_outer_notes: "list[_Note]" = []
# The reports, if a wrapper around us reads them, or we do.
_reports: int | None = None
# The pid that our reports carry. A fork reports its own start in the name of its parent.
_reporter = 0
_joins_reports = False
_progress_shown_at = 0.0


def _first_descriptor() -> int:
    """That of the reports, which the notes follow. A low limit on open files moves them down."""
    limit = os.sysconf("SC_OPEN_MAX")
    return max(limit - 16, 3) if 0 < limit < 253 else 237


def _keep(opened: int, at_least: int) -> int:
    """Move a file to where other wrappers look for it."""
    try:
        moved = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, at_least)
    except OSError:
        return opened  # No number is free there.
    os.close(opened)
    return moved


def _first_line(descriptor: int) -> list[str]:
    """The words that begin a file with no name, or none if this is anything else."""
    try:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size:
            return os.fsdecode(os.pread(descriptor, 100, 0)).partition("\n")[0].split()
    except OSError:
        pass
    return []


# Finding the wrappers around us


def join(reports: bool) -> None:
    """Take up the files of the wrappers around us. A wrapper calls this once, as it starts.

    One that runs many commands is itself the job, and so does not join the `reports`.
    """
    global _joins_reports
    leave()
    _joins_reports = reports
    if not _take_inherited():
        first = _first_descriptor()
        for distance, pid in enumerate(proc.visible_ancestors()):
            if _take_from_ancestor(pid, first, is_parent=distance == 0):
                return


def leave() -> None:
    """Forget those files, in a fork that has closed them."""
    global _reports
    _reports = None
    _outer_notes.clear()


def close_inherited() -> None:
    """For a tool that is no wrapper: keep the jobs that it starts out of the stack."""
    for descriptor, _ in _inherited():
        os.close(descriptor)


def _inherited() -> list[tuple[int, list[str]]]:
    """Each file of the stack that we were given, with the words of its first line."""
    first = last = _first_descriptor()
    while os.path.exists(last + 1):
        last += 1
    files = [(descriptor, _first_line(descriptor)) for descriptor in range(first, last + 1)]
    return [
        (descriptor, words) for descriptor, words in files if words[:1] in ([_REPORTS], [_NOTE])
    ]


def _take_inherited() -> bool:
    files = _inherited()
    for descriptor, words in files:
        os.set_inheritable(descriptor, False)
        if words[0] == _NOTE:
            _outer_notes.append(_Note(descriptor, words))
        else:
            _join_reports(descriptor, _is_listed(descriptor))
    return bool(files)


def _take_from_ancestor(pid: int, first: int, is_parent: bool) -> bool:
    """Returns whether that process has any of the files, from descriptor `first` on."""
    if (reports := _open_in(pid, first, _REPORTS, os.O_APPEND)) is not None:
        # We are the job itself if the command line names us, or if a script has exec'd us.
        if (is_listed := _is_listed(reports)) or is_parent:
            _join_reports(_keep(reports, first), is_listed)
        else:
            os.close(reports)
    number = first + 1
    while (note := _open_in(pid, number, _NOTE)) is not None:
        note = _keep(note, first + 1)
        _outer_notes.append(_Note(note, _first_line(note)))
        number += 1
    return reports is not None or bool(_outer_notes)


def _open_in(pid: int, descriptor: int, name: str, flags: int = 0) -> int | None:
    """Open an ancestor's file, if it has one of that name at that descriptor."""
    path = proc.descriptor_path(pid, descriptor)
    try:
        if name not in os.readlink(path):
            return None
        opened = os.open(path, os.O_RDWR | flags)
    except OSError:
        return None
    if _first_line(opened)[:1] == [name]:
        return opened
    os.close(opened)  # The ancestor has just put another file at that number.
    return None


def may_be_wrapper(words: list[str]) -> bool:
    """Whether a command may turn out to be one of our tools, as `nice once -s CMD` does."""
    return any(word.rpartition("/")[2] in suite.COMMANDS for word in words)


def shared_descriptors() -> list[int]:
    """What such a command inherits, besides the notes on its own pipes."""
    shared = [note.descriptor for note in _outer_notes]
    return shared if _reports is None else [_reports, *shared]


# Notes: logs and results, and progress


class _Note:
    def __init__(self, descriptor: int, words: list[str]) -> None:
        self.descriptor = descriptor
        # `stream` is the one that the pipe stands in for: 1 or 2.
        self.stream, self.kind, self._device, self._inode = map(int, words[1:])

    def describes(self, stream: int) -> bool:
        """Whether that stream of ours is this very pipe, which a script may have redirected."""
        status = os.fstat(stream)
        return (status.st_dev, status.st_ino) == (self._device, self._inode)

    def fill_in(self, offset: int, value: bytes) -> None:
        try:
            os.pwrite(self.descriptor, value, offset)
        except OSError:
            return


class StandIn:
    """A pipe or pseudo-terminal that our command gets in place of one of our own streams."""

    def __init__(
        self, writer: int, our_end: int, stream: int, kind: int | None, has_note: bool
    ) -> None:
        """`writer` is the command's end. Without a `kind`, it is of our own stream's kind."""
        kind = kind_of(stream) if kind is None else kind
        status = os.fstat(writer)
        self.note = None
        if has_note:
            text = f"{_NOTE} {stream} {kind} {status.st_dev} {status.st_ino}\n"
            self.note = descriptors.open_in_memory(_NOTE, text.encode())
        if self.note is not None:
            self.note = _keep(self.note, _first_descriptor() + 1)
        _mark(writer, status, stream, kind)
        # Where to see the mode and mtime of the command's end. The ends of a pipe share them.
        self._inode = our_end if stat.S_ISFIFO(status.st_mode) else os.ttyname(writer)

    def _field(self, offset: int, size: int) -> bytes:
        return b"" if self.note is None else os.pread(self.note, size, offset)

    def progress_at(self) -> float:
        """When a wrapper inside last called `show_progress`, by the wall clock."""
        noted = int.from_bytes(self._field(_PROGRESS_AT, 8)) / 1e9
        try:
            return max(noted, os.stat(self._inode).st_mtime)
        except OSError:
            return noted  # The stream has ended.

    def was_awaited(self) -> bool:
        """Whether a wrapper inside has called `show_awaited`."""
        return self._field(_AWAITED_AT, 1) == b"1" or _is_marked(self._inode, _AWAITED)

    def close(self) -> None:
        if self.note is not None:
            os.close(self.note)
            self.note = None


def _mark(writer: int, status: os.stat_result, stream: int, kind: int) -> None:
    """Put the kind in the pipe's mode, and open the pipe to the same users as our own stream."""
    own = os.fstat(stream)
    if stat.S_ISFIFO(status.st_mode):
        # Only a process that has it can name a pipe. Writing also lets it show progress.
        access = 0o622 | own.st_mode & 0o044
    elif _is_marked(stream):
        access = 0o600
    else:
        access = 0o600 | own.st_mode & 0o022
    try:
        os.fchmod(writer, access | _OURS | kind)
        if (status.st_uid, status.st_gid) != (own.st_uid, own.st_gid):
            os.fchown(writer, own.st_uid if os.geteuid() == 0 else -1, own.st_gid)
    except OSError:
        return  # We are not in that group, or this system's pipes have no mode.


def _is_marked(stream: int | str, bit: int = _OURS) -> bool:
    """Whether that is a wrapper's pipe or pseudo-terminal, with that bit in its mode."""
    try:
        mode = os.stat(stream).st_mode
    except OSError:
        return False
    return (stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)) and bool(mode & _OURS and mode & bit)


def _in_ancestors(stream: int) -> list[str]:
    return [proc.descriptor_path(pid, stream) for pid in proc.visible_ancestors()]


def kind_given(stream: int) -> int | None:
    """The kind that a wrapper has given to our stream, or None if that is no wrapper's pipe."""
    for note in _outer_notes:
        if note.describes(stream):
            return note.kind
    return kind_marked(stream)


def kind_marked(stream: int | str) -> int | None:
    """The same by the pipe's mode alone, which also shows for another process's stream."""
    try:
        return os.stat(stream).st_mode & (LOG | KEPT) if _is_marked(stream) else None
    except OSError:
        return None  # That process has just ended.


def kind_of(stream: int) -> int:
    """What one of our streams is. The first of these that applies decides:

    1. A stdout that a wrapper stores is KEPT.
    2. Stderr is a LOG, and so is a stdout that goes to the same place.
    3. A wrapper's pipe is what that wrapper says.
    4. A terminal is a LOG, and so is /dev/null.
    5. So is the pipe that a CI runner or Kubernetes keeps as its log.
    6. Anything else is a RESULT.
    """
    given = kind_given(stream)
    if stream == 1 and given == KEPT:
        return KEPT
    if stream == 2 or os.path.sameopenfile(stream, 2):
        return LOG
    if given is not None:
        return given
    is_null = os.path.samestat(os.fstat(stream), os.stat(os.devnull))
    return LOG if is_null or os.isatty(stream) or _is_runner_log(stream) else RESULT


def _is_runner_log(stream: int) -> bool:
    if not any(name in os.environ for name in (*suite.STEP_VARIABLES, suite.POD_VARIABLE)):
        return False
    from runutils.common.process import runners

    return runners.is_log(proc.own_pid(), stream)


def is_log(stream: int) -> bool:
    return kind_of(stream) == LOG


def is_stdout_kept() -> bool:
    """Whether a wrapper around us stores what we print, perhaps after a script's pipeline."""
    kind = kind_of(1)
    if kind != RESULT:
        return kind == KEPT
    is_noted = any(note.kind == KEPT for note in _outer_notes)
    return is_noted or any(_is_marked(path, KEPT) for path in _in_ancestors(1))


def show_progress(stream: int) -> None:
    """Output for that stream has come, and we hold it. Tell any watchdog that this is no stall."""
    global _progress_shown_at
    for note in _outer_notes:
        if note.stream == stream or note.describes(stream):
            note.fill_in(_PROGRESS_AT, time.time_ns().to_bytes(8))
    pipes: list[int | str] = [stream]
    if time.monotonic() - _progress_shown_at > _PROGRESS_INTERVAL:
        if _progress_shown_at:  # Most runs are over too soon to need this search.
            pipes += _in_ancestors(stream)
        _progress_shown_at = time.monotonic()
    for pipe in filter(_is_marked, pipes):
        try:
            os.utime(pipe)
        except OSError:
            continue


def show_awaited(stream: int) -> None:
    """We have waited in vain for the stream's last writer, so no wrapper around us need wait."""
    for note in _outer_notes:
        if note.describes(stream):
            note.fill_in(_AWAITED_AT, b"1")
    try:
        if _is_marked(stream):
            os.fchmod(stream, stat.S_IMODE(os.fstat(stream).st_mode) | _AWAITED)
    except OSError:
        return  # It is another user's.


# Reports: what each wrapper did
#
# A report is a line `PID TIME TOOL EVENT [DETAIL...]`. These are the events:
#
#   read COMMAND_LINE        a wrapper begins to read the reports; nested readers share the file
#   start PID job|unsure     that process is about to exec the command, which may be a wrapper
#   join listed|unlisted     a wrapper has started, and a reader's command line has its words or not
#   turned-away PID          a gate somewhere below that process did not run its command
#   ok                       retry has taken a failure's status for a success
#   any other word           an outcome, such as `skipped`, `cached` or `stalled`


def _own_command_line() -> str:
    """Ours, in a form that ends the same as that of any wrapper around us."""
    return ascii([os.path.basename(sys.argv[0]), *sys.argv[1:]])[2:]


def _read_from(descriptor: int, offset: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, offset).decode()


def _is_listed(reports: int) -> bool:
    return f"{_own_command_line()}\n" in _read_from(reports, 0)


def _join_reports(descriptor: int, is_listed: bool) -> None:
    global _reports, _reporter
    if not _joins_reports:
        os.close(descriptor)
        return
    _reports, _reporter = descriptor, os.getpid()
    report("join listed" if is_listed else "join unlisted")


def _append(reports: int, event: str) -> None:
    try:
        os.write(reports, f"{_reporter} {time.monotonic()} {messages.tool()} {event}\n".encode())
    except OSError:
        return


def is_recorded() -> bool:
    """Whether any wrapper reads our reports."""
    return _reports is not None


def report(event: str) -> None:
    if _reports is not None:
        _append(_reports, event)


def report_start(is_unsure: bool) -> None:
    """Call it in the command's own process, just before exec."""
    report(f"start {os.getpid()} {'unsure' if is_unsure else 'job'}")


def report_turned_away(outcome: str) -> None:
    """A gate does not run its command. Readers beyond a script hear of that too."""
    report(outcome)
    for pid in proc.visible_ancestors():
        if (reports := _open_in(pid, _first_descriptor(), _REPORTS, os.O_APPEND)) is not None:
            _append(reports, f"turned-away {pid}")
            os.close(reports)


def begin_reading() -> int:
    """Become a reader, as `reports.Reports` does. Returns the offset of what is reported next."""
    global _reports, _reporter
    if _reports is None:
        opened = descriptors.open_in_memory(_REPORTS, f"{_REPORTS}\n".encode())
        if opened is not None:
            fcntl.fcntl(opened, fcntl.F_SETFL, os.O_APPEND)
            _reports, _reporter = _keep(opened, _first_descriptor()), os.getpid()
    offset = 0 if _reports is None else os.fstat(_reports).st_size
    report(f"read {_own_command_line()}")
    return offset


def reports_from(offset: int) -> list[str]:
    """The whole lines that have been reported since then."""
    return [] if _reports is None else _read_from(_reports, offset).split("\n")[:-1]

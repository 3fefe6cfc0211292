"""What a tool says: lines on stderr, and events to the wrapper that records the run."""

import os
import time

_tool = "runutils"
_verbose = False
# A fault that has been said, and that the tool goes on despite.
deferred = ""
# The file that events go to, if a wrapper records this run; see `process.reports`.
_report_file: int | None = None
# The pid that events carry. A fork reports its own start in the name of its parent.
_reporter = 0


def speak_as(tool: str, verbose: bool = False) -> None:
    """Set the name that begins our messages, and whether `log` prints."""
    global _tool, _verbose, deferred
    _tool, _verbose, deferred = tool, verbose, ""


def is_verbose() -> bool:
    return _verbose


def printable(text: str) -> str:
    """Mask passwords, and spell out whatever would break the line or steer a terminal."""
    if "://" in text:
        from runutils.common.cli import secrets

        text = secrets.masked(text)
    if text.isprintable():
        return text
    text = os.fsencode(text).decode(errors="backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def line(message: str) -> bytes:
    return f"{_tool}: {printable(message)}\n".encode()


def say(message: str) -> None:
    try:
        os.write(2, line(message))
    except OSError:
        return  # There is nowhere left to complain.


def defer(fault: str) -> None:
    """Say the first such fault now; `exits.final` then turns a success into a failure."""
    global deferred
    if not deferred:
        deferred = fault
        say(fault)


def log(message: str) -> None:
    if _verbose:
        say(message)


def report_to(descriptor: int | None) -> None:
    global _report_file, _reporter
    _report_file, _reporter = descriptor, os.getpid()


def report_file() -> int | None:
    return _report_file


def report(event: str) -> None:
    if _report_file is not None:
        try:
            os.write(_report_file, f"{_reporter} {time.monotonic()} {_tool} {event}\n".encode())
        except OSError:
            return

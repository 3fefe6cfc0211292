"""What a tool says on stderr."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    class Outbox(Protocol):
        """Takes our lines in place of stderr."""

        def send(self, lines: bytes) -> None: ...
        def flush(self) -> None: ...


_tool = "runutils"
_verbose = False
# A fault that has been said, and that the tool goes on despite.
deferred = ""
_outbox: "Outbox | None" = None


def speak_as(tool: str, verbose: bool = False) -> None:
    """Set the name that begins our messages, and whether `log` prints."""
    global _tool, _verbose, deferred
    _tool, _verbose, deferred = tool, verbose, ""


def tool() -> str:
    return _tool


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


def write_through(outbox: "Outbox | None") -> None:
    """Give our lines to that outbox from now on, or with None write them directly again."""
    global _outbox
    _outbox = outbox


def write(lines: bytes) -> None:
    if _outbox:
        _outbox.send(lines)
    else:
        write_directly(lines)


def flush() -> None:
    """Before we exit, wait until our lines are written."""
    if _outbox:
        _outbox.flush()


def write_directly(lines: bytes) -> None:
    try:
        while lines:
            lines = lines[os.write(2, lines) :]
    except OSError:
        return  # There is nowhere left to complain.


def say(message: str) -> None:
    write(line(message))


def defer(fault: str) -> None:
    """Say the first such fault now; `exits.final` then turns a success into a failure."""
    global deferred
    if not deferred:
        deferred = fault
        say(fault)


def log(message: str) -> None:
    if _verbose:
        say(message)

"""Exit statuses, and the exceptions that end a tool."""

import os

from runutils.common.cli import messages

TIMED_OUT = 124
FAILED = 125
CANNOT_RUN = 126
NOT_FOUND = 127
SIGNALLED = 128


class Failure(Exception):
    """Ends the tool with one line on stderr."""

    def __init__(self, message: str, status: int = FAILED) -> None:
        super().__init__(message)
        self.status = status


class Interrupted(BaseException):
    """Ends the tool by this signal, once it has cleaned up."""

    def __init__(self, number: int) -> None:
        self.number = number


def explain(error: BaseException) -> str:
    if isinstance(error, Failure):
        return str(error)
    if isinstance(error, OSError):
        operand = f": '{os.fsdecode(error.filename)}'" if isinstance(error.filename, str) else ""
        return f"{error.strerror or error}{operand}"
    return f"unexpected {type(error).__name__}: {error}"


def cannot(action: str, operand: str, error: OSError) -> Failure:
    return Failure(f"cannot {action}: {error.strerror}: '{operand}'")


class TryingTo:
    """Inside `with`, an OSError becomes the Failure that `cannot` makes of it."""

    def __init__(self, action: str, operand: str) -> None:
        self._action, self._operand = action, operand

    def __enter__(self) -> None:
        return

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, OSError):
            raise cannot(self._action, self._operand, error) from None


def system_cause(error: BaseException | None) -> BaseException | None:
    """The exception behind any Failures, such as the OSError that `cannot` has put into words."""
    while isinstance(error, Failure):
        error = error.__context__
    return error


def status_of(returncode: int) -> int:
    """The status that a shell would report: 128+N for -N, which is death by signal N."""
    return SIGNALLED - returncode if returncode < 0 else returncode


def final(status: int) -> int:
    """The status to exit with: after a deferred fault, no success."""
    return FAILED if messages.deferred and not status else status

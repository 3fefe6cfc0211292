"""Turns the `redis` package's errors into what lq tells its clients."""

import re

from redis import exceptions

from runutils.lq.stores.base import Unavailable

FAULTS = (exceptions.RedisError, OSError, Unavailable)
# The answers of a primary that has become a replica. It has run nothing.
DEMOTED = (exceptions.ReadOnlyError, exceptions.MasterDownError)
DENIED = (exceptions.AuthenticationError, exceptions.NoPermissionError)


class Misconfigured(Unavailable):
    """Redis rejects our settings, such as the password, so retrying will not help."""


class Unreachable(Unavailable):
    """The call reached no primary, so it is safe to make it again."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Redis is unavailable: {cause}; nothing was changed")


def cause_of(error: BaseException) -> str:
    """Return the error's message as one line, without the arguments that Redis quotes."""
    # Redis quotes the arguments of a command that it lacks, and those may be the password.
    cause = re.split(" script: |, with args beginning", str(error))[0]
    return " ".join(cause.split()).rstrip(".") or "no answer"


def explain(error: BaseException, *, was_sent: bool) -> Unavailable:
    """Return the failure to report for a call. Its class says what the caller may do:

    - Misconfigured: nothing, until an administrator acts;
    - Unreachable: repeat the call, which has not run;
    - any other Unavailable: tell the client, as the call was refused or may have run.
    """
    if isinstance(error, Unavailable):
        return error
    text = cause_of(error)
    if isinstance(error, DENIED):
        return Misconfigured(f"Redis refused our user or password: {text}")
    if isinstance(error, DEMOTED):
        return Unreachable("it is a read-only replica")
    if isinstance(error, exceptions.ResponseError):
        return _explain_refusal(error, text)
    if isinstance(error, exceptions.BusyLoadingError) or not was_sent:
        return Unreachable(text)
    return Unavailable(f"Redis is unavailable: {text}; the request may or may not have been done")


def _explain_refusal(error: exceptions.ResponseError, text: str) -> Unavailable:
    """The script's own errors have LQUNFIT for an unusable Redis, and LQREFUSED for one write."""
    if text.startswith(("LQUNFIT", "DB index", "The user executing", "ACL failure")):
        return Misconfigured(f"cannot use Redis: {text.removeprefix('LQUNFIT ')}")
    if isinstance(error, exceptions.OutOfMemoryError) or "OOM " in text:
        return Unavailable(f"Redis is out of memory: {text}; nothing was changed")
    if "LQREFUSED " in text:
        reason = text.partition("LQREFUSED ")[2]
        return Unavailable(f"cannot use Redis: {reason}; nothing was changed")
    return Unavailable(f"Redis refused: {text}")

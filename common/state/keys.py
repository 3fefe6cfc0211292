"""The SHA-256 keys that name state files. Changing one orphans what users have stored."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from hashlib import sha256 as sha256
else:
    try:  # hashlib loads OpenSSL, which takes longer than a wrapper's whole run.
        sha256 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
    except ImportError:
        from hashlib import sha256


def of_label(label: str) -> str:
    return sha256(os.fsencode(label)).hexdigest()


def of_fields(fields: "Iterable[str]") -> str:
    """The key of a list of words. Each is hashed behind its length, so `'a b'` is not `a b`."""
    digest = sha256()
    for field in map(os.fsencode, fields):
        digest.update(len(field).to_bytes(8, "big") + field)
    return digest.hexdigest()


def of_job(label: str, words: list[str]) -> tuple[str, str | None]:
    """A job's key, and its old key if it has one.

    Release 1 knew a job by its words as typed. Where a relative path makes that key another than
    today's, the job inherits what is stored under it.
    """
    if label:
        return of_label(label), None
    located = with_absolute_programs(words)
    old_key = None if located == words else of_fields(words)
    return of_fields(located), old_key


def with_absolute_programs(words: list[str]) -> list[str]:
    """The command, with each relative path of a program made absolute.

    After the first word, as in `nice retry ./backup`, a program is any executable file.
    """
    located = list(words)
    for at, word in enumerate(words):
        is_relative = "/" in word and not word.startswith("/")
        if is_relative and (at == 0 or (os.access(word, os.X_OK) and os.path.isfile(word))):
            try:
                located[at] = os.path.abspath(word)
            except OSError:
                break  # The working directory has been removed.
    return located


def working_directory() -> str:
    try:
        return os.getcwd()
    except OSError as error:
        from runutils.common.cli.exits import Failure

        raise Failure(f"cannot tell the working directory: {error.strerror}") from None

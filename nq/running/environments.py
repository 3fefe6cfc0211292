"""The environments that jobs were queued with, kept for a rerun.

They hold secrets, and queues get copied, so they stay in the user's own state directory. A record
has only the key of one.
"""

import os
import time

from runutils.common.cli import exits
from runutils.common.state import directories, keys, replacement

LIFETIME = 30 * 86400
# Of more files than this, each use looks at the age of only one in as many.
_SAMPLE = 256


def store() -> str:
    """Keep our own environment. Returns its key, or "" if there is nowhere to keep it."""
    data = b"".join(b"%s=%s\0" % entry for entry in os.environb.items())
    try:
        directory = directories.make_directory(directories.lasting_directory("nq"))
        # Without the salt, whoever reads a record could test guesses at a secret.
        key = keys.of_fields([_salt(directory), os.fsdecode(data)])
        try:
            os.utime(f"{directory}/{key}")
        except FileNotFoundError:
            replacement.replace(f"{directory}/{key}", data, 0o600)
        _expire(directory, key)
    except (OSError, exits.Failure):
        return ""
    return key


def load(key: str) -> dict[bytes, bytes]:
    """The environment with that key, or an empty one if it is gone."""
    try:
        with open(f"{directories.lasting_directory('nq')}/{os.path.basename(key)}", "rb") as file:
            os.utime(file.fileno())
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")[:-1]]
    except (OSError, exits.Failure):
        return {}
    return {name: value for name, _, value in entries}


def _salt(directory: str) -> str:
    if not os.path.exists(path := f"{directory}/salt"):
        replacement.replace(path, os.urandom(16), 0o600)
    with open(path, "rb", buffering=0) as file:
        return file.read().hex()


def _expire(directory: str, key: str) -> None:
    names = os.listdir(directory)
    for name in names:
        if name != "salt" and (len(names) <= _SAMPLE or name[:2] == key[:2]):
            try:
                if time.time() - os.lstat(f"{directory}/{name}").st_mtime > LIFETIME:
                    os.unlink(f"{directory}/{name}")
            except OSError:
                continue

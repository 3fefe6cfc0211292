"""The environments that jobs were queued with, kept for a rerun.

They hold secrets, and queues get copied, so they stay in the user's own state directory. A record
has only the name of one, `KEY.QUEUE`, where QUEUE is a random word that the queue keeps in
`.nq/id`. --clean deletes only files with its own queue's word. A copy of a queue takes a new word,
so it can read the original's environments but never deletes them.

Any file expires once it is unused for 30 days. That is what removes those of a deleted queue, and
the files named `KEY` alone, which the queues of 2.0.0 share.
"""

import os
import time

from runutils.common.cli import exits
from runutils.common.jobs.queuedir import Queue
from runutils.common.state import directories, keys, replacement

LIFETIME = 30 * 86400
# Of more files than this, each use looks at the age of only one in as many.
_SAMPLE = 256


def store(queue: Queue) -> str:
    """Under the queue's lock: keep our environment. Returns its name, or "" if we cannot."""
    word = _word_of(queue) or _new_word(queue)
    data = b"".join(b"%s=%s\0" % entry for entry in os.environb.items())
    try:
        directory = directories.make_directory(directories.lasting_directory("nq"))
        # Without the salt, whoever reads a record could test guesses at a secret.
        name = f"{keys.of_fields([_salt(directory), os.fsdecode(data)])}.{word}"
        try:
            os.utime(f"{directory}/{name}")
        except FileNotFoundError:
            replacement.replace(f"{directory}/{name}", data, 0o600)
        _expire(directory, name)
    except (OSError, exits.Failure):
        return ""
    return name


def load(stored: str) -> dict[bytes, bytes]:
    """The environment with that name, or an empty one if it is gone."""
    try:
        with open(
            f"{directories.lasting_directory('nq')}/{os.path.basename(stored)}", "rb"
        ) as file:
            os.utime(file.fileno())
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")[:-1]]
    except (OSError, exits.Failure):
        return {}
    return {name: value for name, _, value in entries}


def delete_all_but(queue: Queue, needed: set[str]) -> None:
    """Under the queue's lock: delete the rest of the environments that we stored for it."""
    if not (word := _word_of(queue)):
        return
    try:
        directory = directories.lasting_directory("nq")
        names = os.listdir(directory)
    except (OSError, exits.Failure):
        return  # We have stored none.
    for name in names:
        if name.endswith(f".{word}") and name not in needed:
            try:
                os.unlink(path := f"{directory}/{name}")
            except FileNotFoundError:
                continue
            except OSError as error:
                raise exits.cannot("remove", path, error) from None


def _word_of(queue: Queue) -> str | None:
    """None if it has none yet, or if the inode beside the word shows that this is a copy."""
    word, _, inode = queue.read_state("id").strip().partition(" ")
    if word.isalnum() and inode == str(os.fstat(queue.state).st_ino):
        return word
    return None


def _new_word(queue: Queue) -> str:
    word = os.urandom(8).hex()
    queue.write_state("id", f"{word} {os.fstat(queue.state).st_ino}\n")
    return word


def _salt(directory: str) -> str:
    if not os.path.exists(path := f"{directory}/salt"):
        replacement.replace(path, os.urandom(16), 0o600)
    with open(path, "rb", buffering=0) as file:
        return file.read().hex()


def _expire(directory: str, used: str) -> None:
    names = os.listdir(directory)
    for name in names:
        if name != "salt" and (len(names) <= _SAMPLE or name[:2] == used[:2]):
            try:
                if time.time() - os.lstat(f"{directory}/{name}").st_mtime > LIFETIME:
                    os.unlink(f"{directory}/{name}")
            except OSError:
                continue

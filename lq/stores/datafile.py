"""The SQLite file that keeps the queues. docs/formats.md describes its tables.

One server uses a file at a time, and holds FILE.lock meanwhile. It reads the whole file as it
starts, and from then on only writes. Each commit is one synced transaction, with a log of changes
and the revision that counts them. So a crash leaves all of a commit or none of it.

A file of an older format is migrated as it is loaded, in a transaction that is committed only once
every row has proved sound. So a damaged file stays as it is.
"""

import os
import sqlite3
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, repeat
from operator import itemgetter
from time import monotonic
from typing import Any

import filelock

from runutils.common.cli import exits, messages
from runutils.lq import history
from runutils.lq.stores.base import Unavailable
from runutils.lq.stores.queues import NO_STATE, Change, Kind, LoggedQueues, State
from runutils.lq.stores.reserve import STEP, Reserve

FORMAT = 3
APPLICATION_ID = b"LQdb"
_SQLITE_MAGIC = b"SQLite format 3\0"
# Where SQLite's header has the application id.
_APPLICATION_ID_BYTES = slice(68, 72)
_NEW_IN_3 = """
ALTER TABLE lines ADD COLUMN lease_host BLOB DEFAULT x'';
ALTER TABLE lines ADD COLUMN lease_started REAL DEFAULT 0;
ALTER TABLE lines ADD COLUMN lapsed_holder BLOB DEFAULT x'';
ALTER TABLE lines ADD COLUMN is_added_again INTEGER DEFAULT 0;
"""
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
PRAGMA user_version = {FORMAT};
CREATE TABLE lines (
    position INTEGER PRIMARY KEY,
    queue BLOB NOT NULL,
    line BLOB NOT NULL,
    expiries INTEGER,
    lease_deadline REAL,
    lease_source BLOB,
    lease_tries INTEGER,
    lease_dead BLOB,
    lease_holder BLOB,
    report BLOB
);
{_NEW_IN_3}
CREATE TABLE identity AS SELECT randomblob(8) AS id;
COMMIT;
"""
_NEW_IN_2 = """
ALTER TABLE lines ADD COLUMN lease_holder BLOB;
ALTER TABLE lines ADD COLUMN report BLOB;
UPDATE lines SET lease_holder = CASE WHEN lease_deadline THEN x'' END, report = x''
    WHERE expiries NOT NULL;
"""
# What leads from each older format to the next.
_MIGRATIONS = (_NEW_IN_2, _NEW_IN_3)
_STATE = """expiries, lease_deadline, lease_source, lease_tries, lease_dead, lease_holder, report,
    lease_host, lease_started, lapsed_holder, is_added_again"""
_INSERT = "INSERT INTO lines (position, queue, line) VALUES (?, ?, ?)"
_DELETE = "DELETE FROM lines WHERE position = ?"
_UPDATE = f"UPDATE lines SET ({_STATE}) = (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) WHERE position = ?"
_CREATE_HISTORY = "CREATE TABLE IF NOT EXISTS history (revisions TEXT NOT NULL)"
_SET_HISTORY = "REPLACE INTO history (rowid, revisions) VALUES (1, ?)"
# SQLite reports an exceeded quota as a failed write.
_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
# Finds rows with values of the wrong type, which SQLite allows and its quick_check does not report.
_FIND_DAMAGED = """
SELECT position FROM lines
WHERE (typeof(queue), typeof(line)) != ('blob', 'blob')
    OR typeof(lease_holder) NOT IN ('blob', 'null')
    OR coalesce(expiries, lease_deadline, lease_holder) NOT NULL
    AND (typeof(expiries), typeof(lease_deadline), typeof(lease_source), typeof(lease_tries),
         typeof(lease_dead), typeof(report), typeof(lease_host), typeof(lease_started),
         typeof(lapsed_holder))
        != ('integer', 'real', 'blob', 'integer', 'blob', 'blob', 'blob', 'real', 'blob')
"""
# About how many bytes a row takes, besides its line.
_ROW_OVERHEAD = 50
# The file is cut to size whenever about this many bytes have been deleted.
_SHRINK_AFTER = 1024 * 1024
# Health checks need no token, so those of a healthy file share one write for this many seconds.
_CHECK_INTERVAL = 1.0


def _kinds(log: list[Change]) -> set[Kind]:
    return {kind for kind, _, _, _, _, _, _ in log}


class DataFile:
    def __init__(self, path: str, queues: LoggedQueues) -> None:
        """Lock the file and load it into `queues`, or raise Failure and leave it unchanged."""
        self._path = path
        # About how many bytes have been deleted since the file was last cut to size.
        self._deleted = 0
        # Why the latest write failed, if it did.
        self._last_fault: str | None = None
        self._next_check = 0.0
        self._era = os.urandom(6).hex()
        real_path = os.path.realpath(path)
        try:
            self._check_header(real_path)
            self._lock = filelock.FileLock(f"{real_path}.lock", fallback_to_soft=False)
            self._lock.acquire(timeout=0)
            # SQLite would let everyone read it. Its other files get this one's mode.
            os.close(os.open(real_path, os.O_RDWR | os.O_CREAT, 0o600))
            self._database = sqlite3.connect(real_path, isolation_level=None, timeout=1)
            self.reserve = Reserve(real_path)
            with self.reserve.lending(STEP):
                self._open(queues)
        except filelock.Timeout:
            raise self._failure("another lq is using it") from None
        except (OSError, sqlite3.Error) as error:
            raise self._failure(getattr(error, "strerror", None) or str(error)) from None

    def _failure(self, cause: str) -> exits.Failure:
        return exits.Failure(f"cannot use the data file: {cause}: '{self._path}'")

    def _check_header(self, path: str) -> None:
        """Reject a file that is not lq's before SQLite opens it, which could modify it."""
        if not os.path.exists(path):
            os.stat(os.path.dirname(path))
            return
        if not os.path.isfile(path):
            raise self._failure("not a regular file")
        with open(path, "r+b") as file:
            header = file.read(100)
        is_lq = header.startswith(_SQLITE_MAGIC) and header[_APPLICATION_ID_BYTES] == APPLICATION_ID
        if header and not is_lq:
            raise self._failure("it is not lq's")

    def _open(self, queues: LoggedQueues) -> None:
        database = self._database
        database.execute("PRAGMA synchronous = FULL")
        # On macOS, a plain fsync leaves the data in the drive's cache.
        database.execute("PRAGMA fullfsync = ON")
        if not self._scalar("PRAGMA page_count"):
            database.executescript(_SCHEMA)
        self._migrate_and_load(queues)
        self.identity = self._read_identity()
        self.history = self._read_history()
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA journal_size_limit = {16 * 1024 * 1024}")
        self._make_shrinkable()

    def _migrate_and_load(self, queues: LoggedQueues) -> None:
        if (version := self._scalar("PRAGMA user_version")) > FORMAT:
            raise self._failure(f"its format is {version} and this lq reads {FORMAT}; upgrade lq")
        if version < 1 or self._scalar("PRAGMA quick_check(1)") != "ok":
            raise self._failure("it is damaged")
        # This commits the migration, or rolls it back if loading fails.
        with self._database as database:
            if steps := "".join(_MIGRATIONS[version - 1 :]):
                database.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {FORMAT};")
            self._load(queues)

    def _read_identity(self) -> str:
        # Only a new file gets that table, so a file without it also differs from every new one.
        if not self._has_table("identity"):
            return "0"
        return str(self._scalar("SELECT hex(max(id)) FROM identity"))

    def _read_history(self) -> list[history.Revision]:
        if not self._has_table("history"):
            return []
        return history.parse(str(self._scalar("SELECT max(revisions) FROM history") or ""))

    def _make_shrinkable(self) -> None:
        """Rewrite a file that was made in format 1, as only that lets it shrink.

        The rewrite needs room for a copy, so on a full disk it is left for the next start.
        """
        if not self._scalar("PRAGMA auto_vacuum"):
            with suppress(sqlite3.Error):
                self._database.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
            self._empty_wal()

    def _has_table(self, name: str) -> bool:
        return bool(self._scalar(f"SELECT count(*) FROM sqlite_master WHERE name = '{name}'"))

    def _scalar(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]

    def _load(self, queues: LoggedQueues) -> None:
        if damaged := self._database.execute(_FIND_DAMAGED).fetchone():
            raise self._failure(f"it is damaged at row {damaged[0]}")
        query = f"SELECT position, queue, line, {_STATE} FROM lines ORDER BY position"
        last_state = NO_STATE
        for row in self._database.execute(query):
            position, name, line, expiries = row[:4]
            if expiries is None:
                state = NO_STATE
            else:
                # Neighbours with equal states share one, to save memory.
                if (columns := row[3:]) != last_state:
                    last_state = State(*columns)
                state = last_state
            if not queues.restore(position, name, line, state):
                raise self._failure(f"it is damaged at row {position}")

    def commit(self, log: list[Change]) -> None:
        """Put the changes on disk. After Unavailable none is; after Failure, some may be."""
        is_deletion = _kinds(log) <= {"delete", "drop"}
        try:
            self._with_room(partial(self._write, log), is_deletion)
        except sqlite3.Error as error:
            raise self._report(error) from None
        self._last_fault = None
        if self._deleted >= _SHRINK_AFTER:
            self._deleted = 0
            self._empty_wal()

    def _write(self, log: list[Change]) -> None:
        database, revisions = self._database, self.history
        try:
            database.execute("BEGIN IMMEDIATE")
            # Neighbouring changes with the same SQL share one call.
            for statement, batch in groupby(map(self._statement, log), key=itemgetter(0)):
                database.executemany(statement, chain.from_iterable(map(itemgetter(1), batch)))
            # A renewal that is lost loses no line, so it does not count.
            if _kinds(log) - {"update"}:
                if not revisions:
                    database.execute(_CREATE_HISTORY)
                revisions = history.after_change(revisions, self._era)
                database.execute(_SET_HISTORY, [history.show(revisions)])
            database.execute("COMMIT")
        except sqlite3.Error as error:
            self._roll_back(error)
            raise
        self.history = revisions

    def _with_room(self, write: Callable[[], object], is_deletion: bool = False) -> None:
        """Write, and if the disk is full, try again with ever more of the reserve."""
        try:
            write()
            return
        except sqlite3.Error as error:
            fault = error
        # Pages then reach the log only at the commit, which leaves out those that were freed.
        self._database.execute("PRAGMA cache_spill = OFF")
        try:
            for size in self.reserve.loans(is_deletion):
                if getattr(fault, "sqlite_errorname", "") not in _NO_ROOM:
                    break
                with self.reserve.lending(size):
                    try:
                        self._empty_wal()
                        write()
                        self._empty_wal()
                        return
                    except sqlite3.Error as error:
                        fault = error
        finally:
            self._database.execute("PRAGMA cache_spill = ON")
        raise fault

    def check(self) -> None:
        """Write and sync one page, changing nothing, or raise Unavailable."""
        if self._last_fault or monotonic() >= self._next_check:
            try:
                self._with_room(partial(self._database.execute, f"PRAGMA user_version = {FORMAT}"))
            except sqlite3.Error as error:
                self._empty_wal()  # On a full disk, this may make room for the next attempt.
                raise self._report(error) from None
            self._last_fault, self._next_check = None, monotonic() + _CHECK_INTERVAL

    def _report(self, error: sqlite3.Error) -> Unavailable:
        """Describe a failed write, and log it unless the last one failed in the same way."""
        fault = f"cannot write the data file: {error}"
        if fault != self._last_fault:
            messages.say(f"{fault}: '{self._path}'")
        self._last_fault = fault
        return Unavailable(fault)

    def _statement(self, change: Change) -> tuple[str, Iterable[tuple[object, ...]]]:
        """Return the SQL for a change, and its parameters for each row."""
        kind, queue, lines, positions = change[:4]
        if kind == "insert":
            return _INSERT, zip(positions, repeat(queue.name), lines)
        if kind == "update":
            rows = zip(lines, positions, strict=True)
            return _UPDATE, ((*queue.state(line), position) for line, position in rows)
        if kind == "drop":
            self._count_deleted(queue.positions)
            return _DELETE, zip(queue.positions.values())
        self._count_deleted(lines)
        return _DELETE, zip(positions)

    def _count_deleted(self, lines: Collection[bytes]) -> None:
        self._deleted += sum(map(len, lines)) + _ROW_OVERHEAD * len(lines)

    def _roll_back(self, cause: BaseException) -> None:
        """Undo a failed transaction, or raise Failure if it may still take effect."""
        try:
            self._database.rollback()
        except Exception as error:
            raise exits.Failure(f"cannot roll back: {error}: '{self._path}'") from None
        # Emptying the write-ahead log lets a small change succeed on a full disk. It also removes
        # a commit that was written whole but not synced, which a restart would bring back.
        is_unsynced = getattr(cause, "sqlite_errorname", "") == "SQLITE_IOERR_FSYNC"
        if not self._empty_wal() and is_unsynced:
            raise exits.Failure(f"cannot sync: {cause}: '{self._path}'")

    def _empty_wal(self) -> bool:
        """Move the write-ahead log into the file, cut both to size, and say if that worked."""
        try:
            return self._checkpoint()
        except sqlite3.Error:
            return False

    def _checkpoint(self) -> bool:
        # Do not wait for a reader, such as a backup.
        self._database.execute("PRAGMA busy_timeout = 0")
        try:
            return not self._scalar("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self._database.execute("PRAGMA busy_timeout = 1000")

    def make_room(self) -> None:
        """Free what the write-ahead log takes, even if the file must grow for that."""
        with suppress(sqlite3.Error):
            self._with_room(self._checkpoint)

    def close(self) -> None:
        self._database.close()
        self._lock.release()

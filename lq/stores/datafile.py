"""The SQLite file that keeps the queues."""

import os
import sqlite3
from collections.abc import Callable, Iterable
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
from runutils.lq.stores.queues import NO_STATE, Change, LoggedQueues, State
from runutils.lq.stores.reserve import STEP, Reserve

FORMAT = 3
APPLICATION_ID = b"LQdb"
_SQLITE_MAGIC = b"SQLite format 3\0"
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
# The file is cut to size whenever about this many bytes have been deleted.
_SHRINK_AFTER = 1024 * 1024
# Health checks need no token, so those of a healthy file share one write for this many seconds.
_CHECK_INTERVAL = 1.0


class DataFile:
    def __init__(self, path: str, queues: LoggedQueues) -> None:
        """Lock the file and load it into `queues`, or raise Failure and leave it unchanged."""
        self._path = path
        self._deleted, self._last_fault, self._next_check = 0, "", 0.0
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
        if header and not (header.startswith(_SQLITE_MAGIC) and header[68:72] == APPLICATION_ID):
            raise self._failure("it is not lq's")

    def _open(self, queues: LoggedQueues) -> None:
        database = self._database
        database.execute("PRAGMA synchronous = FULL")
        # On macOS, a plain fsync leaves the data in the drive's cache.
        database.execute("PRAGMA fullfsync = ON")
        if not self._scalar("PRAGMA page_count"):
            database.executescript(_SCHEMA)
        if (version := self._scalar("PRAGMA user_version")) > FORMAT:
            raise self._failure(f"its format is {version} and this lq reads {FORMAT}; upgrade lq")
        if version < 1 or self._scalar("PRAGMA quick_check(1)") != "ok":
            raise self._failure("it is damaged")
        with database:
            # This is committed only once the rows have proved sound, so a damaged file stays as is.
            if steps := "".join(_MIGRATIONS[version - 1 :]):
                database.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {FORMAT};")
            self._load(queues)
        # Only a new file gets that table, so a file without it also differs from every new one.
        is_named = self._scalar("SELECT count(*) FROM sqlite_master WHERE name = 'identity'")
        self.identity: str = self._scalar("SELECT hex(max(id)) FROM identity") if is_named else "0"
        has_history = self._scalar("SELECT count(*) FROM sqlite_master WHERE name = 'history'")
        stored = has_history and self._scalar("SELECT max(revisions) FROM history")
        self.history = history.parse(str(stored or ""))
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA journal_size_limit = {16 * 1024 * 1024}")
        # Only a rewrite makes a file of format 1 able to shrink. That needs room for a copy, so
        # on a full disk it is left for the next start.
        if not self._scalar("PRAGMA auto_vacuum"):
            with suppress(sqlite3.Error):
                database.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
            self._empty_wal()

    def _scalar(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]

    def _load(self, queues: LoggedQueues) -> None:
        if damaged := self._database.execute(_FIND_DAMAGED).fetchone():
            raise self._failure(f"it is damaged at row {damaged[0]}")
        query, last = f"SELECT position, queue, line, {_STATE} FROM lines ORDER BY 1", NO_STATE
        for row in self._database.execute(query):
            # Neighbours with equal states share one, to save memory.
            if row[3] is not None and row[3:] != last:
                last = State(*row[3:])
            if not queues.restore(row[0], row[1], row[2], NO_STATE if row[3] is None else last):
                raise self._failure(f"it is damaged at row {row[0]}")

    def commit(self, log: list[Change]) -> None:
        """Put the changes on disk. After Unavailable none is; after Failure, some may be."""
        is_deletion = all(change[0] in ("delete", "drop") for change in log)
        try:
            self._with_room(partial(self._write, log), is_deletion)
        except sqlite3.Error as error:
            raise self._report(error) from None
        self._last_fault = ""
        if self._deleted >= _SHRINK_AFTER:
            self._deleted = 0
            self._empty_wal()

    def _write(self, log: list[Change]) -> None:
        database, revisions = self._database, self.history
        try:
            database.execute("BEGIN IMMEDIATE")
            for statement, batch in groupby(map(self._statement, log), key=itemgetter(0)):
                database.executemany(statement, chain.from_iterable(map(itemgetter(1), batch)))
            # A renewal that is lost loses no line, so it does not count.
            if any(change[0] != "update" for change in log):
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
            self._last_fault, self._next_check = "", monotonic() + _CHECK_INTERVAL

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
        deleted = queue.positions if kind == "drop" else lines
        self._deleted += sum(map(len, deleted)) + 50 * len(deleted)
        return _DELETE, zip(queue.positions.values() if kind == "drop" else positions)

    def _roll_back(self, cause: BaseException) -> None:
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

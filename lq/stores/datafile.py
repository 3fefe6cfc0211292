"""The SQLite file behind --data. Changes are buffered, and committed in batches."""

import os
import sqlite3
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby, repeat
from typing import Any

import filelock

from common.cli import exits
from lq.stores.base import Lines
from lq.stores.queues import Journal, LeaseState

FORMAT = 1
APPLICATION_ID = b"LQdb"
_SQLITE_MAGIC = b"SQLite format 3\0"
_SCHEMA = f"""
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
    lease_dead BLOB
);
COMMIT;
"""
_LEASE_COLUMNS = "expiries, lease_deadline, lease_source, lease_tries, lease_dead"
_INSERT = "INSERT INTO lines (position, queue, line) VALUES (?, ?, ?)"
_DELETE = "DELETE FROM lines WHERE position = ?"
_UPDATE_LEASE = f"UPDATE lines SET ({_LEASE_COLUMNS}) = (?, ?, ?, ?, ?) WHERE position = ?"
# Finds rows with values of the wrong type, which SQLite allows and its quick_check does not report.
_FIND_DAMAGED = """
SELECT position FROM lines
WHERE (typeof(queue), typeof(line)) != ('blob', 'blob')
    OR coalesce(expiries, lease_deadline) NOT NULL
    AND (typeof(expiries), typeof(lease_deadline), typeof(lease_source),
         typeof(lease_tries), typeof(lease_dead)) != ('integer', 'real', 'blob', 'integer', 'blob')
"""

Stored = tuple[OrderedDict[bytes, int], dict[bytes, LeaseState]]


class DataFile(Journal):
    def __init__(self, path: str, on_first_change: Callable[[], object]) -> None:
        """Open and lock the file. Raise Failure if it is in use, damaged or not lq's."""
        self.path = path
        # The queues that have changed since the last commit.
        self.changed: set[bytes] = set()
        self._on_first_change = on_first_change
        self._statements: list[tuple[str, Iterable[tuple[object, ...]]]] = []
        real_path = os.path.realpath(path)
        try:
            self._check_header(real_path)
            self._lock = filelock.FileLock(f"{real_path}.lock", fallback_to_soft=False)
            self._lock.acquire(timeout=0)
            self._database = sqlite3.connect(real_path, isolation_level=None, timeout=1)
            self._prepare()
        except filelock.Timeout:
            raise self.failure("another lq is using it") from None
        except OSError as error:
            raise self.failure(error.strerror or str(error)) from None
        except sqlite3.Error as error:
            raise self.failure(str(error)) from None

    def failure(self, cause: str) -> exits.Failure:
        return exits.Failure(f"cannot use the data file: {cause}: '{self.path}'")

    def _check_header(self, path: str) -> None:
        """Reject a file that is not lq's before SQLite opens it, which could modify it."""
        if not os.path.exists(path):
            os.stat(os.path.dirname(path))
            return
        if not os.path.isfile(path):
            raise self.failure("not a regular file")
        with open(path, "r+b") as file:
            header = file.read(100)
        if header and not (header.startswith(_SQLITE_MAGIC) and header[68:72] == APPLICATION_ID):
            raise self.failure("it is not lq's")

    def _prepare(self) -> None:
        database = self._database
        database.execute("PRAGMA synchronous = FULL")
        if not self._scalar("PRAGMA page_count"):
            database.executescript(_SCHEMA)
        if (version := self._scalar("PRAGMA user_version")) > FORMAT:
            raise self.failure(f"its format is {version} and this lq reads {FORMAT}; upgrade lq")
        if version != FORMAT or self._scalar("PRAGMA quick_check(1)") != "ok":
            raise self.failure("it is damaged")
        if damaged := database.execute(_FIND_DAMAGED).fetchone():
            raise self.failure(f"it is damaged at row {damaged[0]}")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA journal_size_limit = {16 * 1024 * 1024}")
        self._next_row: int = self._scalar("SELECT coalesce(max(position), 0) + 1 FROM lines")

    def _scalar(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]

    def read(self, names: set[bytes] | None = None) -> Iterator[tuple[bytes, Stored]]:
        """Read the named queues, or all of them, as of the last commit."""
        stored: dict[bytes, Stored] = {name: (OrderedDict(), {}) for name in names or ()}
        query = f"SELECT position, queue, line, {_LEASE_COLUMNS} FROM lines ORDER BY position"
        try:
            for row, name, line, *state in self._database.execute(query):
                if names is None and name not in stored:
                    stored[name] = OrderedDict(), {}
                if name in stored:
                    if line in stored[name][0]:
                        raise self.failure(f"it is damaged at row {row}")
                    stored[name][0][line] = row
                    if state[0] is not None:
                        stored[name][1][line] = LeaseState(*state)
        except sqlite3.Error as error:
            raise self.failure(str(error)) from None
        return iter(stored.items())

    def added(self, name: bytes, lines: Lines) -> Iterable[int]:
        rows = range(self._next_row, self._next_row + len(lines))
        self._next_row = rows.stop
        if lines:
            self._buffer(name, _INSERT, zip(rows, repeat(name), lines))
        return rows

    def removed(self, name: bytes, rows: Iterable[int]) -> None:
        self._buffer(name, _DELETE, zip(rows))

    def lease_state_changed(self, name: bytes, row: int, state: LeaseState) -> None:
        self._buffer(name, _UPDATE_LEASE, [(*state, row)])

    def _buffer(self, name: bytes, statement: str, values: Iterable[tuple[object, ...]]) -> None:
        if not self.changed:
            self._on_first_change()
        self.changed.add(name)
        self._statements.append((statement, values))

    def commit(self) -> None:
        """Put every change so far on disk, or none of them and raise sqlite3.Error."""
        statements, self._statements, self.changed = self._statements, [], set()
        try:
            self._database.execute("BEGIN IMMEDIATE")
            for statement, batch in groupby(statements, key=lambda entry: entry[0]):
                self._database.executemany(statement, (row for _, rows in batch for row in rows))
            self._database.execute("COMMIT")
        except sqlite3.Error:
            with suppress(sqlite3.Error):
                self._database.rollback()
                # Empty the write-ahead log, so that a small change can succeed on a full disk.
                self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            raise

    def close(self) -> None:
        self._database.close()
        self._lock.release()

"""An advisory lock on PostgreSQL, through psql.

The holder begins a transaction, takes a transaction's lock in it, and keeps it open until the
release. A session's lock would not do: behind PgBouncer in transaction mode, two clients can both
be granted one. The lease is `idle_in_transaction_session_timeout`. A success is written in the same
transaction, so one COMMIT both counts the run and frees the lock. A crash rolls it all back.

CREATE INDEX CONCURRENTLY waits for the end of every transaction that it sees with a snapshot. So
ours runs no query while the command does, and a waiter keeps no transaction open.
"""

import json
import math
import os
import time
from urllib.parse import quote

from runutils.common.cli import exits
from runutils.sqlock import client, url
from runutils.sqlock.backend import TABLE, Database, HoldingSession

_BATCH_OPTIONS = ("-XqAtw", "-v", "ON_ERROR_STOP=1", "-v", "VERBOSITY=terse")
_APPLICATION = "sqlock on "
_BETWEEN_ATTEMPTS = 0.1
_SECONDS_FOR_EACH_HOST = "3"
_READ_ONLY = "default_transaction_read_only"
# A read-only account on a primary still excludes everybody else.
_SERVER_IS_READ_ONLY = (
    f"current_setting('{_READ_ONLY}')::bool AND (SELECT source NOT IN"
    f" ('user', 'database user', 'client') FROM pg_settings WHERE name = '{_READ_ONLY}')"
)


class Postgres(Database):
    NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
    TABLE_COUNT = f"num_nonnulls(to_regclass('{TABLE}'))"

    def __init__(self, key: str, lease: float, server: url.Url, with_history: bool) -> None:
        self.key, self._lease, self._server = key, lease, server
        self._connect_to_primary()
        if with_history and not self.has_table():
            self._create_table()

    def _connect_to_primary(self) -> None:
        """Connect as the URL says. If that server takes no writes, let libpq find one that does."""
        self.client = _start_client(self._server, {})
        if (reason := self._why_not_primary()) is None:
            return
        # Further hosts may come from the URL, PGHOST or a service file; libpq knows them all.
        self.client.close()
        self.client = _start_client(self._server, {"PGTARGETSESSIONATTRS": "read-write"})
        try:
            reason = self._why_not_primary()
        except exits.Failure as failure:
            raise exits.Failure(f"{reason} ({failure})") from None
        if reason:
            raise exits.Failure(reason)

    def _create_table(self) -> None:
        create = f"CREATE TABLE {TABLE} (name char(64) PRIMARY KEY, started_us bigint NOT NULL)"
        # Each of these means that another host was creating it at the same moment.
        harmless = "duplicate_table OR duplicate_object OR unique_violation"
        self._run(f"DO $$ BEGIN {create}; EXCEPTION WHEN {harmless} THEN NULL; END $$;")

    def _run(self, statements: str) -> list[str]:
        """What the statements print. Unlike `select`, it adds no query, and so no snapshot."""
        self.client.exchange(f"{statements}\n\\echo {self.client.tag}\n")
        return self.client.preamble

    def _why_not_primary(self) -> str | None:
        """None on the primary. A lock on any other server would exclude nobody there."""
        reason = self.client.select(
            "CASE WHEN pg_is_in_recovery() THEN 'it is a read-only replica; name the primary'"
            f" WHEN {_SERVER_IS_READ_ONLY} THEN 'it is read-only; name the primary' END"
        )
        return reason or None

    def acquire(self, wait: bool) -> bool:
        if wait:
            # Waiting in the server would keep a snapshot, and one of a pooler's connections.
            time.sleep(_BETWEEN_ATTEMPTS)
        # Under READ COMMITTED each statement sees what the last holder committed, and keeps no
        # snapshot afterwards. Only newer servers have transaction_timeout.
        begin = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
            SET LOCAL statement_timeout = 0;
            SET LOCAL lock_timeout = '1s';
            SET LOCAL idle_in_transaction_session_timeout = {math.ceil(self._lease * 1000)};
            SELECT set_config('transaction_timeout', '0', true)
            WHERE current_setting('transaction_timeout', true) IS NOT NULL;"""
        if self.client.select(f"pg_try_advisory_xact_lock({_number(self.key)})", begin) != "t":
            self._run("ROLLBACK;")
            return False
        # This setting lasts exactly as long as the lock: to the end of the transaction.
        held = f"SET LOCAL sqlock.held = '{self.key}';"
        self._was_read_only = self.client.select(f"current_setting('{_READ_ONLY}')", held) == "on"
        if reason := self._why_not_primary():
            raise exits.Failure(reason)
        return True

    def claim(self, pid: int) -> None:
        self.client.select(f"pg_try_advisory_xact_lock({_number(self.claim_key(pid))})")

    def is_claimed_by(self, pid: int) -> bool:
        claim = _granted(self.claim_key(pid))
        return self.client.select(f"EXISTS (SELECT FROM pg_locks WHERE {claim})") == "t"

    def holder(self) -> HoldingSession | None:
        # The transaction began with the attempt that got the lock.
        times = f"extract(epoch FROM xact_start), {self.NOW}"
        row = f"json_build_array(usename, host(client_addr), pid, application_name, {times})"
        sessions = f"pg_locks LEFT JOIN pg_stat_activity USING (pid) WHERE {_granted(self.key)}"
        if not (found := self.client.select(f"(SELECT {row} FROM {sessions} LIMIT 1)")):
            return None
        user, host, pid, application, since, now = json.loads(found)
        name = None
        if user:
            account = f"{user}@{host}" if host else user
            name = f"{account} (pid {pid}, {application})"
        if application and application.startswith(_APPLICATION):
            host = application.removeprefix(_APPLICATION)
        return HoldingSession(host or None, name, since, now / 1e6)

    def is_held(self) -> bool:
        # SHOW takes no snapshot, where even SELECT 1 does.
        shown = self._run(f"SHOW sqlock.held; SHOW {_READ_ONLY};")
        if "on" in shown and not self._was_read_only:
            raise exits.Failure("the server has turned read-only")
        return self.key in shown

    def start_run(self) -> float | None:
        self._run("SAVEPOINT lookup;")
        age = super().start_run()
        # Unlocks the table, for which a VACUUM FULL in the command would wait for ever.
        self._run("ROLLBACK TO lookup; RELEASE lookup;")
        return age

    def record_run(self, is_early: bool) -> None:
        upsert = f"""SET LOCAL lock_timeout = 0;
            INSERT INTO {TABLE} (name, started_us) VALUES ('{self.key}', {self.started})
            ON CONFLICT (name) DO UPDATE SET started_us = excluded.started_us;"""
        if is_early:  # To commit in this session would free the lock.
            second = Postgres(self.key, self._lease, self._server, with_history=False)
            second._run(f"BEGIN ISOLATION LEVEL READ COMMITTED; {upsert}")
            second.release()
        else:
            self._run(upsert)

    def release(self) -> None:
        self._run("COMMIT;")
        self.client.close()


def _number(key: str) -> str:
    """The number of a key's advisory lock, in SQL: the key's first 64 bits, signed."""
    return f"'{int.from_bytes(bytes.fromhex(key[:16]), signed=True)}'::bigint"


def _granted(key: str) -> str:
    """The condition for the row of a key's lock in pg_locks, which has its number in two halves."""
    return (
        f"classid = {int(key[:8], 16)} AND objid = {int(key[8:16], 16)}"
        " AND locktype = 'advisory' AND objsubid = 1 AND granted"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )


def _encode(text: str) -> str:
    return quote(os.fsencode(text), safe="")


def _start_client(server: url.Url, variables: dict[str, str]) -> client.Client:
    """Start psql, with the password in its environment and the rest of the URL in its arguments."""
    program = client.find(["psql"], "postgresql-client")
    parameters = dict(server.parameters)
    if "sslpassword" in parameters:
        raise url.malformed("sslpassword would show in psql's arguments; use a service file")
    if (password := parameters.pop("password", server.password)) is not None:
        variables["PGPASSWORD"] = password
    if not os.environ.get("PGAPPNAME"):
        variables["PGAPPNAME"] = f"{_APPLICATION}{os.uname().nodename}"
    # Without a limit, libpq never gets past a host that is silent.
    if "," in parameters.get("host", server.address) and not os.environ.get("PGCONNECT_TIMEOUT"):
        variables["PGCONNECT_TIMEOUT"] = _SECONDS_FOR_EACH_HOST
    user = f"{_encode(server.user)}@" if server.user else ""
    query = "&".join(f"{_encode(name)}={_encode(value)}" for name, value in parameters.items())
    uri = f"postgresql://{user}{server.address}/{_encode(server.path)}?{query}".removesuffix("?")
    return client.Client([program, *_BATCH_OPTIONS, f"--dbname={uri}"], variables)

"""An advisory lock on PostgreSQL.

It is a transaction's lock, in a transaction kept open: behind PgBouncer in transaction mode, two
clients can both be granted a session's.
"""

import math
import os
import socket
from urllib.parse import quote

from common.cli import exits
from sqlock import client, url
from sqlock.backend import TABLE, Backend

_PLAIN_DIALOGUE = ("-XqAtw", "-v", "ON_ERROR_STOP=1", "-v", "VERBOSITY=terse")
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"


class Postgres(Backend):
    def __init__(self, key: str, lease: float, server: url.Url) -> None:
        super().__init__(key, lease)
        self._program = client.find(["psql"], "postgresql-client")
        self._uri, self._variables = _connection(server)
        self._client: client.Client | None = None
        self._started = 0
        # The key's first 64 bits, as a signed number and as pg_locks shows them.
        self._number = f"'{int.from_bytes(bytes.fromhex(key[:16]), signed=True)}'::bigint"
        self._granted = (
            f"classid = {int(key[:8], 16)} AND objid = {int(key[8:16], 16)}"
            " AND locktype = 'advisory' AND objsubid = 1 AND granted"
            " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )

    def _ask(self, expression: str, first: str = "") -> str:
        assert self._client
        return self._client.ask(expression, first)

    def connect(self, with_history: bool) -> None:
        words = [self._program, *_PLAIN_DIALOGUE, f"--dbname={self._uri}"]
        self._client = client.Client(words, self._variables)
        if self._ask("pg_is_in_recovery()") == "t":
            raise exits.Failure("it is a read-only replica; name the primary")
        if with_history and not self._ask(f"to_regclass('{TABLE}')"):
            create = f"CREATE TABLE {TABLE} (name char(64) PRIMARY KEY, started_us bigint NOT NULL)"
            self._try(create, "duplicate_table OR duplicate_object OR unique_violation")
        # Each statement must see what the last holder committed. Not every version has each limit.
        self._ask(
            "1",
            f"""BEGIN ISOLATION LEVEL READ COMMITTED;
            SET LOCAL statement_timeout = 0;
            SET LOCAL lock_timeout = '1s';
            SET LOCAL idle_in_transaction_session_timeout = {math.ceil(self.lease * 1000)};
            SELECT set_config(name, '0', true) FROM pg_settings
            WHERE name = 'transaction_timeout';""",
        )

    def _try(self, statement: str, harmless: str) -> None:
        self._ask("1", f"DO $$ BEGIN {statement}; EXCEPTION WHEN {harmless} THEN NULL; END $$;")

    def acquire(self, wait: bool) -> bool:
        if wait:
            self._try(f"PERFORM pg_advisory_xact_lock({self._number})", "lock_not_available")
        return self._ask(f"pg_try_advisory_xact_lock({self._number})") == "t"

    def holder(self) -> str:
        address = "coalesce(host(client_addr), '') || ' (pid ' || pid || ', ' || application_name"
        sessions = f"pg_locks JOIN pg_stat_activity USING (pid) WHERE {self._granted}"
        found = self._ask(f"(SELECT usename || '@' || {address} || ')' FROM {sessions} LIMIT 1)")
        return found.replace("@ (", " (")

    def is_held(self) -> bool:
        ours = f"{self._granted} AND pid = pg_backend_pid()"
        return self._ask(f"EXISTS (SELECT FROM pg_locks WHERE {ours})") == "t"

    def start_run(self) -> float | None:
        self._started = int(self._ask(_NOW))
        last = self._ask(f"(SELECT started_us FROM {TABLE} WHERE name = '{self.key}')")
        return (self._started - int(last)) / 1e6 if last else None

    def record_success(self) -> None:
        self._ask(
            "1",
            f"""SET LOCAL lock_timeout = 0;
            INSERT INTO {TABLE} (name, started_us) VALUES ('{self.key}', {self._started})
            ON CONFLICT (name) DO UPDATE SET started_us = excluded.started_us;""",
        )

    def release(self) -> None:
        self._ask("1", "COMMIT;")

    def close(self) -> None:
        if self._client:
            self._client.close()


def _connection(server: url.Url) -> tuple[str, dict[str, str]]:
    """The URI for psql's arguments, and the password for its environment."""

    def encode(text: str) -> str:
        return quote(os.fsencode(text), safe="")

    parameters = dict(url.parameters(server))
    if "sslpassword" in parameters:
        raise url.malformed("sslpassword would show in psql's arguments; use a service file")
    password = parameters.pop("password", server.password)
    variables = {} if password is None else {"PGPASSWORD": password}
    if not os.environ.get("PGAPPNAME"):
        variables["PGAPPNAME"] = f"sqlock on {socket.gethostname()}"
    user = f"{encode(server.user)}@" if server.user else ""
    query = "&".join(f"{encode(name)}={encode(value)}" for name, value in parameters.items())
    uri = f"postgresql://{user}{server.address}/{encode(server.path)}"
    return f"{uri}?{query}" if query else uri, variables

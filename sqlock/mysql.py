"""GET_LOCK on MariaDB and MySQL."""

import math
import os
from functools import cache

from common.cli import exits
from sqlock import client, url
from sqlock.backend import TABLE, Backend

# These undo what they can of an option file's changes to the dialogue.
_PLAIN_DIALOGUE = (
    "--batch",
    "--unbuffered",
    "--skip-column-names",
    "--skip-reconnect",
    "--skip-table",
    "--skip-vertical",
    "--skip-html",
    "--skip-xml",
    "--skip-force",
    "--skip-named-commands",
    "--skip-safe-updates",
    "--loose-skip-binary-as-hex",
    "--delimiter=;",
)
_STATEMENT_LIMITS = ("max_statement_time", "max_execution_time")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
# UTC, as UNIX_TIMESTAMP(NOW()) is ambiguous for an hour each autumn.
_NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"


class MySql(Backend):
    def __init__(self, key: str, lease: float, server: url.Url, defaults_file: str) -> None:
        super().__init__(key, lease)
        self._server = server
        self._defaults_file = defaults_file
        self._client: client.Client | None = None
        names = ("mariadb", "mysql") if server.scheme == "mariadb" else ("mysql", "mariadb")
        self._program = client.find(names, "mariadb-client")
        self._options = _connection_options(server)

    def _ask(self, expression: str, first: str = "") -> str:
        assert self._client
        return self._client.ask(expression, first)

    def connect(self, with_history: bool) -> None:
        self._client = self._start_client()
        # First, as a limit on rows could hide any later answer.
        self._ask("1", "SET SESSION sql_select_limit = 100;")
        names = ", ".join(f"'{name}'" for name in ("wsrep_on", "read_only", *_STATEMENT_LIMITS))
        database = self._ask("DATABASE()", f"SHOW VARIABLES WHERE Variable_name IN ({names});")
        rows = (line.replace("|", " ").split() for line in self._client.preamble)
        variables = {row[0]: row[1] for row in rows if len(row) == 2}
        if variables.get("wsrep_on") == "ON":
            raise exits.Failure("it is a Galera node, where GET_LOCK excludes no other node")
        if variables.get("read_only", "OFF") != "OFF":
            raise exits.Failure("it is read-only, like a replica; name the primary")
        limits = "".join(f", {name} = 0" for name in _STATEMENT_LIMITS if name in variables)
        settings = f"autocommit = 1, wait_timeout = {math.ceil(self.lease)}"
        self._ask("1", f"SET SESSION {settings}{limits};")
        if with_history:
            if not database:
                raise exits.Failure(
                    "--interval needs a database for its table: end the URL in /NAME"
                )
            self._create_table()

    def _start_client(self) -> client.Client:
        password = self._server.password
        if self._defaults_file:
            options = _read_defaults_file(self._defaults_file)
        elif password is not None:
            options = _include_usual_files()
        else:
            return client.Client([self._program, *self._options], {})
        # Only a defaults file beats the password of ~/.my.cnf, and only a pipe leaves no trace.
        if password is not None:
            options += os.fsencode(f'\n[client]\npassword="{password.translate(_ESCAPES)}"\n')
        reader, writer = os.pipe()
        with open(reader, "rb"):
            with open(writer, "wb") as file:
                file.write(options)
            words = [self._program, f"--defaults-file=/dev/fd/{reader}", *self._options]
            return client.Client(words, {}, [reader])

    def _create_table(self) -> None:
        # Look first: IF NOT EXISTS needs the CREATE privilege even when the table is there.
        found = f"table_schema = DATABASE() AND table_name = '{TABLE}'"
        if self._ask(f"(SELECT COUNT(*) FROM information_schema.tables WHERE {found})") == "0":
            columns = "name CHAR(64) NOT NULL PRIMARY KEY, started_us BIGINT NOT NULL"
            self._ask("1", f"CREATE TABLE IF NOT EXISTS {TABLE} ({columns});")

    def acquire(self, wait: bool) -> bool:
        answer = self._ask(f"GET_LOCK('{self.key}', {int(wait)})")
        if answer not in ("0", "1"):
            raise exits.Failure("GET_LOCK failed: the statement was killed, or is not supported")
        return answer == "1"

    def holder(self) -> str:
        connection = self._ask(f"IS_USED_LOCK('{self.key}')")
        if not connection.isdecimal():
            return ""
        sessions = f"information_schema.processlist WHERE id = {connection}"
        account = self._ask(f"(SELECT CONCAT(user, '@', host) FROM {sessions})")
        return f"{account} (connection {connection})" if account else f"connection {connection}"

    def is_held(self) -> bool:
        return self._ask(f"IS_USED_LOCK('{self.key}') = CONNECTION_ID()") == "1"

    def start_run(self) -> float | None:
        age = self._ask(
            f"(SELECT @started - started_us FROM {TABLE} WHERE name = '{self.key}')",
            first=f"SET @started = {_NOW};",
        )
        return int(age) / 1e6 if age else None

    def record_success(self) -> None:
        row = f"(name, started_us) VALUES ('{self.key}', @started)"
        self._ask("1", f"INSERT INTO {TABLE} {row} ON DUPLICATE KEY UPDATE started_us = @started;")

    def release(self) -> None:
        self._ask(f"RELEASE_LOCK('{self.key}')")

    def close(self) -> None:
        if self._client:
            self._client.close()


@cache
def _read_defaults_file(path: str) -> bytes:
    """Once only: to a second session, `<(...)` would be empty, and so name the default server."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise exits.cannot("read --defaults-file", path, error) from None


def _include_usual_files() -> bytes:
    """Those that the client would have read by itself."""
    home = os.environ.get("MARIADB_HOME") or os.environ.get("MYSQL_HOME")
    places = ["/etc", "/etc/mysql", *([home] if home else [])]
    paths = [*(f"{place}/my.cnf" for place in places), os.path.expanduser("~/.my.cnf")]
    return os.fsencode("".join(f"!include {path}\n" for path in paths if os.access(path, os.R_OK)))


def _connection_options(server: url.Url) -> list[str]:
    if "," in server.address:
        raise url.malformed("MySQL's locks are not shared between servers, so name only one")
    host, port = url.host_and_port(server.address)
    given = {"user": server.user, "host": host, "port": port, "database": server.path}
    # For "localhost" the client would otherwise ignore the port and use its socket.
    if port or host not in ("", "localhost"):
        given["protocol"] = "TCP"
    for name, value in url.parameters(server):
        if name != "socket":
            raise url.malformed("only ?socket=PATH is known; put other settings in an option file")
        # A host from an option file would make the client refuse the socket.
        given |= {"host": "localhost", "socket": value, "protocol": "SOCKET"}
    return [*_PLAIN_DIALOGUE, *(f"--{name}={value}" for name, value in given.items() if value)]

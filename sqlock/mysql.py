"""GET_LOCK on MariaDB and MySQL, through the command-line client.

The lock is named KEY, and belongs to the session. The lease is the session's `wait_timeout`. Having
got the lock, the holder takes further ones that describe it, as the server keeps no age of a lock
and we may have no table to write in:

    the claim key           says for which process of which host the lock is held
    sqlock.CONNECTION.BIT   one for each set bit of the time of taking, in epoch milliseconds
    sqlock.CONNECTION.44    taken last, to say that all those bits are there

They all go with the session, so a crash leaves nothing. A lock excludes only the sessions of one
server, so each attempt and each heartbeat also checks that this server is the only primary.
"""

import math
import os
import re
import subprocess
from functools import cache

from runutils.common.cli import exits
from runutils.sqlock import client, url
from runutils.sqlock.backend import TABLE, Database, HoldingSession

_STATEMENT_LIMITS = ("max_statement_time", "max_execution_time")
_GROUP, _SINGLE_PRIMARY = "group_replication_group_name", "group_replication_single_primary_mode"
# These say whether the server is the only one that grants locks. No server has them all.
_ROLE = ("wsrep_on", "read_only", "innodb_read_only", _GROUP, _SINGLE_PRIMARY)
_OFF = ("0", "OFF")
# The bit above those of the time, which says that they are complete.
_COMPLETE = 44
# These undo what they can of an option file's changes to the client's input and output.
_BATCH_OPTIONS = (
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
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_UNVERIFIED = ("--ssl", "--skip-ssl-verify-server-cert")
_VERIFIED = ("--ssl", "--ssl-verify-server-cert")
# MariaDB's client has no --ssl-mode, and checks the host's name whenever it checks the CA.
_SSL_MODES = {
    "DISABLED": ("--skip-ssl-verify-server-cert", "--skip-ssl"),
    "PREFERRED": _UNVERIFIED,
    "REQUIRED": _UNVERIFIED,
    "VERIFY_CA": _VERIFIED,
    "VERIFY_IDENTITY": _VERIFIED,
}


class MySql(Database):
    # UTC, as UNIX_TIMESTAMP(NOW()) is ambiguous for an hour each autumn.
    NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    TABLE_COUNT = (
        "(SELECT COUNT(*) FROM information_schema.tables"
        f" WHERE table_schema = DATABASE() AND table_name = '{TABLE}')"
    )

    def __init__(
        self, key: str, lease: float, server: url.Url, defaults_file: str, with_history: bool
    ) -> None:
        self.key = key
        self.client, must_check_tls = _start_client(server, defaults_file)
        self._select = self.client.select
        # First, as a limit on rows or EMPTY_STRING_IS_NULL could hide any later answer.
        first = "SET SESSION sql_select_limit = 100, sql_mode = 'STRICT_ALL_TABLES';"
        database = self._select("DATABASE()", first)
        if must_check_tls and not self._show("STATUS", "Ssl_cipher").get("Ssl_cipher"):
            raise exits.Failure("ssl-mode requires SSL, but the server does not offer it")
        variables = self._show("VARIABLES", *_ROLE, *_STATEMENT_LIMITS)
        _check_role(variables)
        self._role_variables = [name for name in _ROLE if name in variables]
        no_limits = "".join(f", {name} = 0" for name in _STATEMENT_LIMITS if name in variables)
        self._run(f"SET SESSION autocommit = 1, wait_timeout = {math.ceil(lease)}{no_limits};")
        if with_history:
            self._create_table(database)

    def _run(self, statements: str) -> list[str]:
        """Run the statements, and return the lines that they print."""
        self._select("1", statements)
        return self.client.preamble

    def _create_table(self, database: str) -> None:
        if not database:
            raise exits.Failure("--interval needs a database for its table: end the URL in /NAME")
        # Look first: IF NOT EXISTS needs the CREATE privilege even when the table is there.
        if not self.has_table():
            columns = "name CHAR(64) NOT NULL PRIMARY KEY, started_us BIGINT NOT NULL"
            self._run(f"CREATE TABLE IF NOT EXISTS {TABLE} ({columns});")

    def _show(self, what: str, *names: str) -> dict[str, str]:
        """Those of the named variables that this server has."""
        listed = ", ".join(f"'{name}'" for name in names)
        lines = self._run(f"SHOW {what} WHERE Variable_name IN ({listed});")
        rows = filter(None, (line.replace("|", " ").split() for line in lines))
        return {name: "".join(value) for name, *value in rows if name in names}

    def _select_on_primary(self, expression: str) -> str:
        """The expression's value, or Failure if this server is no longer the only primary.

        A switchover keeps our session, so we ask for the role in the same statement.
        """
        values = "".join(f", COALESCE(@@global.{name}, '')" for name in self._role_variables)
        both = f"CONCAT_WS(',', COALESCE({expression}, ''){values})"
        answer, *role = self._select(both).split(",")
        _check_role(dict(zip(self._role_variables, role, strict=True)))
        return answer

    def acquire(self, wait: bool) -> bool:
        seconds = 1 if wait else 0
        answer = self._select_on_primary(f"GET_LOCK('{self.key}', {seconds})")
        if answer not in ("0", "1"):
            raise exits.Failure("GET_LOCK failed: the statement was killed, or is not supported")
        return answer == "1"

    def claim(self, pid: int) -> None:
        connection, now = self._select(f"CONCAT(CONNECTION_ID(), ',', {self.NOW})").split(",")
        milliseconds = int(now) // 1000
        set_bits = [bit for bit in range(_COMPLETE) if milliseconds & (1 << bit)]
        names = [self.claim_key(pid)]
        names += [_lock_of_bit(connection, bit) for bit in [*set_bits, _COMPLETE]]
        self._select(", ".join(f"GET_LOCK('{name}', 0)" for name in names))

    def is_claimed_by(self, pid: int) -> bool:
        holder = f"IS_USED_LOCK('{self.key}')"
        return self._select(f"IS_USED_LOCK('{self.claim_key(pid)}') = {holder}") == "1"

    def holder(self) -> HoldingSession | None:
        connection = self._select(f"IS_USED_LOCK('{self.key}')")
        if not connection.isdecimal():
            return None
        sessions = f"information_schema.processlist WHERE id = {connection}"
        # USER@HOST, perhaps with :PORT. It is empty if we may not see that session.
        account = self._select(f"(SELECT CONCAT(user, '@', host) FROM {sessions})")
        name = f"{account} (connection {connection})" if account else f"connection {connection}"
        address = account.rpartition("@")[2]
        host = address.rpartition(":")[0] or address
        since = self._held_since(connection)
        return HoldingSession(host or None, name, since, int(self._select(self.NOW)) / 1e6)

    def _held_since(self, connection: str) -> float | None:
        """The time that this connection spelt in `claim`, if it did and still has the lock."""
        names = [_lock_of_bit(connection, bit) for bit in range(_COMPLETE, -1, -1)]
        names.append(self.key)  # Last, in case the holder leaves while we read.
        tests = (f"IS_USED_LOCK('{name}') <=> {connection}" for name in names)
        complete, *bits, still_held = list(self._select(", ".join(tests)))  # A digit for each.
        return int("".join(bits), 2) / 1e3 if complete == still_held == "1" else None

    def is_held(self) -> bool:
        return self._select_on_primary(f"IS_USED_LOCK('{self.key}') = CONNECTION_ID()") == "1"

    def record_run(self, is_early: bool) -> None:
        insert = f"INSERT INTO {TABLE} (name, started_us) VALUES ('{self.key}', {self.started})"
        self._run(f"{insert} ON DUPLICATE KEY UPDATE started_us = {self.started};")

    def release(self) -> None:
        self._select(f"RELEASE_LOCK('{self.key}')")
        self.client.close()


def _lock_of_bit(connection: str, bit: int) -> str:
    return f"sqlock.{connection}.{bit}"


def _check_role(variables: dict[str, str]) -> None:
    """Raise Failure if these variables show that another server could grant the same lock."""
    if variables.get("wsrep_on", "OFF") not in _OFF:
        raise exits.Failure("it is a Galera node, where GET_LOCK excludes no other node")
    for name in "read_only", "innodb_read_only":
        if variables.get(name, "OFF") not in _OFF:
            raise exits.Failure(f"it is read-only, like a replica; name the primary ({name} is on)")
    if variables.get(_GROUP) and variables.get(_SINGLE_PRIMARY) in _OFF:
        raise exits.Failure(
            "it is in multi-primary Group Replication, where GET_LOCK excludes no other member"
        )


def _start_client(server: url.Url, defaults_file: str) -> tuple[client.Client, bool]:
    """Start the client, such that the URL beats its option files.

    Also returns whether we must check for TLS ourselves, as MariaDB's client may fall back to
    plain text against the URL's wish.
    """
    names = ("mariadb", "mysql") if server.scheme == "mariadb" else ("mysql", "mariadb")
    program = client.find(names, "mariadb-client")
    options = _connection_options(server)
    mode, must_check_tls = _ssl_mode(server), False
    if mode and "MariaDB" in _output_of(program, "--no-defaults", "--version"):
        options += _SSL_MODES[mode]
        must_check_tls = mode not in ("DISABLED", "PREFERRED")
    elif mode:
        options.append(f"--ssl-mode={mode}")
    if not defaults_file and server.password is None:
        return client.Client([program, *options], {}), must_check_tls
    defaults = _read_defaults_file(defaults_file) if defaults_file else _include_usual_files()
    variables = {}
    # Only a defaults file beats the password of ~/.my.cnf, and only a pipe leaves no trace.
    if server.password is not None:
        defaults += _client_section(_login_file_settings(program) | {"password": server.password})
        variables["MYSQL_TEST_LOGIN_FILE"] = f"{os.devnull}/none"
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as file:
            file.write(defaults)
        words = [program, f"--defaults-file=/dev/fd/{reader}", *options]
        return client.Client(words, variables, [reader]), must_check_tls


def _client_section(settings: dict[str, str]) -> bytes:
    """Those settings, in the syntax of an option file."""
    lines = (f'{name}="{value.translate(_ESCAPES)}"\n' for name, value in settings.items())
    return os.fsencode(f"\n[client]\n{''.join(lines)}")


def _login_file_settings(program: str) -> dict[str, str]:
    """What ~/.mylogin.cnf says.

    MySQL's client reads that file last, so it would beat the URL's password. We therefore hide it
    from the client, and pass its settings on ourselves.
    """
    path = os.environ.get("MYSQL_TEST_LOGIN_FILE") or os.path.expanduser("~/.mylogin.cnf")
    if not os.path.exists(path):
        return {}
    printed = _output_of(program, f"--defaults-file={os.devnull}", "--print-defaults")
    # After a line of heading comes `--NAME=VALUE --NAME=VALUE`, where a value may have blanks.
    _heading, _, listed = printed.partition("\n")
    options = f" {listed}".rstrip().split(" --")[1:]
    return {name: value for name, _, value in (each.partition("=") for each in options) if value}


def _output_of(*words: str) -> str:
    run = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return os.fsdecode(run.stdout)


def _ssl_mode(server: url.Url) -> str | None:
    if "ssl-mode" not in server.parameters:
        return None
    mode = server.parameters["ssl-mode"].upper().replace("-", "_")
    if mode not in _SSL_MODES:
        raise url.malformed(f"ssl-mode must be one of {', '.join(_SSL_MODES)}")
    return mode


@cache
def _read_defaults_file(path: str) -> bytes:
    """Read it only once: a second session would find `<(...)` empty, and use the default server."""
    with exits.TryingTo("read --defaults-file", path), open(path, "rb") as file:
        return file.read()


def _include_usual_files() -> bytes:
    """An option file that includes those which the client would have read by itself."""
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
    for name, value in server.parameters.items():
        if name == "socket":
            # A host from an option file would make the client refuse the socket.
            given |= {"host": "localhost", "socket": value, "protocol": "SOCKET"}
        elif name != "ssl-mode":
            # After a colon with no @, what looks like a parameter may be the end of a password.
            is_safe = server.user or server.path or not port
            shown = f" '{name}'" if is_safe and re.fullmatch(r"[\w.-]+", name) else ""
            raise url.malformed(
                f"unknown parameter{shown}: only ?socket=PATH and ?ssl-mode=MODE are known;"
                " put other settings in an option file"
            )
    return [*_BATCH_OPTIONS, *(f"--{name}={value}" for name, value in given.items() if value)]

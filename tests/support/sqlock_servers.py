"""Throwaway MariaDB, MySQL and PostgreSQL servers, on loopback in a temporary directory."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from runutils.common.process.tree import Tree
from runutils.common.system import signals
from tests.support.helpers import TIMEOUT, free_port, need, wait_until

USER = "cron"
DATABASE = "jobs"
PASSWORD = "s3cret @:/?#%41&'\"\\n$(é) "
# Taken on import: a server outlives the test that started it, so must not carry that test's mark.
ENVIRONMENT = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "LC_ALL": "C.UTF-8"}
MYSQL_PREFIX = os.environ.get("RUNUTILS_MYSQL_PREFIX")


def call(*argv, **options):
    result = subprocess.run(
        argv, env=ENVIRONMENT, cwd="/", capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


class Server:
    """Tests log in as USER over TCP; `sql` is the administrator, on the server's own socket."""

    def __init__(self):
        self.find_programs()
        # Not under pytest's directory: others cannot enter that, and a socket's path must be short.
        self.directory = Path(tempfile.mkdtemp(prefix="sqlock-", dir="/tmp"))
        self.data = self.directory / "data"
        self.port = free_port()
        self.process = None

    def url(self, password=PASSWORD, host="127.0.0.1", port=None, database=DATABASE, user=USER):
        secret = "" if password is None else f":{quote(password, safe='')}"
        return f"{self.scheme}://{user}{secret}@{host}:{port or self.port}/{database}"

    def create(self):
        self.initialize()
        self.start()
        self.sql(f"CREATE DATABASE {DATABASE}", database="")
        self.add_account(USER, PASSWORD)
        self.sql(self.grant_everything)

    def start(self, *options, inside=(), address="127.0.0.1"):
        log = self.directory / "log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*inside, *self.command(address), *options],
                env=ENVIRONMENT,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def answers():
            assert self.process.poll() is None, log.read_text()
            try:
                return self.sql("SELECT 1", database="")
            except AssertionError:
                return False

        wait_until(answers)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait(TIMEOUT)

    def restart(self, *options, **where):
        self.stop()
        self.start(*options, **where)

    def destroy(self):
        self.stop()
        shutil.rmtree(self.directory)

    @contextmanager
    def restarted(self, *options, **where):
        try:
            self.restart(*options, **where)
            yield
        finally:
            self.restart()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        members = Tree(self.process.pid, leads_group=False).members()
        try:
            for member in members:
                signals.send(member.pid, signal.SIGSTOP)
            yield
        finally:
            for member in members:
                signals.send(member.pid, signal.SIGCONT)

    @contextmanager
    def changed(self, statement, undo):
        self.sql(statement)
        try:
            yield
        finally:
            self.sql(undo)


class MariaDb(Server):
    scheme = "mariadb"
    stop_signal = signal.SIGKILL
    grant_everything = f"GRANT ALL ON {DATABASE}.* TO {USER}"
    tuning = ("--innodb-log-file-size=4M", "--innodb-buffer-pool-size=16M")

    def find_programs(self):
        self.client = need("mariadb")
        self.installer = need("mariadb-install-db")
        self.daemon = shutil.which("mariadbd", path=ENVIRONMENT["PATH"]) or need("mariadbd")

    @property
    def socket(self):
        return self.directory / "socket"

    @property
    def socket_url(self):
        return f"{self.url().rpartition('@')[0]}@/{DATABASE}?socket={self.socket}"

    def basics(self):
        return ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.directory}"]

    def initialize(self):
        accounts = ("--skip-test-db", "--auth-root-authentication-method=normal")
        call(self.installer, *self.basics(), *self.tuning, *accounts)

    def command(self, address):
        return [
            self.daemon,
            *self.basics(),
            *self.tuning,
            *(["--user=root"] if os.geteuid() == 0 else []),
            f"--socket={self.socket}",
            f"--bind-address={address}",
            f"--port={self.port}",
            "--skip-name-resolve",
        ]

    def sql(self, statements, database=DATABASE):
        options = ["--no-defaults", f"--socket={self.socket}", "--user=root", "-BN"]
        return call(self.client, *options, *database.split(), input=statements)

    def add_account(self, user, password):
        literal = password.replace("\\", "\\\\").replace("'", "''")
        self.sql(f"CREATE USER IF NOT EXISTS {user} IDENTIFIED BY '{literal}'")

    def kill_sessions(self):
        sessions = f"SELECT id FROM information_schema.processlist WHERE user = '{USER}'"
        for session in self.sql(sessions).split():
            self.sql(f"KILL {session}")

    def impatient(self):
        return self.changed("SET GLOBAL wait_timeout = 1", "SET GLOBAL wait_timeout = DEFAULT")

    def as_replica(self):
        return self.changed("SET GLOBAL read_only = ON", "SET GLOBAL read_only = OFF")

    def write_option_file(self, password=PASSWORD, more="", path=".my.cnf"):
        """Return the URL that leaves everything to the file."""
        escaped = password.replace("\\", "\\\\").replace('"', '\\"')
        Path(path).write_text(
            f"[client]\nhost=127.0.0.1\nport={self.port}\nuser={USER}\n"
            f'password="{escaped}"\n[mysql]\ndatabase={DATABASE}\n{more}\n'
        )
        return f"{self.scheme}://"


class MySql(MariaDb):
    scheme = "mysql"
    tuning = (
        "--innodb-redo-log-capacity=32M",
        "--innodb-buffer-pool-size=32M",
        "--innodb-flush-method=nosync",
        "--skip-innodb-doublewrite",
        "--skip-log-bin",
        "--skip-mysqlx",
        "--skip-performance-schema",
    )

    def find_programs(self):
        if not MYSQL_PREFIX:
            pytest.skip("set RUNUTILS_MYSQL_PREFIX to the directory that holds MySQL's bin/")
        self.client = need(f"{MYSQL_PREFIX}/bin/mysql")
        self.daemon = need(f"{MYSQL_PREFIX}/bin/mysqld")

    def initialize(self):
        call(self.daemon, *self.basics(), *self.tuning, "--initialize-insecure")


class Postgres(Server):
    scheme = "postgresql"
    stop_signal = signal.SIGINT
    grant_everything = f"GRANT ALL ON SCHEMA public TO {USER}"

    def find_programs(self):
        # Debian keeps the server off PATH.
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self.programs = (found[-1] if found else Path(need("initdb"))).parent
        self.client = need("psql")
        self.as_owner = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.as_owner = [need("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]

    @property
    def socket_url(self):
        return f"{self.url(host='')}?host={self.directory}"

    def initialize(self):
        if self.as_owner:
            os.chown(self.directory, 65534, 65534)
        call(*self.as_owner, self.programs / "initdb", "--no-sync", "--username=admin", self.data)
        rules = "local all admin trust\nlocal all all scram-sha-256\nhost all all all scram-sha-256"
        (self.data / "pg_hba.conf").write_text(f"{rules}\n")

    def command(self, address):
        where = ["-D", self.data, "-k", self.directory, "-h", address, "-p", str(self.port)]
        return [*self.as_owner, self.programs / "postgres", *where, "--fsync=off"]

    def sql(self, statements, database=DATABASE):
        login = f"host={self.directory} port={self.port} user=admin dbname={database or 'postgres'}"
        return call(self.programs / "psql", "-XqAt", "-vON_ERROR_STOP=1", login, input=statements)

    def add_account(self, user, password):
        literal = password.replace("'", "''")
        self.sql(f"CREATE USER {user} PASSWORD '{literal}'")

    def kill_sessions(self):
        self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{USER}'")

    def impatient(self):
        limits = ("idle_session", "idle_in_transaction_session", "statement", "lock")
        statements = "".join(f"ALTER ROLE {USER} SET {name}_timeout = '900ms';" for name in limits)
        return self.changed(statements, f"ALTER ROLE {USER} RESET ALL")

    @contextmanager
    def as_replica(self):
        standby = self.data / "standby.signal"
        standby.write_text("")
        standby.chmod(0o666)
        with self.restarted():
            try:
                yield
            finally:
                standby.unlink()

    def write_option_file(self, password=PASSWORD):
        """Return the URL that leaves everything to the files."""
        escaped = password.replace("\\", "\\\\").replace(":", "\\:")
        Path(".pgpass").write_text(f"127.0.0.1:{self.port}:*:{USER}:{escaped}\n")
        Path(".pgpass").chmod(0o600)
        Path(".pg_service.conf").write_text(
            f"[locks]\nhost=127.0.0.1\nport={self.port}\nuser={USER}\ndbname={DATABASE}\n"
        )
        return "postgres://?service=locks"


KINDS = {"mariadb": MariaDb, "mysql": MySql, "postgres": Postgres}

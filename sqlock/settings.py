"""sqlock's options, and the back end that they choose."""

from runutils.common.cli import durations, exits
from runutils.common.cli.exits import Failure
from runutils.common.cli.options import Arguments
from runutils.common.state import gates, keys
from runutils.sqlock import url
from runutils.sqlock.backend import Backend

_NO_URL_HINT = (
    " (name a server with --url mysql://user@host or SQLOCK_URL,"
    " or try --url file:///tmp/locks on one host)"
)


def parse_lease(text: str) -> float:
    # MySQL counts whole seconds, and PostgreSQL's milliseconds overflow at 24 days.
    if not 1 <= (seconds := durations.parse(text)) <= 7 * 86400:
        raise ValueError("it must be from 1s to 7d")
    return seconds


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.gate = gates.Gate(arguments, default="--fail")
        has_url = bool(arguments.text("--url").strip())
        self.server = url.parse(arguments.text("--url") if has_url else "mysql://")
        self.defaults_file = arguments.text("--defaults-file")
        self._hint = "" if has_url or self.defaults_file else _NO_URL_HINT
        self.connect_timeout = arguments.get("--connect-timeout", durations.parse_positive, 10.0)
        self.hold = arguments.get("--hold", durations.parse, 0.0 if self.gate.waits else 1.0)
        self.interval = arguments.get("--interval", durations.parse, 0.0)
        self.counts_failed = arguments.has("--count-failed")
        self.lease = arguments.get("--lease", parse_lease, 60.0)
        # A silent server still keeps others out, but once the lock is gone a second run may start.
        self.grace_if_silent, self.grace_if_gone = (
            min(arguments.get("--grace", durations.parse, default), self.lease / 3)
            for default in (10.0, 1.0)
        )
        self.foreground = arguments.has("--foreground")
        self.stuck = arguments.get("--stuck", durations.parse, None)
        label = self.gate.label
        is_status = arguments.has("--status")
        if is_status and not (label or arguments.operands):
            raise Failure("--status needs a label or a command")
        self.command = arguments.operands if is_status else arguments.command()
        self.key = keys.of_label(label) if label else keys.of_fields(self.command)
        if self.command and "://" in self.command[0]:
            raise Failure("the command looks like a URL; name the server with --url")
        if self.defaults_file and self.server.scheme not in ("mysql", "mariadb"):
            raise Failure("--defaults-file is for mysql:// and mariadb:// only")
        if arguments.has("--lease") and self.server.scheme == "file":
            raise Failure("file:// cannot honour --lease: the file server decides when locks lapse")

    def cannot(self, action: str, error: Exception) -> Failure:
        return Failure(f"cannot {action}: {exits.explain(error)}{self._hint}")

    def connect(self, with_history: bool) -> Backend:
        """Open a session. `with_history` also creates the table for --interval."""
        if self.server.scheme == "file":
            from runutils.sqlock.directory import Directory

            return Directory(self.key, self.server.path)
        if self.server.scheme in ("mysql", "mariadb"):
            from runutils.sqlock.mysql import MySql

            return MySql(self.key, self.lease, self.server, self.defaults_file, with_history)
        from runutils.sqlock.postgres import Postgres

        return Postgres(self.key, self.lease, self.server, with_history)

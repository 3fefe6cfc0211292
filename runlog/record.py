"""What is recorded of a run: its fields, as a line of JSON, and the end of its output."""

import _thread
import os
import pwd
import time

from runutils.common.cli import secrets
from runutils.common.process import loop, stack
from runutils.common.process.reports import Summary
from runutils.common.state import keys
from runutils.common.streams import output
from runutils.common.streams.capture import Capture, Sink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# How much of the output's end is kept.
KEPT = 16 * 1024
# Enough more to recognise a URL whose password is at the cut.
_HELD = KEPT + 1024
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)} | str.maketrans(
    {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
)


def _to_json(value: object) -> str:
    """JSON for the few types in a record. Importing json would take longer than a whole run."""
    if isinstance(value, dict):
        return "{" + ",".join(f'"{name}":{_to_json(each)}' for name, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_to_json, value))}]"
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    return "null" if value is None else str(value)


def to_line(fields: "dict[str, Any]") -> bytes:
    """One line of JSON. A byte that is not UTF-8 becomes an escape from \\udc80 to \\udcff."""
    return f"{_to_json(fields)}\n".encode(errors="backslashreplace")


class Identity:
    """What makes runs one job: a label, or else a command and perhaps its working directory."""

    def __init__(self, label: str, words: list[str]) -> None:
        self.label = label
        # With no label, these words are the job's name in a listing.
        self.command = words if label else keys.with_absolute_programs(words)
        # The first job with this `old_key` inherits the history that is stored under it.
        self.key, self.old_key = keys.of_job(label, words)
        self.directory = None
        if not (label or self.old_key or _names_its_place(words)):
            self.directory = _typed_directory()
        if self.directory:
            self.old_key = self.key
            self.key = keys.of_fields([*words, f"\0directory\0{self.directory}"])


def _names_its_place(words: list[str]) -> bool:
    """Whether a command is the same job in any directory, as `make backup` is not.

    It is if it gives the path of a program of its own, as `nice /opt/backup daily` does, or if it
    has paths and options only, as `rsync -a /from /to` has.
    """
    paths = [word for word in words if word.startswith("/")]
    programs = [path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)]
    if any(os.path.basename(os.path.dirname(path)) != "bin" for path in programs):
        return True
    return bool(paths) and all(word.startswith(("/", "-")) for word in words[1:])


def _typed_directory() -> str | None:
    """The working directory as the shell names it, so that a link to each new release is one."""
    typed = os.environ.get("PWD", "")
    try:
        if os.path.isabs(typed) and os.path.exists(typed) and os.path.samefile(typed, "."):
            return os.path.normpath(typed)
        return os.getcwd()
    except OSError:
        return None  # It has been removed.


class Run:
    """One run, with the fields that docs/formats.md lists. Unusable fields raise an exception."""

    def __init__(self, fields: "dict[str, Any]", started: float) -> None:
        self.label = secrets.masked(fields["label"] or "")
        self.command = secrets.masked_words(fields["command"])
        self.fields = fields | {"label": self.label or None, "command": self.command}
        self.id = str(fields["id"])
        self.outcome = str(fields["outcome"])
        self.status: int | None = fields["status"]
        self.attempts: int | None = fields["attempts"]
        self.seconds, self.waited = (
            None if fields[name] is None else float(fields[name]) for name in ("seconds", "waited")
        )
        self.started, self.ended = started, started + (self.seconds or 0)
        self.is_success = self.outcome in ("ok", "cached")
        self.is_skip = self.outcome == "skipped"
        self.is_failure = not (self.is_success or self.is_skip or self.outcome == "running")
        # A skip by sqlock means that another host had the job.
        self.is_done_elsewhere = fields.get("gate") == "sqlock"
        self.directory: str | None = fields.get("directory")
        self.alert_after = int(fields.get("alert_after", 1))

    @property
    def pid(self) -> int | None:
        """The pid of the runlog that recorded it."""
        digits = self.id.partition("-")[2]
        return int(digits) if digits.isdecimal() else None

    @classmethod
    def begin(cls, identity: Identity, alert_after: int) -> "Run":
        now = time.time()
        started = time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(now % 1 * 1000):03d}Z", time.gmtime(now))
        fields: dict[str, Any] = {
            "label": identity.label,
            "command": identity.command,
            "host": os.uname().nodename,
            "user": _user_name(),
            "started": started,
            **dict.fromkeys(("seconds", "waited", "status", "attempts")),
            "outcome": "running",
            "id": f"{time.time_ns():019d}-{os.getpid()}",
        }
        if identity.directory:
            fields["directory"] = identity.directory
        if alert_after > 1:
            fields["alert_after"] = alert_after
        return cls(fields, now)

    @classmethod
    def parse(cls, line: bytes) -> "Run | None":
        """None for a damaged record."""
        import json
        from datetime import datetime

        try:
            fields = json.loads(line)
            return cls(fields, datetime.fromisoformat(fields["started"]).timestamp())
        except (ValueError, KeyError, TypeError):
            return None

    def name(self) -> str:
        """The job's name in listings."""
        import shlex

        return self.label or shlex.join(self.command)

    def with_fields(self, **changes: object) -> "Run":
        return Run(self.fields | changes, self.started)

    def end(self, status: int, summary: Summary, began: float) -> "Run":
        """The record as it stands now. The run `began` by the monotonic clock."""
        now = time.monotonic()
        outcome = summary.outcome or ("failed" if status else "ok")
        # A replayed failure is no success, and a skipped retry must not hide a failed attempt.
        if (outcome == "cached" and status) or (outcome == "skipped" and summary.attempts):
            outcome = "failed"
        return self.with_fields(
            seconds=round(now - began, 3),
            waited=round((summary.first_start or now) - began, 3),
            status=status,
            attempts=summary.attempts,
            outcome=outcome,
            **({"gate": summary.tool} if outcome == "skipped" else {}),
        )


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


class KeptOutput:
    """The last bytes of both streams, in the order in which they came."""

    def __init__(self) -> None:
        self.is_unsaved = False
        self._kept = b""
        self._mutex = _thread.allocate_lock()

    def capture(self, keeps_result: bool) -> Capture:
        """Copy the streams that we keep: no terminal, and a result only with `keeps_result`."""
        stdout = None
        if not os.isatty(1) and (keeps_result or stack.is_log(1)):
            stdout = _Tee(1, self)
            if output.same_destination(1, 2):
                return Capture(stdout, stdout)  # One pipe for both keeps their order.
        return Capture(stdout, None if os.isatty(2) else _Tee(2, self))

    def keep(self, data: bytes) -> None:
        with self._mutex:
            self._kept = (self._kept + data[-_HELD:])[-_HELD:]
        if not self.is_unsaved:
            self.is_unsaved = True
            loop.start()
            loop.wake()

    def take(self) -> bytes:
        """The kept bytes, with secrets masked. They count as saved from now on."""
        self.is_unsaved = False
        return output.last_bytes(os.fsencode(secrets.masked(os.fsdecode(self._kept))), KEPT)


class _Tee(Sink):
    def __init__(self, destination: int, tail: KeptOutput) -> None:
        super().__init__(destination)
        self._tail = tail

    def write(self, data: bytes) -> None:
        self._tail.keep(data)
        super().write(data)

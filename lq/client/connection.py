"""The one HTTP client: it finds the server that the user named, and sends it requests.

A request is sent once. Its failure has a class that tells the caller whether to repeat it: Busy if
the server asks us to come back, Unreachable if there was no proper answer, and any other Failure if
repeating will not help. After Unreachable, the request may or may not have been done.
"""

import os
import re
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection, IncompleteRead
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, quote_plus, unquote_to_bytes, urlsplit

from runutils.common.cli import exits, messages
from runutils.common.cli.options import Arguments
from runutils.common.system import pipes
from runutils.lq import tokens
from runutils.lq.client.setbacks import Setbacks

Answer = TypeVar("Answer")
Counts = dict[str, int]

STATES = ("waiting", "delayed", "running", "done", "failed")
# How long a server has to answer, beyond any wait that we asked for.
ANSWER_TIMEOUT = 10.0
# A request that changes or lists many lines may stand behind others that do.
BULK_TIMEOUT = 60.0
_RETRY_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5, 2.0)
LONGEST_OUTAGE_MINUTES = 10
_OUTAGE_PAUSE = 0.5
_LONGEST_EXPLANATION = 500
_EXPECTED = "expected one like http://127.0.0.1:8080/QUEUE"
_HINTS = {401: " (set LQ_TOKEN)", 404: " (the URL must end at the queue's name)"}


class Unreachable(exits.Failure):
    """Worth trying again: the server is down, restarting, full, or cannot reach its store."""


class Busy(Unreachable):
    """The server answered, and asks us to come back later."""


class Reply(NamedTuple):
    body: bytes
    # Their names are in lower case.
    headers: dict[str, str]

    @property
    def lines(self) -> list[bytes]:
        return self.body.split(b"\n")[:-1]


def named_queue(arguments: Arguments, takes_more: bool = False) -> tuple["Server", bytes]:
    """Return the server and the queue of the first operand."""
    if not arguments.operands or not arguments.operands[0].strip():
        raise exits.Failure("no queue given (see --help)")
    if len(arguments.operands) > 1 and not takes_more:
        raise exits.Failure("expected one QUEUE (see --help)")
    server, name = locate(arguments.operands[0], tokens.read(arguments))
    if not name:
        raise exits.Failure(f"invalid URL: {_EXPECTED}")
    return server, name


def locate(typed: str, token: bytes) -> tuple["Server", bytes]:
    """Return the server and the queue that `URL/QUEUE` names, or a bare `QUEUE` with $LQ_URL."""
    typed, default = typed.strip(), os.environ.get("LQ_URL", "").strip()
    if "/" in typed or re.search(r":\d+$", typed):
        server = Server(typed, token)
        server.path, _, name = server.path.rpartition("/")
        return server, unquote_to_bytes(name)
    if not default:
        raise exits.Failure(f"invalid URL: {_EXPECTED}, or set LQ_URL")
    return Server(default, token, "LQ_URL"), os.fsencode(typed)


def with_retries(request: Callable[[], Answer], on: type[Unreachable] = Unreachable) -> Answer:
    """Repeat the request for about five seconds, while it fails in that way."""
    for pause in _RETRY_PAUSES:
        try:
            return request()
        except on as error:
            messages.log(f"{error}; trying again")
            time.sleep(pause)
    return request()


def outlasting(
    request: Callable[[], Answer],
    address: str,
    say: Callable[[str], None] = messages.say,
    minutes: float = LONGEST_OUTAGE_MINUTES,
) -> Answer:
    """Repeat the request while the server is away, and say when it goes and when it is back."""
    give_up_at = None
    while True:
        try:
            answer = request()
        except Unreachable as error:
            if give_up_at is None:
                give_up_at = time.monotonic() + 60 * minutes
                say(f"{error}; waiting up to {minutes} minutes while it is away")
            elif time.monotonic() >= give_up_at:
                raise exits.Failure(f"{error}; gave up after {minutes} minutes") from None
            time.sleep(_OUTAGE_PAUSE)
        else:
            if give_up_at is not None:
                say(f"{address} is back")
            return answer


def counts_of(name: bytes, sizes: dict[bytes, int]) -> Counts:
    """Count a queue's lines by state: waiting ones are in NAME, and the rest in NAME.STATE."""
    queues = [name, *(name + b"." + state.encode() for state in STATES[1:])]
    return {state: sizes.get(queue, 0) for state, queue in zip(STATES, queues, strict=True)}


def unfinished(counts: Counts) -> int:
    return counts["waiting"] + counts["delayed"] + counts["running"]


@lru_cache(maxsize=64)
def _path(*segments: bytes) -> str:
    return "/".join(quote(segment, "") for segment in segments)


@lru_cache(maxsize=64, typed=True)
def _parameter(name: str, value: object) -> str:
    """Most of a worker's are the same for each line."""
    return f"{name}={quote_plus(value if isinstance(value, bytes) else str(value))}"


def _as_body(lines: list[bytes]) -> bytes:
    # The server strips a leading BOM and one CR from each line. Start with a blank line and end
    # each with CRLF, so that a line's own BOM or CR survives.
    return b"\r\n".join([b"", *lines, b""])


class _Connection(HTTPConnection):
    """Sends a request in one piece. Given head and body apart, the server would wake for each."""

    def ask(self, method: str, target: str, body: bytes | None, headers: dict[str, bytes]) -> None:
        self._pieces: list[bytes] = []
        self.request(method, target, body, headers)
        request, self._pieces = b"".join(self._pieces), []
        super().send(request)

    def send(self, data: Any) -> None:
        self._pieces.append(data)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class Server:
    """A server's address, and a pool of open connections to it. Any thread may use it."""

    def __init__(self, url: str, token: bytes, source: str = "URL") -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host = parts.hostname or ""
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
            self._host.encode("idna")
        except ValueError:
            raise exits.Failure(f"invalid {source}: bad host or port") from None
        is_http = parts.scheme in ("http", "https") and " " not in self._host
        # A bare port would be read as an IPv4 address, and `http:/x` as a host named http.
        is_typo = self._host.isdigit() or self._host in ("http", "https")
        if not (is_http and self._host) or parts.query or is_typo:
            raise exits.Failure(f"invalid {source}: {_EXPECTED}")
        self.address = parts.netloc.rpartition("@")[2]
        self.path = quote(os.fsencode(parts.path.rstrip("/")), safe="/%")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        token = unquote_to_bytes(os.fsencode(parts.password or "")) or token
        self._headers = {"Authorization": b"Bearer " + token} if token else {}
        self._idle: list[_Connection] = []
        self._stores_seen: set[str] = set()
        self._setbacks: Setbacks | None = None
        self._saying = threading.Lock()
        self.has_gone_back = False

    def watch_for_setback(self, say: Callable[[str], None]) -> None:
        """From now on, say so if the store goes back in time, and set `has_gone_back`."""
        self._setbacks, self._say = Setbacks(), say

    def _judge(self, is_setback: bool | None) -> None:
        """Act on what a reply has shown. None means that it could not tell."""
        if self.has_gone_back or len(self._stores_seen) > 1:
            return
        if is_setback is None:
            # This reply has the history. If it fails, the doubt comes up again with the next.
            with suppress(exits.Failure):
                self.sizes()
        elif is_setback:
            with self._saying:
                if not self.has_gone_back:
                    self.has_gone_back = True
                    loss = "lines may be lost, or run again"
                    self._say(f"the store of {self.address} has gone back in time; {loss}")

    def check_store(self) -> None:
        """Fail if the queues of the latest replies are not those of the first."""
        if len(self._stores_seen) > 1:
            raise exits.Failure(f"{self.address} came back without its queues; lines may be lost")

    def url_of(self, queue: bytes) -> str:
        """Return the queue's URL without the password, for a message."""
        scheme = "https" if self._tls else "http"
        return f"{scheme}://{self.address}{self.path}/{quote(queue, '')}"

    def sizes(self) -> dict[bytes, int]:
        """Return how many lines each queue has."""
        rows = (line.rpartition(b" ") for line in self.request("GET", []).lines)
        try:
            return {name: int(count) for name, _, count in rows}
        except ValueError:
            raise exits.Failure(f"{self.address} does not answer as lq does") from None

    def request(
        self,
        method: str,
        path: list[bytes],
        query: Mapping[str, object] | None = None,
        lines: list[bytes] | None = None,
        *,
        timeout: float = ANSWER_TIMEOUT,
        on_sent: Callable[[socket.socket], None] | None = None,
    ) -> Reply:
        """Send a request, and raise Unreachable or Failure unless the reply is 200."""
        target = f"{self.path}/{_path(*path)}"
        if query:
            target += "?" + "&".join(map(_parameter, query, query.values()))
        body = None if lines is None else _as_body(lines)
        seen = self._setbacks.witness.seen() if self._setbacks else []
        connection = self._connection(timeout)
        try:
            connection.ask(method, target, body, self._headers)
            if on_sent:
                on_sent(connection.sock)
            response = connection.getresponse()
            text = response.read()
        except (OSError, HTTPException) as error:
            connection.close()
            raise self._explain(error) from None
        self._idle.append(connection)
        headers = {name.lower(): value for name, value in response.headers.raw_items()}
        content_type = headers.get("content-type", "text/plain").partition(";")[0].strip().lower()
        # Anything else is the page of a proxy or of another server.
        is_lq = content_type in ("text/plain", "application/json")
        if response.status != 200:
            explanation = os.fsdecode(text[:_LONGEST_EXPLANATION]).strip() if is_lq else ""
            raise self._refusal(response.status, explanation or response.reason)
        if not is_lq:
            raise exits.Failure(f"{self.address} does not answer as lq does")
        if "lq-store" in headers:
            self._stores_seen.add(headers["lq-store"])
        if self._setbacks:
            is_setback = self._setbacks.is_shown_by(headers, seen)
            # A list of queues that lacks its history, as a proxy may send it, settles nothing.
            self._judge(is_setback if path else bool(is_setback))
        return Reply(text, headers)

    def _refusal(self, status: int, explanation: str) -> exits.Failure:
        cause = f"{status} {explanation}"
        if status in (429, 503):
            return Busy(f"{self.address} answered {cause}")
        if status >= 500 or status == 408:
            return Unreachable(f"cannot reach {self.address}: {cause}")
        return exits.Failure(f"{self.address} answered {cause}{_HINTS.get(status, '')}")

    def _explain(self, error: Exception) -> exits.Failure:
        if isinstance(error, ssl.SSLCertVerificationError):
            cause = f"{error.verify_message} (SSL_CERT_FILE names a certificate to trust)"
            return exits.Failure(f"cannot trust {self.address}: {cause}")
        if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            return exits.Failure(f"{self.address} does not speak TLS; try http://")
        if isinstance(error, IncompleteRead):
            return Unreachable(f"the reply of {self.address} broke off")
        cause = getattr(error, "strerror", "") or str(error)
        return Unreachable(f"cannot reach {self.address}: {cause}")

    def _connection(self, timeout: float) -> _Connection:
        """Take an idle connection from the pool, or make one."""
        try:
            connection = self._idle.pop()
        except IndexError:
            if self._tls:
                return _SecureConnection(self._host, self._port, timeout=timeout, context=self._tls)
            return _Connection(self._host, self._port, timeout)
        if connection.sock:
            if timeout != connection.timeout:
                connection.sock.settimeout(timeout)
            if pipes.poll(connection.sock.fileno(), select.POLLIN):
                connection.close()  # The server has closed it, so have it connect again.
        connection.timeout = timeout
        return connection

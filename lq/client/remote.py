"""The HTTP client through which a worker uses one queue on an lq server."""

import http.client
import os
import socket
import ssl
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlencode, urlsplit

from common.cli import exits

# How long a server has to answer, beyond any wait that we asked for.
ANSWER_TIMEOUT = 10.0
TODO, RUNNING, DONE, FAILED = "", ".running", ".done", ".failed"
_HINTS = {401: " (set LQ_TOKEN)", 404: " (the URL must end at the queue's name)"}


class Unreachable(Exception):
    """A request failed but may be retried: the server is down, or cannot reach its store."""


class Reply(NamedTuple):
    lines: list[bytes]
    # The token of the leases granted. A server from before there were holders sends none.
    holder: str


class Remote:
    """A queue on a server, with its .running, .done and .failed queues. It is thread-safe.

    Methods identify those four queues by suffix: TODO, RUNNING, DONE or FAILED.
    """

    def __init__(self, url: str, token: bytes) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            self._host, self._port = parts.hostname or "", parts.port
            self._host.encode("idna")
        except ValueError:
            raise exits.Failure("invalid URL: bad host or port") from None
        base, _, name = parts.path.rstrip("/").rpartition("/")
        is_http = parts.scheme in ("http", "https") and " " not in self._host
        # A bare port would be read as an IPv4 address, and `http:/x` as a host named http.
        is_typo = self._host.isdigit() or self._host in ("http", "https")
        if not (is_http and self._host and name) or parts.query or is_typo:
            raise exits.Failure("invalid URL: expected one like http://127.0.0.1:8080/QUEUE")
        self.address = parts.netloc.rpartition("@")[2]
        self._base = quote(os.fsencode(base), safe="/%")
        self._name = unquote_to_bytes(os.fsencode(name))
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        token = unquote_to_bytes(os.fsencode(parts.password or "")) or token
        self._headers = {"Authorization": b"Bearer " + token} if token else {}
        self._waiting: socket.socket | None = None
        self._is_done_waiting = False

    def lease(
        self, count: int, seconds: float, tries: int, wait: float, among: list[bytes] | None = None
    ) -> Reply:
        """Lease up to `count` lines, waiting up to `wait` seconds if there are none."""
        query: dict[str, object] = {"n": count, "lease": f"{seconds:.9f}", "wait": wait}
        if tries:
            query |= {"tries": tries, "dead": self._name + FAILED.encode()}
        path = f"{self._path(TODO)}/to{self._path(RUNNING)}?{urlencode(query)}"
        return self._request("POST", path, among, wait)

    def stop_waiting(self) -> None:
        """Make a waiting `lease` call, and any later one, return at once.

        Only the sending side of the socket is shut, so lines already leased to us still arrive.
        """
        self._is_done_waiting = True
        if waiting := self._waiting:
            with suppress(OSError):
                socket.socket.shutdown(waiting, socket.SHUT_WR)

    def renew(self, lines: list[bytes], holder: str, seconds: float) -> list[bytes]:
        path = f"{self._path(RUNNING)}/touch?lease={seconds:.9f}{_as(holder, '&')}"
        timeout = min(max(seconds / 3, 1), ANSWER_TIMEOUT)
        return self._request("POST", path, lines, timeout=timeout).lines

    def settle(self, line: bytes, holder: str, target: str) -> bool:
        path = f"{self._path(RUNNING)}/to{self._path(target)}{_as(holder, '?')}"
        return bool(self._request("POST", path, [line]).lines)

    def has(self, queue: str, line: bytes) -> bool:
        return bool(self._request("GET", self._path(queue), [line]).lines)

    def sizes(self) -> dict[str, int]:
        sizes = dict(line.rpartition(b" ")[::2] for line in self._request("GET", "/").lines)
        queues = (TODO, RUNNING, DONE, FAILED)
        try:
            return {queue: int(sizes.get(self._name + queue.encode(), 0)) for queue in queues}
        except ValueError:
            raise exits.Failure(f"{self.address} does not answer as lq does") from None

    def _path(self, queue: str) -> str:
        return "/" + quote(self._name, safe="") + queue

    def _request(
        self,
        method: str,
        path: str,
        lines: list[bytes] | None = None,
        wait: float = 0,
        timeout: float = ANSWER_TIMEOUT,
    ) -> Reply:
        # The server strips a leading BOM and one CR from each line. Start with a blank line and end
        # each with CRLF, so that a line's own BOM or CR survives.
        body = lines and b"\r\n".join([b"", *lines, b""])
        try:
            with closing(self._connect(timeout + wait)) as connection:
                connection.request(method, self._base + path, body, self._headers)
                if wait:
                    self._waiting = connection.sock
                    if self._is_done_waiting:
                        self.stop_waiting()
                reply = connection.getresponse()
                text = reply.read()
        except ssl.SSLCertVerificationError as error:
            cause = f"{error.verify_message} (SSL_CERT_FILE names a certificate to trust)"
            raise exits.Failure(f"cannot trust {self.address}: {cause}") from None
        except (OSError, http.client.HTTPException) as error:
            if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
                raise exits.Failure(f"{self.address} does not speak TLS; try http://") from None
            raise Unreachable(getattr(error, "strerror", None) or str(error)) from None
        if reply.status == 200 and reply.headers.get_content_type() == "text/plain":
            return Reply(text.split(b"\n")[:-1], reply.headers.get("LQ-Holder", ""))
        cause = f"{reply.status} {os.fsdecode(text[:200]).strip() or reply.reason}"
        if reply.status >= 500 or reply.status in (408, 429):
            raise Unreachable(cause)
        hint = _HINTS.get(reply.status, "")
        raise exits.Failure(f"{self.address} answered {cause}{hint}")

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(
                self._host, self._port or 443, timeout=timeout, context=self._tls
            )
        return http.client.HTTPConnection(self._host, self._port or 80, timeout=timeout)


def _as(holder: str, separator: str) -> str:
    return f"{separator}holder={quote(holder)}" if holder else ""

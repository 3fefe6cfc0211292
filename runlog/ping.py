"""Pings, as Healthchecks takes them. The URL is a secret, so no message repeats any of it.

A run sends up to two pings, each on a thread, so that neither holds up the command or the hooks.
With --ping-start, the first goes out once the command itself has started, so a skip sends none.
The last ping waits a little for the first to be answered. Once the run is over the first is not
tried again, as after the end it would look like a new run.
"""

import os
import time
import uuid
from base64 import b64encode
from urllib import error, parse, request

from runutils.common.cli import messages
from runutils.common.process import loop
from runutils.common.process.reports import Reports
from runutils.common.streams.output import last_bytes
from runutils.runlog.record import Run

# For all tries of the last ping together, and for the answer to one try.
TIME_LIMIT, ANSWER_TIMEOUT = 15.0, 10.0
# The pause before each try after the first.
RETRY_PAUSES = (1, 2)
# How long the last ping waits for an answer to /start, so as not to overtake it.
START_TIMEOUT = 3.5
# How long a command whose words name a wrapper has to turn out to be one, as in `nice once -s`.
WRAPPER_TIMEOUT = 2.0
# The wrappers' reports are in a file, which gives no signal when it grows.
POLL_INTERVAL = 0.1
# Healthchecks keeps this much from the start of a body, and errors are at the end.
BODY_LIMIT = 10_000
# Healthchecks ignores such a ping, but answers 200.
_REFUSALS = (b"OK (not found)", b"OK (rate limited)")


class PingFailed(Exception):
    """Its text is safe to show. `may_pass` says whether another try could succeed."""

    def __init__(self, reason: str, *, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


class Pinger:
    """The pings of one run. Call `send_end` when it is over, and `wait` before exiting."""

    def __init__(self, url: str, label: str, reports: Reports | None) -> None:
        """With `reports`, /start is sent once they have shown the command itself start."""
        self._url = url.replace("{label}", parse.quote(os.fsencode(label), safe=""))
        self._lacks_label = "{label}" in url and not label
        self._query = f"rid={uuid.uuid4()}" if reports else ""
        # Why the latest try failed.
        self._fault: str | None = None
        self._deadline: float | None = None
        self._run_is_over, self._start_is_done = loop.Semaphore(), loop.Semaphore()
        self._last_task = loop.Task(self._send_start, reports)

    def send_end(self, run: Run, output: bytes) -> None:
        """Start to send the last ping, with `output` for its body. A skip sends none."""
        self._deadline = loop.deadline_after(TIME_LIMIT)
        self._run_is_over.post()
        if not run.is_skip:
            suffix = "" if run.is_success else f"/{run.status or 'fail'}"
            body = last_bytes(output, BODY_LIMIT)
            self._last_task = loop.Task(self._send_end, suffix, body, needs_thread=False)

    def wait(self) -> None:
        """Wait for the last ping, and report it if it failed."""
        if not loop.wait(lambda: self._last_task.done, loop.remaining(self._deadline)):
            self._fault = "no answer in time"
        elif self._last_task.error:
            self._fault = type(self._last_task.error).__name__  # Its text may quote the URL.
        if self._fault:
            messages.say(f"cannot ping: {self._fault}")

    def _send_start(self, reports: Reports | None) -> None:
        if reports and self._wait_for_start(reports):
            self._send("/start", b"")
        self._start_is_done.post()

    def _wait_for_start(self, reports: Reports) -> bool:
        """Wait until the command itself has started. False if the run ends without that."""
        is_over = False
        while not is_over:
            is_over = self._run_is_over.wait(POLL_INTERVAL)
            summary = reports.summary()
            if not summary.attempts:
                continue
            age = time.monotonic() - summary.first_start
            if is_over or not summary.may_be_wrapper or age >= WRAPPER_TIMEOUT:
                return True
        return False

    def _send_end(self, suffix: str, body: bytes) -> None:
        self._start_is_done.wait(START_TIMEOUT)
        self._send(suffix, body)

    def _send(self, suffix: str, body: bytes) -> None:
        if self._lacks_label:
            self._fault = "{label} in the URL needs --label"
            return
        for pause in (0, *RETRY_PAUSES):
            if pause:
                time.sleep(pause)
                if suffix == "/start" and self._deadline is not None:
                    return  # The run is over.
            try:
                _post(self._url, suffix, self._query, body)
            except PingFailed as failure:
                self._fault = str(failure)
                if not failure.may_pass:
                    return
            else:
                self._fault = None
                return


class _Redirects(request.HTTPRedirectHandler):
    """Follows a redirect with the same body, and with the password only to the same origin.

    urllib's own handler would drop the body, and take the password anywhere.
    """

    def redirect_request(self, old: request.Request, *reply: object) -> request.Request | None:
        *_, location = reply
        new = request.Request(str(location), old.data, old.headers)
        origin = parse.urlsplit(old.full_url)
        if (new.type, new.host) != (origin.scheme, origin.netloc):
            new.remove_header("Authorization")
        return new if new.type in ("http", "https") else None


def _request(url: str, suffix: str, query: str, body: bytes) -> request.Request:
    """A POST to the URL, with `suffix` added to its path and `query` to its query."""
    parts = parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise PingFailed("the URL must begin with http:// or https:// and a host")
    credentials, _, address = parts.netloc.rpartition("@")
    headers = {"User-Agent": "runlog", "Content-Type": "text/plain"}
    if credentials:
        encoded = b64encode(parse.unquote_to_bytes(credentials)).decode()
        headers["Authorization"] = f"Basic {encoded}"
    path = parts.path.rstrip("/") + suffix if suffix else parts.path
    whole_query = "&".join(filter(None, (parts.query, query)))
    target = parse.urlunsplit(("", "", path, whole_query, ""))
    target = parse.quote(os.fsencode(target), safe="/%?&=:@+,;$!*'()[]")
    return request.Request(f"{parts.scheme}://{address}{target}", body, headers)


def _post(url: str, suffix: str, query: str, body: bytes) -> None:
    """Try a ping once. Whatever goes wrong is raised as PingFailed."""
    try:
        ping = _request(url, suffix, query, body)
        with request.build_opener(_Redirects).open(ping, timeout=ANSWER_TIMEOUT) as reply:
            text = reply.read(100).strip()
    except PingFailed:
        raise
    except error.HTTPError as refusal:
        may_pass = refusal.code >= 500 or refusal.code in (408, 429)
        raise PingFailed(f"the server answered {refusal.code}", may_pass=may_pass) from None
    except Exception as fault:
        raise PingFailed(_safe_words(fault), may_pass=isinstance(fault, OSError)) from None
    if text in _REFUSALS:
        raise PingFailed(f"the server answered 200 {text.decode()}")


def _safe_words(fault: Exception) -> str:
    """The system's own words for the fault, or else its type. Other messages may quote the URL."""
    cause = getattr(fault, "reason", fault)
    if isinstance(cause, OSError) and cause.errno and cause.strerror:
        return cause.strerror
    return type(cause).__name__

"""Pings, as Healthchecks takes them. The URL is a secret, so no message repeats any of it."""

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

TIME_LIMIT = 15.0
PAUSES = (0, 1, 2)
ANSWER_TIMEOUT = 10.0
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


class Pinger:
    """Pings go out on threads, one after the other."""

    def __init__(self, url: str, label: str, reports: Reports | None) -> None:
        """With `reports`, /start is sent once they have shown the command itself start."""
        self._url = url.replace("{label}", parse.quote(os.fsencode(label), safe=""))
        self._lacks_label = "{label}" in url and not label
        self._query = f"rid={uuid.uuid4()}" if reports else ""
        self._fault = ""
        self._deadline: float | None = None
        self._over, self._started = loop.Semaphore(), loop.Semaphore()
        self._last = loop.Task(self._send_start, reports)

    def send_end(self, run: Run, output: bytes) -> None:
        self._deadline = loop.deadline_after(TIME_LIMIT)
        self._over.post()
        if not run.is_skip:
            suffix = "" if run.is_success else f"/{run.status or 'fail'}"
            body = last_bytes(output, BODY_LIMIT)
            self._last = loop.Task(self._send_end, suffix, body, needs_thread=False)

    def wait(self) -> None:
        if not loop.wait(lambda: self._last.done, loop.remaining(self._deadline)):
            self._fault = "no answer in time"
        elif self._last.error:
            self._fault = type(self._last.error).__name__  # Its text may quote the URL.
        if self._fault:
            messages.say(f"cannot ping: {self._fault}")

    def _send_start(self, reports: Reports | None) -> None:
        is_over = False
        while reports and not is_over:
            is_over, summary = self._over.wait(POLL_INTERVAL), reports.summary()
            is_unsure = summary.may_be_wrapper and not is_over
            age = time.monotonic() - summary.first_start
            if summary.attempts and not (is_unsure and age < WRAPPER_TIMEOUT):
                self._send("/start", b"")
                break
        self._started.post()

    def _send_end(self, suffix: str, body: bytes) -> None:
        self._started.wait(START_TIMEOUT)
        self._send(suffix, body)

    def _send(self, suffix: str, body: bytes) -> None:
        if self._lacks_label:
            self._fault = "{label} in the URL needs --label"
            return
        for pause in PAUSES:
            if pause:
                time.sleep(pause)
            if suffix == "/start" and pause and self._deadline:
                return  # Coming after the end, it would look like a new run.
            self._fault, is_final = _post(self._url, suffix, self._query, body)
            if is_final:
                return


class _Redirects(request.HTTPRedirectHandler):
    """urllib would drop the body, and take the password anywhere."""

    def redirect_request(self, old: request.Request, *facts: object) -> request.Request | None:
        new = request.Request(str(facts[-1]), old.data, old.headers)
        if (new.type, new.host) != parse.urlsplit(old.full_url)[:2]:
            new.remove_header("Authorization")
        return new if new.type in ("http", "https") else None


def _post(url: str, suffix: str, query: str, body: bytes) -> tuple[str, bool]:
    """Returns what went wrong, if anything, and whether another try would be in vain."""
    try:
        parts = parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            return "the URL must begin with http:// or https:// and a host", True
        credentials, _, address = parts.netloc.rpartition("@")
        headers = {"User-Agent": "runlog", "Content-Type": "text/plain"}
        if credentials:
            encoded = b64encode(parse.unquote_to_bytes(credentials)).decode()
            headers["Authorization"] = f"Basic {encoded}"
        path = parts.path.rstrip("/") + suffix if suffix else parts.path
        target = parse.urlunsplit(("", "", path, "&".join(filter(None, (parts.query, query))), ""))
        target = parse.quote(os.fsencode(target), safe="/%?&=:@+,;$!*'()[]")
        ping = request.Request(f"{parts.scheme}://{address}{target}", body, headers)
        with request.build_opener(_Redirects).open(ping, timeout=ANSWER_TIMEOUT) as reply:
            text = reply.read(100).strip()
    except error.HTTPError as refusal:
        may_pass = refusal.code >= 500 or refusal.code in (408, 429)
        return f"the server answered {refusal.code}", not may_pass
    except Exception as fault:
        cause = getattr(fault, "reason", fault)
        # Only the system's own words: other messages may quote the URL.
        words = cause.strerror if isinstance(cause, OSError) and cause.errno else None
        return words or type(cause).__name__, not isinstance(fault, OSError)
    return f"the server answered 200 {text.decode()}" if text in _REFUSALS else "", True

"""Telling a monitor such as Healthchecks. Its URL is a secret, so no message repeats any of it."""

import os
import time

from common.cli import exits
from common.process import loop
from common.process.reports import Recorder
from runlog.record import Record

TIME_LIMIT = 15.0
PAUSES = (0, 1, 2)
TRY_TIMEOUT = 3.5
# How long a command whose words name a wrapper has to turn out to be one, as in `nice once -s`.
DOUBT = 2.0


class Pinger:
    """Pings go out on threads, one after the other."""

    def __init__(self, url: str, recorder: Recorder | None) -> None:
        """With a recorder, /start is requested once that has seen the command itself start."""
        self._url = url
        self._fault = ""
        self._is_over = False
        self._news = loop.Semaphore()
        self._ready = loop.Semaphore()
        self._last: loop.Task | None = None
        self._deadline: float | None = None
        self._listener = lambda _number, _from_terminal: self._news.post()
        self._recorder = recorder
        if recorder:
            loop.add_listener(self._listener)
            self._last = loop.Task(self._send_start, recorder)
        else:
            self._ready.post()

    def send_end(self, record: Record, body: bytes | None) -> None:
        self._is_over, self._deadline = True, loop.deadline_after(TIME_LIMIT)
        if self._recorder:
            loop.remove_listener(self._listener)
            self._news.post()
        if not record.is_skip:
            suffix = "" if record.is_success else f"/{record.status or 'fail'}"
            self._last = loop.Task(self._send_end, suffix, body)

    def wait(self) -> None:
        last = self._last
        if last and not loop.wait(lambda: last.done, loop.remaining(self._deadline)):
            self._fault = "no answer in time"
        if self._fault:
            exits.say(f"cannot ping: {self._fault}")

    def _send_start(self, recorder: Recorder) -> None:
        try:
            while True:
                was_over, summary = self._is_over, recorder.summary()
                doubt = summary.first_start + DOUBT - time.monotonic() if summary.is_doubtful else 0
                if summary.attempts and (was_over or doubt <= 0):
                    self._send("/start", None)
                    return
                if was_over:
                    return
                self._news.wait(doubt if summary.attempts else None)
        finally:
            self._ready.post()

    def _send_end(self, suffix: str, body: bytes | None) -> None:
        self._ready.wait(TRY_TIMEOUT)
        self._send(suffix, body)

    def _send(self, suffix: str, body: bytes | None) -> None:
        for pause in PAUSES:
            time.sleep(pause)
            if suffix == "/start" and pause and self._is_over:
                return  # Coming after the end, it would look like a new run.
            self._fault, is_final = _request(self._url, suffix, body)
            if is_final:
                return


def _request(url: str, suffix: str, body: bytes | None) -> tuple[str, bool]:
    """Returns what went wrong, if anything, and whether another try would be in vain."""
    # Imported here, as that takes long, and the command has started by now.
    from base64 import b64encode
    from urllib import error, parse, request

    try:
        parts = parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            return "the URL must begin with http:// or https:// and a host", True
        credentials, _, address = parts.netloc.rpartition("@")
        headers = {"User-Agent": "runlog"} | ({"Content-Type": "text/plain"} if body else {})
        if credentials:
            encoded = b64encode(parse.unquote_to_bytes(credentials)).decode()
            headers["Authorization"] = f"Basic {encoded}"
        path = parts.path.rstrip("/") + suffix if suffix else parts.path
        target = parse.urlunsplit(("", "", path, parts.query, ""))
        target = parse.quote(os.fsencode(target), safe="/%?&=:@+,;$!*'()[]")
        ping = request.Request(f"{parts.scheme}://{address}{target}", body, headers)
        request.urlopen(ping, timeout=TRY_TIMEOUT).close()
    except error.HTTPError as refusal:
        return f"the server answered {refusal.code}", refusal.code < 500 and refusal.code != 429
    except Exception as fault:
        cause = getattr(fault, "reason", fault)
        # Only the system's own words: other messages may quote the URL.
        words = cause.strerror if isinstance(cause, OSError) and cause.errno else None
        return words or type(cause).__name__, not isinstance(fault, OSError)
    return "", True

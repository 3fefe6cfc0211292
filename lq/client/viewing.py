"""lq status and wait, which follow the counts of lines."""

import json
import os
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from runutils.common.cli import durations, exits, messages, table
from runutils.common.cli.options import Arguments
from runutils.common.streams import output
from runutils.common.streams.status import Status
from runutils.lq import tokens
from runutils.lq.client import connection
from runutils.lq.client.connection import (
    STATES,
    Busy,
    Counts,
    Server,
    counts_of,
    outlasting,
    unfinished,
)

Queues = dict[bytes, Counts]

_STATUS_HEADINGS = ("QUEUE", *map(str.upper, STATES))
_INTERVAL = 1.0
# The rate is that of the last so many samples.
_SAMPLES = 60
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5


class Sample(NamedTuple):
    """The counts at one time, by the monotonic clock."""

    taken_at: float
    queues: Queues


def _first_sizes(server: Server) -> dict[bytes, int]:
    """Fail at once if no server answers, which may be a typo, but wait for one that is busy."""
    try:
        return server.sizes()
    except Busy:
        return outlasting(server.sizes, server.address)


def run_wait(arguments: Arguments) -> int:
    server, name = connection.named_queue(arguments)
    server.watch_for_setback(messages.say)
    # One reply has all the counts, so a line that is changing state is not missed.
    counts = counts_of(name, _first_sizes(server))
    pause, last_logged = _FIRST_PAUSE, None
    while left := unfinished(counts):
        if left != last_logged:
            messages.log(f"{left} left")
            last_logged = left
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        counts = counts_of(name, outlasting(server.sizes, server.address))
        server.check_store()
    messages.log(f"{counts['done']} done, {counts['failed']} failed")
    if server.has_gone_back:
        return exits.FAILED
    return 1 if counts["failed"] else 0


def run_status(arguments: Arguments) -> int:
    if len(arguments.operands) > 1:
        raise exits.Failure("expected at most one QUEUE (see --help)")
    typed = arguments.operands[0] if arguments.operands else ""
    server, name = _locate(typed, tokens.read(arguments))
    queues = _queues(_first_sizes(server) if arguments.has("--watch") else server.sizes(), name)
    if name and not any(queues[name].values()):
        messages.say(f"no queue named '{os.fsdecode(name)}' at {server.address}")
    if arguments.has("--watch"):
        _watch(server, name, queues, arguments.has("--json"))
    output.write(1, (_as_json if arguments.has("--json") else _table)(queues).encode())
    return 0


def _locate(typed: str, token: bytes) -> tuple[Server, bytes]:
    """Read `URL/NAME/` as a proxy's prefix if a server answers there, and else as a queue."""
    if typed.strip().endswith("/"):
        with suppress(exits.Failure):
            (server := Server(typed.strip(), token)).sizes()
            return server, b""
    return connection.locate(typed, token)


def _queues(sizes: dict[bytes, int], name: bytes) -> Queues:
    """Return the counts of the named queue or, if the name is empty, of every queue."""
    names = [name] if name else sorted(set(map(_base_name, sizes)))
    return {each: counts_of(each, sizes) for each in names}


def _base_name(name: bytes) -> bytes:
    """Return NAME for NAME.running and the like, and any other name as it is."""
    base, _, state = name.rpartition(b".")
    return base if base and os.fsdecode(state) in STATES[1:] else name


def _as_json(queues: Queues) -> str:
    objects = [{"queue": os.fsdecode(name), **counts} for name, counts in queues.items()]
    return json.dumps(objects) + "\n"


def _table(queues: Queues) -> str:
    rows = [(os.fsdecode(name), *counts.values()) for name, counts in queues.items()]
    return _render(_STATUS_HEADINGS, rows)


def _table_with_forecast(oldest: Sample, latest: Sample) -> str:
    seconds = latest.taken_at - oldest.taken_at
    rows = []
    for name, counts in latest.queues.items():
        rate, left = forecast(oldest.queues.get(name, counts), counts, seconds)
        rows.append((os.fsdecode(name), *counts.values(), rate, left))
    return _render((*_STATUS_HEADINGS, "RATE", "LEFT"), rows)


def _render(headings: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> str:
    return table.render([headings, *rows], numbers=range(1, len(headings)))


def forecast(before: Counts, now: Counts, seconds: float) -> tuple[str | None, str | None]:
    """Return the rate at which lines have ended, and how long the rest will take."""
    ended = now["done"] + now["failed"] - before["done"] - before["failed"]
    # A line that was done before, or that is taken by a plain shift, only leaves.
    ended = max(ended, unfinished(before) - unfinished(now))
    if ended <= 0 or seconds <= 0:
        return None, None
    rate = ended / seconds
    shown = f"{rate:.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/m"
    return shown, durations.show(round(unfinished(now) / rate))


def _watch(server: Server, name: bytes, queues: Queues, as_json: bool) -> NoReturn:
    status = Status(1)
    samples: deque[Sample] = deque(maxlen=_SAMPLES)
    while True:
        samples.append(Sample(time.monotonic(), queues))
        text = _table_with_forecast(oldest=samples[0], latest=samples[-1])
        if status.is_live and not as_json:
            status.show(text.split("\n"))
        else:
            output.write(1, (_as_json(queues) if as_json else text + "\n").encode())
        time.sleep(_INTERVAL)
        queues = _queues(outlasting(server.sizes, server.address, status.say), name)

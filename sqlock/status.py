"""sqlock --status: whether the lock is held, and the last run. It takes and creates nothing."""

import json
import time

from runutils.common.cli import durations, exits, messages
from runutils.common.streams import output
from runutils.sqlock import client
from runutils.sqlock.backend import HoldingSession
from runutils.sqlock.keeper import Requests
from runutils.sqlock.settings import Settings


def _timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def show(settings: Settings, as_json: bool) -> int:
    def look_up() -> tuple[HoldingSession | None, float | None]:
        backend = settings.connect(with_history=False)
        return backend.holder(), backend.last_run()

    try:
        found, last_run = Requests().call_within(settings.connect_timeout, look_up)
    except (exits.Failure, OSError) as error:
        raise settings.cannot("tell the status", error) from None
    finally:
        client.close_all()
    holder = found or HoldingSession()
    if as_json:
        fields = {
            "label": settings.gate.label or None,
            "key": settings.key,
            "held": found is not None,
            "host": holder.host,
            "since": _timestamp(holder.since),
            "seconds": None if holder.age is None else round(holder.age, 3),
            "last_run": _timestamp(last_run),
        }
        text = json.dumps(fields)
    else:
        text = "held" if found else "free"
        if holder.host:
            text += f" by {messages.printable(holder.host)}"
        if holder.age is not None:
            text += f" since {_timestamp(holder.since)} ({durations.show(holder.age)})"
        text += f"\nlast counted run: {_timestamp(last_run) or 'none'}"
    output.write(1, f"{text}\n".encode())
    return 0

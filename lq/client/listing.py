"""lq list, which prints a queue's lines and their reports."""

import json
import os
from datetime import datetime
from typing import Any

from runutils.common.cli import messages, table
from runutils.common.cli.options import Arguments, whole_number
from runutils.common.streams import output
from runutils.lq.client import connection

_LIST_HEADINGS = ("STATUS", "ATTEMPTS", "SECONDS", "ENDED", "HOST", "ERROR", "LINE")


def run_list(arguments: Arguments) -> int:
    form = arguments.one_of("--json", "--long")
    most = arguments.get("--lines", whole_number(1), 0)
    server, name = connection.named_queue(arguments)
    path = [name, b"json"] if form else [name]
    query = {"n": most} if most else {}
    text = server.request("GET", path, query, timeout=connection.BULK_TIMEOUT).body
    if form == "--long":
        rows = [_LIST_HEADINGS, *map(_row, json.loads(text))]
        text = table.render(rows, numbers=(1, 2)).encode()
    elif not form and os.isatty(1):
        text = "\n".join(map(messages.printable, os.fsdecode(text).split("\n"))).encode()
    output.write(1, text)
    return 0


def _row(entry: dict[str, Any]) -> tuple[object, ...]:
    status = f"expired x{entry['expiries']}" if entry.get("expiries") else entry["status"]
    seconds = None if entry["seconds"] is None else f"{entry['seconds']:.3f}"
    ended = None
    if entry["ended"]:
        ended = f"{datetime.fromisoformat(entry['ended']).astimezone():%F %T}"
    error_lines = (entry.get("error") or "").strip().splitlines()
    error = error_lines[-1] if error_lines else None
    return status, entry["attempts"], seconds, ended, entry["host"], error, entry["line"]

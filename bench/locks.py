"""sqlock on each back end, over TCP and with a password."""

import os

import pytest

from bench.measure import Row, compared, in_turn
from tests.support.sqlock_servers import KINDS

# The bash sqlock pauses this long on every call. It is not run here.
ORIGINAL = 2.0


def row_for(name, url, client=""):
    os.environ.update(SQLOCK_URL=url, SQLOCK_CLIENT=str(client))
    seconds = in_turn({name: ["sqlock", "--hold", "0", "true"]}, rounds=20)[name]
    return compared(
        f"`sqlock --hold 0 true`, {name}", seconds, "the original's pause", ORIGINAL, 0.1
    )


def sqlock():
    yield row_for("file://", f"file://{os.getcwd()}/locks")
    for name, kind in KINDS.items():
        try:
            server = kind()
        except (pytest.skip.Exception, pytest.fail.Exception) as absence:
            yield Row(f"`sqlock --hold 0 true`, {name}", "not measured", str(absence))
            continue
        try:
            server.create()
            yield row_for(name, server.url(), server.client)
        finally:
            server.destroy()

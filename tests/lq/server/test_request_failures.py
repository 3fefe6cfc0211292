"""A failure that lq cannot undo ends it before a commit. Any other is the request's alone."""

import sys

import pytest

from tests.support.lq_server import Server, raw_request, send_raw

# Runs lq with a method that fails once it has done its work, while the file `fail` exists.
FAILING = """
import builtins, os, pkgutil, sys
from runutils.lq.main import main

owner, name, error = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], getattr(builtins, sys.argv[3])
original = getattr(owner, name)

def fail(*arguments):
    result = original(*arguments)
    if os.path.exists("fail"):
        os.remove("fail")
        raise error("why")
    return result

setattr(owner, name, fail)
del sys.argv[:4]
main()
"""


def fail_a_put(spawn, *step):
    """Return a server that had one line, and its replies to a PUT during which the step fails."""
    server = Server(spawn, "--data", "q.db", through=(sys.executable, "-c", FAILING, *step))
    server.ok("POST", "/q", b"kept")
    with open("fail", "w"):
        pass
    return server, send_raw(server, raw_request("PUT /q", body=b"new"))


@pytest.mark.parametrize(
    ("owner", "name", "error", "cause"),
    [
        ("runutils.lq.server.http:Reader", "feed", "MemoryError", "out of memory"),
        ("runutils.lq.server.body:Body", "feed", "MemoryError", "out of memory"),
        ("runutils.lq.stores.operations:Queues", "drop", "MemoryError", "out of memory"),
        ("runutils.lq.stores.operations:Queues", "insert", "KeyError", "KeyError"),
    ],
)
def test_lq_exits_and_commits_nothing(spawn, owner, name, error, cause):
    server, replies = fail_a_put(spawn, owner, name, error)
    assert (replies, server.wait()) == ([], 125)
    assert cause in server.log.splitlines()[-1]
    server.start()
    assert server.ok("GET", "/q") == b"kept\n"


def test_a_fault_before_the_store_is_500_and_lq_goes_on(spawn):
    server, [reply] = fail_a_put(spawn, "runutils.lq.server.body:Body", "feed", "KeyError")
    assert reply == (500, b"unexpected KeyError: 'why'\n")
    assert server.ok("GET", "/q") == b"kept\n"

"""pytest fixtures that point sqlock at a back end. Each worker has one server of each kind."""

import os
import socket
from contextlib import ExitStack

import pytest

from tests.support.sqlock_servers import KINDS


@pytest.fixture(scope="session")
def database_servers():
    servers = {}
    with ExitStack() as cleanup:

        def server_of(kind):
            if kind not in servers:
                server = KINDS[kind]()
                cleanup.callback(server.destroy)
                server.create()
                servers[kind] = server
            return servers[kind]

        yield server_of


@pytest.fixture
def refusing_port(isolation):
    """A port of ours where nothing listens. It is each client's default, to spare real servers."""
    for name in [name for name in os.environ if name.startswith(("PG", "MYSQL", "MARIADB"))]:
        del os.environ[name]
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        host, port = map(str, reserved.getsockname())
        os.environ.update(MYSQL_HOST=host, MYSQL_TCP_PORT=port, PGHOST=host, PGPORT=port)
        os.environ.update(HOME=os.getcwd(), LC_ALL="C.UTF-8")
        yield int(port)


def point_at(server):
    server.sql("DROP TABLE IF EXISTS sqlock_runs")
    os.environ.update(SQLOCK_URL=server.url(), SQLOCK_CLIENT=server.client)
    return server


@pytest.fixture(params=KINDS)
def lock_server(request, database_servers, refusing_port):
    return point_at(database_servers(request.param))


@pytest.fixture(params=[*KINDS, "file"])
def every_back_end(request, database_servers, refusing_port):
    if request.param == "file":
        os.environ["SQLOCK_URL"] = f"file://{os.getcwd()}/locks"
    else:
        point_at(database_servers(request.param))

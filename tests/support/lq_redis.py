"""A real Redis on loopback, and a proxy. RUNUTILS_REDIS_SERVER may name another, such as Valkey."""

import asyncio
import os
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from select import select

from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from runutils.lq.stores.redis.store import RedisStore
from tests.support.helpers import TIMEOUT, free_port, need, run, wait_until
from tests.support.lq_queues import waiter


def assert_unavailable(reply, *fragments):
    assert (reply.status, reply.body.count(b"\n")) == (503, 1), reply
    for fragment in fragments:
        assert fragment in reply.body.decode()


def assert_serves(server):
    """Both a call and a wake-up get through."""
    client = waiter(server, "/q/shift?wait=1h")
    assert server.ok("POST", "/q", b"x") == b"1\n"
    assert client.reply() == (200, b"x\n")


@contextmanager
def open_store(url):
    """A RedisStore whose operations block until they have their result."""

    async def finish(method, arguments, keywords):
        return await getattr(store, method)(*arguments, **keywords)

    class Blocking:
        def __getattr__(self, method):
            return lambda *arguments, **keywords: runner.run(finish(method, arguments, keywords))

    with asyncio.Runner() as runner:
        store = RedisStore(url, b"lq:")
        runner.run(store.open())
        try:
            yield Blocking()
        finally:
            runner.run(store.close())


class RedisServer:
    """Ready on return, with its files in the current directory. `client` is the test's own."""

    READY = "Ready to accept"

    def __init__(self, spawn, *options, password=None):
        self._spawn, self._password = spawn, password
        self._options = (*options, *(("--requirepass", password) if password else ()))
        # Another process may take the port first.
        assert any(self._starts_on(free_port()) for _ in range(3)), self._log()

    def start(self):
        """Start it again, on the same port, after `kill`."""
        assert self._starts_on(self.port), self._log()

    def kill(self):
        self.process.kill()
        self.process.wait(TIMEOUT)

    def _starts_on(self, port):
        self.port, self.url = port, f"redis://127.0.0.1:{port}"
        program = need(os.environ.get("RUNUTILS_REDIS_SERVER") or "redis-server")
        basics = ("--bind", "127.0.0.1", "--port", str(port), "--save", "")
        with open(f"redis-{port}.log", "w") as log:
            argv = (program, *self._leading_arguments(), *basics, *self._options)
            self.process = self._spawn(*argv, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or self.READY in self._log())
        self.client = Redis(
            "127.0.0.1",
            port,
            password=self._password,
            protocol=2,
            socket_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),
        )
        return self.process.poll() is None

    def _leading_arguments(self):
        return ()

    def _log(self):
        return Path(f"redis-{self.port}.log").read_text()


class Sentinel(RedisServer):
    """Watches the service `jobs`. `settings` are further lines of its configuration."""

    READY = "+monitor"

    def __init__(self, spawn, primary_port, *options, quorum=1, settings=(), password=None):
        self._settings = [
            f"sentinel monitor jobs 127.0.0.1 {primary_port} {quorum}",
            "sentinel down-after-milliseconds jobs 1000",
            "sentinel failover-timeout jobs 3000",
            *settings,
        ]
        super().__init__(spawn, *options, password=password)

    def _leading_arguments(self):
        path = Path(f"sentinel-{self.port}.conf")
        path.write_text("\n".join(self._settings) + "\n")
        return (str(path), "--sentinel")


def make_certificate():
    """Return the options with which Redis uses a new certificate for 127.0.0.1, in `cert`."""
    made = run(
        *(need("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=redis", "-newkey", "ec"),
        *("-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-out", "cert", "-keyout", "key"),
    )
    assert made.returncode == 0, made.stderr
    return ("--tls-cert-file", "cert", "--tls-key-file", "key", "--tls-auth-clients", "no")


class Proxy(socketserver.ThreadingTCPServer):
    """Passes connections to these ports in turn, skipping the dead, within a `with`.

    The next request that holds `doomed` arrives, but its connection is cut in place of the reply.
    """

    daemon_threads = True

    def __init__(self, *ports):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.doomed = None
        self.ports_used = set()
        self._ports = list(ports)
        self._turn = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()

    def lead_to(self, *ports):
        """Send new connections elsewhere, and leave the open ones as they are."""
        with self._turn:
            self._ports = list(ports)

    def finish_request(self, request, _address):
        with self._turn:
            self._ports = ports = [*self._ports[1:], self._ports[0]]
        for port in ports:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)) as server:
                self.ports_used.add(port)
                with suppress(ConnectionError):
                    self._relay(request, server)
                return

    def _relay(self, client, server):
        is_doomed = False
        while True:
            source = select([client, server], [], [])[0][0]
            data = source.recv(65536)
            if not data or (is_doomed and source is server):
                return
            if source is client and self.doomed and self.doomed in data:
                is_doomed, self.doomed = True, None
            (server if source is client else client).sendall(data)

"""A real lq server on loopback, and two ways to ask it. Lines and replies are bytes."""

import http.client
import os
import re
import signal
import socket
import threading
from contextlib import closing
from typing import NamedTuple

from tests.support.helpers import TIMEOUT, need, run, wait_until
from tests.support.sandbox import TRACEBACK

LISTENING = re.compile(r"listening on (https?)://\S+:(\d+)")


class Reply(NamedTuple):
    status: int
    body: bytes


class Client(http.client.HTTPConnection):
    """One keep-alive connection, for one thread. `send_request` and `reply` let it wait."""

    def send_request(self, method, path, body=None, headers=None):
        self.request(method, path, body, headers or {})

    def reply(self):
        response = self.getresponse()
        return Reply(response.status, response.read())

    def ask(self, method, path, body=None, headers=None):
        self.send_request(method, path, body, headers)
        return self.reply()

    def ok(self, method, path, body=None, headers=None):
        """The body of a reply that must be 200."""
        reply = self.ask(method, path, body, headers)
        assert reply.status == 200, reply
        return reply.body

    def __del__(self):
        self.close()


class Server:
    """`lq OPTIONS 0`, ready on return. `through` is a command to run it under, such as prlimit.

    Unless it is given a store or a port it has `--memory`, also when it starts again on its port.
    """

    def __init__(self, spawn, *options, through=(), port=0, **popen_options):
        self._spawn, self._through, self._popen_options = spawn, through, popen_options
        environment = {**os.environ, **popen_options.get("env", {})}
        has_store = {"--data", "--store", "--memory"} & {*options} or environment.get("LQ_STORE")
        self.options = options if has_store or port else ("--memory", *options)
        self.port = port
        self.start()

    def start(self):
        """Start it again, on the same port, after `stop` or `kill`."""
        # The reader owns this pipe, so that the fixture does not close it under a read.
        reading, writing = os.pipe()
        argv = (*self._through, "lq", *self.options, str(self.port))
        self.process = self._spawn(*argv, stderr=writing, **self._popen_options)
        os.close(writing)
        self._said = []
        self._drainer = threading.Thread(target=_drain, args=(reading, self._said), daemon=True)
        self._drainer.start()
        wait_until(lambda: LISTENING.search(self.log) or not self._drainer.is_alive())
        match = LISTENING.search(self.log)
        assert match, self.log
        self.port = int(match[2])
        self.url = f"{match[1]}://127.0.0.1:{self.port}"

    @property
    def log(self):
        """Its stderr since it last started."""
        return os.fsdecode(b"".join(self._said))

    def stop(self, number=signal.SIGTERM):
        """Signal it, and return its exit status."""
        self.process.send_signal(number)
        return self.wait()

    def wait(self):
        status = self.process.wait(TIMEOUT)
        self._drainer.join(TIMEOUT)
        assert TRACEBACK not in self.log, self.log
        return status

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self, number=signal.SIGTERM):
        self.stop(number)
        self.start()

    def client(self):
        return Client("127.0.0.1", self.port, timeout=TIMEOUT)

    def connect(self):
        """A bare socket."""
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT)

    def ask(self, method, path, body=None, headers=None):
        """One request on a connection of its own."""
        with closing(self.client()) as client:
            return client.ask(method, path, body, headers)

    def ok(self, method, path, body=None, headers=None):
        with closing(self.client()) as client:
            return client.ok(method, path, body, headers)

    def identity(self):
        with closing(self.client()) as client:
            client.send_request("GET", "/")
            return client.getresponse().headers["LQ-Store"]

    def curl(self, path, *options, input=None):  # noqa: A002
        """Ask with real curl. The status is 0 if there was no reply."""
        argv = (need("curl"), "-s", "--noproxy", "*", "-w", "%{http_code}", *options)
        output = os.fsencode(run(*argv, self.url + path, input=input).stdout)
        return Reply(int(output[-3:]), output[:-3])


def send_raw(server, data):
    """Send bytes, half-close, and return all the replies."""
    with server.connect() as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return replies(read_to_end(connection))


def raw_request(start, *headers, body=b""):
    length = [f"Content-Length: {len(body)}"] if body else []
    lines = [f"{start} HTTP/1.1", "Host: localhost", *headers, *length, "", ""]
    return os.fsencode("\r\n".join(lines)) + body


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def replies(data):
    found = []
    while data:
        head, _, data = data.partition(b"\r\n\r\n")
        length = int(re.search(rb"Content-Length: (\d+)", head)[1])
        assert len(data) >= length, "the reply is cut off"
        found.append(Reply(int(head.split()[1]), data[:length]))
        data = data[length:]
    return found


def _drain(descriptor, lines):
    with open(descriptor, "rb") as stream:
        for line in stream:
            lines.append(line)


def work(server, *options, script):
    """The words of a worker that runs the script for each line of the queue q."""
    return "lq", "work", *options, f"{server.url}/q", "--", "sh", "-c", script

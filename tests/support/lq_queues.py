"""Steps that the tests of lq's queues share."""

from tests.support.helpers import wait_until


def text(lines):
    return b"".join(line + b"\n" for line in lines)


def numbers(count):
    return [b"%d" % number for number in range(count)]


def contents(server):
    """Every queue's lines, by name."""
    names = (row.rpartition(" ")[0] for row in server.ok("GET", "/").decode().splitlines())
    return {name: server.ok("GET", f"/{name}").split(b"\n")[:-1] for name in names}


def expire(server, name, line):
    """Cut a lease short, and wait until the line has left."""
    assert server.ok("POST", f"/{name}/touch?lease=1ms", line) == line + b"\n"
    wait_until(lambda: not server.ok("GET", f"/{name}", line))


def waiter(server, path, body=None):
    """A client whose POST the server has taken up by the time we return."""
    client = server.client()
    client.ok("GET", "/")
    client.send_request("POST", path, body)
    server.ok("GET", "/")
    return client

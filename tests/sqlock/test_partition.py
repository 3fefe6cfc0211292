"""A real partition: a server and two hosts, each in a network namespace of the test's making."""

import os

import pytest

from tests.support.helpers import finish, need, run
from tests.support.sqlock_holders import SQLOCK, Holder
from tests.support.sqlock_servers import ENVIRONMENT, call

pytest_plugins = ["tests.support.sqlock_plugin"]

SERVER_ADDRESS = "192.0.2.1"


class Host:
    def __init__(self, spawn):
        process = spawn("unshare", "--net", "sh", "-c", "echo ready; exec sleep 600")
        assert process.stdout.readline() == b"ready\n"
        self.pid = process.pid
        self.inside = ["nsenter", f"--target={self.pid}", "--net"]

    def ip(self, *commands):
        call(*self.inside, "ip", "-batch", "-", input="\n".join([*commands, ""]))


@pytest.fixture
def network(spawn):
    """The host of the server, and two others that are linked to it."""
    os.environ["PATH"] += f":{ENVIRONMENT['PATH']}"
    need("nsenter")
    probe = run(need("unshare"), "--net", need("ip"), "link", "add", "type", "veth")
    if probe.returncode:
        pytest.skip(f"cannot make network namespaces: {probe.stderr.strip()}")
    hub, *hosts = Host(spawn), Host(spawn), Host(spawn)
    hub.ip("link set lo up", f"address add {SERVER_ADDRESS}/32 dev lo")
    for number, host in enumerate(hosts):
        address = f"192.0.2.{10 + number}"
        hub.ip(
            f"link add port{number} type veth peer name eth0 netns {host.pid}",
            f"link set port{number} up",
            f"route add {address} dev port{number}",
        )
        host.ip(f"address add {address}/24 dev eth0", "link set eth0 up")
    return hub, *hosts


def test_the_cut_off_command_is_dead_before_the_next_starts(network, lock_server, spawn):
    hub, first, second = network
    os.environ["SQLOCK_URL"] = lock_server.url(host=SERVER_ADDRESS)
    with lock_server.restarted(inside=hub.inside, address=SERVER_ADDRESS):
        # The worst case: it has to be KILLed, after the longest grace that the lease allows.
        holder = Holder(spawn, "--lease=9s", first="trap '' TERM", inside=first.inside)
        check = f"kill -0 {holder.command} 2>/dev/null && echo overlap || echo alone"
        successor = spawn(*second.inside, *SQLOCK, "-wv", "sh", "-c", check, bufsize=0)
        assert successor.stderr.readline() == b"sqlock: waiting for the lock\n"
        hub.ip("link set port0 down")
        assert finish(successor).stdout == "alone\n"
        holder.assert_lost("no answer from the server")

"""lq without Linux's extras, under gVisor, and at a limit on processes."""

import os
import socket
import sys

import pytest

from runutils.common.system import sockets
from tests.support.gvisor import in_gvisor
from tests.support.helpers import assert_complaint, need, outcome, run, sh, wait_until


def with_server(script, options=""):
    """A script that runs this one with a server at $url."""
    return f"""
        mkfifo log; lq {options} 0 2>log &
        trap 'kill $!; wait' EXIT
        exec 3<log; read -r _ _ _ url _ <&3
        {script}
    """


WORK = 'seq 3 | lq add "$url/q" >added && lq work --drain "$url/q" echo'


def test_a_server_that_cannot_tell_users_apart_says_so(imitate):
    imitate("bsd")
    assert_complaint(run("lq", "0"), "lq", "cannot tell who a client is")


def test_a_worker_and_the_metrics_without_proc(imitate):
    imitate("bsd", "nfs")
    script = f'{WORK}; curl -s "$url/-/metrics" | grep -E "^(lq_leases|process_)"'
    result = sh(with_server(script, "--no-auth --data q.db"))
    assert outcome(result) == (0, "1\n2\n3\nlq_leases 0\n", "")


def test_a_worker_under_gvisor_needs_no_token():
    assert outcome(in_gvisor(with_server(WORK))) == (0, "1\n2\n3\n", "")


def test_another_user_is_refused_under_gvisor():
    need("setpriv")
    if os.geteuid() != 0:
        pytest.skip("only root can be another user")
    ask = 'curl -qs -o /dev/null -w "%{http_code}\\n" "$url/"'
    other = "setpriv --reuid 65534 --regid 65534 --clear-groups"
    result = in_gvisor(with_server(f"{ask}; {other} {ask}"))
    assert outcome(result) == (0, "200\n403\n", "")


@pytest.mark.parametrize("platform", ["linux", "freebsd14"])
def test_a_client_that_has_left_is_seen_before_any_read(monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ours = server.accept()[0]
            client.send(b"x")
            assert not sockets.peer_has_closed(ours.fileno())
            assert ours.recv(1) == b"x"
        with ours:
            wait_until(lambda: sockets.peer_has_closed(ours.fileno()))


def test_a_worker_lets_its_commands_finish_when_no_thread_can_start(imitate):
    imitate("full")
    command = """
        if [ $0 = 1 ]; then until [ -e 2 ]; do sleep 0.02; done; : >full; exit; fi
        : >$0
        until [ $0 = 3 ] || lq list $url/q.done | grep -q 1; do sleep 0.02; done
        rm -f full
    """
    script = f"""
        export url; seq 3 | lq add "$url/q" >added
        lq work -j 2 --drain "$url/q" sh -c '{command}' {{}} && lq list "$url/q.done" | sort
    """
    assert outcome(sh(with_server(script))) == (0, "1\n2\n3\n", "")

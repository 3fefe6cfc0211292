"""Everyday work under gVisor, the kernel of many hosted sandboxes."""

import pytest

from tests.support.gvisor import in_gvisor
from tests.support.helpers import await_file, outcome, seq

SECOND_TIME = """sh -c 'echo "attempt $RETRY_ATTEMPT"; cat; [ $RETRY_ATTEMPT = 2 ]'"""
STACKS = {
    "label": ("spew memoize retry prefix -p x -d : -- echo hello", "x:hello\n"),
    "status": ("runlog once spew sh -c 'exit 7'; echo $?", "7\n"),
    "bulk": ("spew watchdog prefix -p '' -d '' seq 200000 | cmp - <(seq 200000)", ""),
    "replay": (f"echo in | spew retry -d0 {SECOND_TIME} 2>/dev/null | cat", "attempt 2\nin\n"),
    "cache": ("for _ in 1 2; do memoize retry sh -c 'echo >>runs; wc -l <runs'; done", "1\n1\n"),
    "lock": ("once -l a sqlock -u file://$PWD/locks --hold 0 echo locked", "locked\n"),
    "skip": (
        "for word in a b; do spew -o f ratelimit -s -l x -i 1h echo $word; done; cat f",
        "a\n",
    ),
    "stall": ("spew watchdog -i 200ms sleep 600 2>/dev/null; echo $?", "143\n"),
}


@pytest.mark.parametrize("fuse", ["1", "0"])
@pytest.mark.parametrize("name", STACKS)
def test_a_stack(name, fuse):
    script, expected = STACKS[name]
    result = in_gvisor(script, env={"RUNUTILS_FUSE": fuse})
    assert (result.returncode, result.stdout) == (0, expected), result.stderr


def test_an_nq_list_runs_in_order():
    script = "seq 9 | nq -q --each sh -c 'echo $0 >>ran'; nq -w --status && cat ran"
    assert outcome(in_gvisor(script)) == (0, seq(9), "")


@pytest.mark.parametrize("submit", ["nq", "echo line | nq --each"])
def test_nq_kills_a_running_job_and_goes_on(submit):
    script = f"""
        job=$({submit} sh -c ': >started; exec sleep 600')
        next=$(nq sh -c 'echo ran >after')
        {await_file("started")}
        nq -k "$job" || exit
        nq -w --status "$job" 2>/dev/null; echo $?
        nq -w --status "$next" && cat after
    """
    assert outcome(in_gvisor(script)) == (0, "143\nran\n", "")


def test_an_lq_worker_drains_a_queue():
    """The sandbox has a loopback of its own, so any port is free."""
    script = """
        echo a-token-for-this-test >token
        lq --data queues.db --token-file token 8000 >log 2>&1 & server=$!
        export LQ_TOKEN=$(cat token) no_proxy=127.0.0.1
        queue=http://127.0.0.1:8000/q
        until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do
            kill -0 $server || { cat log >&2; exit 1; }
            sleep 0.02
        done
        seq 9 | lq add $queue >/dev/null
        lq work -j2 --drain $queue echo | sort
        lq list $queue.done | sort
        kill $server
    """
    result = in_gvisor(script)
    assert (result.returncode, result.stdout) == (0, seq(9) * 2), result.stderr

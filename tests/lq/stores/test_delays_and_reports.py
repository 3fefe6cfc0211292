"""The stored fields that the stores keep beside a line, tried at their common interface."""

import asyncio

import pytest

from runutils.lq.stores.base import Lease, Placement, Take, Wait
from runutils.lq.stores.durable import DurableStore
from runutils.lq.stores.memory import MemoryStore
from runutils.lq.stores.redis.store import RedisStore

pytest_plugins = ["tests.support.lq_stores"]

HOUR = 3600
REPORT = b'{"attempts":1}'


class Opened:
    """A store whose operations block."""

    def __init__(self, runner, make):
        self._runner, self._make = runner, make
        self._store = None
        runner.run(self._open())

    async def _open(self):
        self._store = self._make()
        await self._store.open()

    async def _call(self, name, *arguments, **options):
        outcome = getattr(self._store, name)(*arguments, **options)
        return await outcome if hasattr(outcome, "__await__") else outcome

    def __getattr__(self, name):
        return lambda *given, **options: self._runner.run(self._call(name, *given, **options))

    def reopen(self):
        if type(self._store) is not MemoryStore:
            self.close()
            self._runner.run(self._open())

    def wait_and_take(self, take):
        return self.take(take, Wait(self._runner.get_loop().create_future(), lambda: True))

    def reports(self, name):
        return self.lines(name, None, with_reports=True)


@pytest.fixture(params=["memory", "data", "redis"])
def store(request):
    url = request.param == "redis" and request.getfixturevalue("redis").url
    makers = {
        "memory": MemoryStore,
        "data": lambda: DurableStore("queues.db"),
        "redis": lambda: RedisStore(url, b"lq:"),
    }
    with asyncio.Runner() as runner:
        store = Opened(runner, makers[request.param])
        yield store
        store.close()


def run(store, line, target, **settlement):
    store.take(Take(b"q", b"q.running", lease=Lease(HOUR, holder=b"h"), among=[line]))
    assert store.take(Take(b"q.running", target, holder=b"h", **settlement)) == [line]


def test_first_puts_lines_in_front_in_their_order(store):
    store.add(b"q", [b"a", b"b"])
    assert store.add(b"q", [b"x", b"b", b"y"], Placement(first=True)) == 2
    store.add(b"q", [b"z"], Placement(first=True))
    store.reopen()
    assert store.lines(b"q", None) == [b"z", b"x", b"b", b"y", b"a"]
    assert store.lines(b"q", None, 2) == [b"z", b"x"]


def test_only_new_leaves_out_lines_of_the_related_queues(store):
    ends = [b"", b".running", b".delayed", b".done", b".failed"]
    for end in ends:
        store.add(b"q" + end, [b"in" + end])
    assert store.add(b"q", [*(b"in" + end for end in ends), b"new"], Placement(only_new=True)) == 1
    assert store.lines(b"q", None) == [b"in", b"new"]


def test_a_delayed_line_is_held_back_and_cannot_be_renewed(store):
    store.add(b"q", [b"there"])
    assert store.add(b"q", [b"there", b"later"], Placement(delay=HOUR)) == 1
    store.reopen()
    assert store.sizes() == [b"q 1", b"q.delayed 1"]
    assert store.touch(b"q.delayed", [b"later"], 0.001) == []


def test_a_delay_ends_with_its_report_and_counts_as_no_expiry(store):
    store.add(b"q", [b"a"])
    run(store, b"a", b"q", delay=0.05, report=REPORT)
    store.reopen()
    again = Take(b"q", b"q.running", lease=Lease(0.001, 2, b"q.failed", b"h"), with_reports=True)
    assert store.wait_and_take(again) == [REPORT + b"\ta"]
    assert store.wait_and_take(again) == [REPORT + b"\ta"]
    dead = store.wait_and_take(Take(b"q.failed", with_reports=True))
    assert dead == [b'{"expiries":2}\ta']


def test_a_report_stays_until_the_next_run_or_a_plain_move(store):
    store.add(b"q", [b"a", b"b\tc"])
    run(store, b"a", b"q.failed", report=REPORT)
    run(store, b"b\tc", b"q.failed", report=REPORT)
    store.add(b"q", [b"a"])
    run(store, b"a", b"q.failed")
    store.reopen()
    assert store.reports(b"q.failed") == [b"\ta", REPORT + b"\tb\tc"]
    store.take(Take(b"q.failed", b"q", most=9))
    assert store.reports(b"q") == [b"\ta", b"\tb\tc"]

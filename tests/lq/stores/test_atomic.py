"""A change that cannot be written is undone, and harms no other that shared its commit."""

import asyncio
import itertools
import random
import resource
from asyncio import Future
from contextlib import contextmanager
from pathlib import Path

import pytest

from runutils.lq.stores.base import Lease, Placement, Take, Unavailable, Wait
from runutils.lq.stores.durable import DurableStore
from runutils.lq.stores.memory import MemoryStore
from runutils.lq.stores.queues import Queue
from runutils.lq.stores.reserve import Reserve
from tests.support.lq_queues import numbers

LEASE = Lease(3600, 1, b"q.failed", b"h")
WAITING = Take(b"empty", b"next"), Take(b"next"), Take(b"again", b"q.running", None, LEASE)
OPERATIONS = {
    "add": lambda store: store.add(b"q", [b"3", b"new"]),
    "add for waiters": lambda store: store.add(b"empty", [b"x", b"y"]),
    "add first": lambda store: store.add(b"q.running", [b"new", b"1"], Placement(first=True)),
    "add later": lambda store: store.add(b"q", [b"new", b"5"], Placement(False, 3600, True)),
    "replace": lambda store: store.replace(b"q.running", [b"1", b"new"]),
    "remove": lambda store: store.remove(b"q", [b"3", b"0"]),
    "clear": lambda store: store.clear(),
    "shift": lambda store: store.take(Take(b"q", most=9)),
    "shift one": lambda store: store.take(Take(b"q")),
    "shift the last": lambda store: store.take(Take(b"again")),
    "lease": lambda store: store.take(Take(b"q", b"q.running", 2, LEASE)),
    "settle": lambda store: store.take(Take(b"q.running", b"q.done", holder=b"h", report=b"{}")),
    "retry": lambda store: store.take(Take(b"q.running", b"q", delay=3600)),
    "touch": lambda store: store.touch(b"q.running", [b"1"], 7200, b"h"),
}


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def result(outcome):
    return await outcome if isinstance(outcome, Future) else outcome


async def state(store):
    """Each queue's lines with their reports, and how many lines have a lease."""
    sizes, leases, *_ = await store.statistics()
    lines = {name: await result(store.lines(name, None, with_reports=True)) for name in sizes}
    return lines, leases


async def opened(store):
    await store.open()
    return store


async def prepare(store):
    """Fill the store, and return three waiters, one of them behind a lease."""
    store.add(b"q", numbers(5))
    store.take(Take(b"q", b"q.running", 2, LEASE))
    store.add(b"q.failed", [b"0"])
    store.add(b"again", [b"0"])
    await result(store.add(b"q", [b"0"], Placement(first=True)))
    return [store.take(take, Wait(Future(), lambda: True)) for take in WAITING]


async def assert_stored(store, expected):
    assert await state(store) == expected
    await store.close()
    store = await opened(DurableStore("queues.db"))
    assert await state(store) == expected
    await store.close()


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_that_cannot_be_written_changes_nothing(name):
    async def main():
        store, model = await opened(DurableStore("queues.db")), MemoryStore()
        waiters = await prepare(store)
        await prepare(model)
        with files_limited_to(0), pytest.raises(Unavailable, match="nothing was changed"):
            await OPERATIONS[name](store)
        assert await state(store) == await state(model)
        assert all(isinstance(each.exception(), Unavailable) for each in waiters if each.done())
        # A waiter that shared the failure is gone, and so it is replaced.
        for waiter, take in zip(waiters, WAITING, strict=True):
            if waiter.done():
                store.take(take, Wait(Future(), lambda: True))
        assert await OPERATIONS[name](store) == OPERATIONS[name](model)
        await assert_stored(store, await state(model))

    asyncio.run(main())


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_change_too_large_for_the_disk_fails_alone(name, monkeypatch):
    # As if the room went between the look at the disk and the commit.
    monkeypatch.setattr(Reserve, "admits", lambda *_: True)

    async def main():
        store, model = await opened(DurableStore("queues.db")), MemoryStore()
        waiters, expected = await prepare(store), await prepare(model)
        with files_limited_to(Path("queues.db-wal").stat().st_size + 100_000):
            outcomes = OPERATIONS[name](store), store.add(b"z", numbers(50_000))
            small, large = await asyncio.gather(*outcomes, return_exceptions=True)
        assert (small, type(large)) == (OPERATIONS[name](model), Unavailable)
        for waiter, reply in zip(waiters, expected, strict=True):
            assert await waiter == reply.result() if reply.done() else not waiter.done()
        await assert_stored(store, await state(model))

    asyncio.run(main())


def test_an_expiry_that_cannot_be_written_is_tried_again():
    async def main():
        store = await opened(DurableStore("queues.db"))
        store.add(b"q", [b"x"])
        await store.take(Take(b"q", b"q.running", None, LEASE._replace(seconds=0.01)))
        take, wait = Take(b"q.failed", with_reports=True), Wait(Future(), lambda: True)
        with files_limited_to(0), pytest.raises(Unavailable):
            await store.take(take, wait)
        assert await store.take(take, wait) == [b'{"expiries":1}\tx']
        await assert_stored(store, ({}, 0))

    asyncio.run(main())


def test_takes_pass_over_each_leased_line_once(monkeypatch):
    async def main():
        store, lease = MemoryStore(), Take(b"q", b"r", None, LEASE)
        store.add(b"q", numbers(500))
        store.take(lease._replace(most=500))
        store.add(b"q", numbers(1000))
        looks, is_leased = itertools.count(), Queue.is_leased
        monkeypatch.setattr(Queue, "is_leased", lambda *a: next(looks) < 0 or is_leased(*a))
        for old, new in zip(numbers(500), numbers(1000)[500:], strict=True):
            assert store.take(lease) == [new]
            store.remove(b"r", [old, new])
            assert store.take(lease) == [old]
        assert next(looks) < 5000

    asyncio.run(main())


def test_passing_over_leases_agrees_with_a_plain_search():
    async def main():
        store, chance, pool = MemoryStore(), random.Random(0), numbers(100)
        for _ in range(5000):
            source, some = chance.choice([b"a", b"b"]), chance.sample(pool, 3)
            store.add(source, some, Placement(first=chance.random() < 0.03))
            store.remove(chance.choice([b"r", b"r", b"a"]), chance.sample(pool, 4))
            leased, most = set(store.lines(b"r", None)), chance.randint(1, 2)
            expected = [line for line in store.lines(source, None) if line not in leased][:most]
            assert store.take(Take(source, b"r", most, LEASE)) == expected
        store.clear()
        assert store.memory_used() < 100_000

    asyncio.run(main())

"""The stores in lq's own process: a failure at any step changes nothing and harms nobody else."""

import asyncio
import itertools
import os
import random
import sys
from asyncio import Future
from contextlib import contextmanager
from linecache import getline

import pytest

from lq.stores import base, durable, memory, queue
from lq.stores.base import Lease, Placement, Take, Unavailable, Wait
from tests.support.lq_queues import numbers

STORES = os.path.dirname(base.__file__)
LEASE = Lease(3600, 1, b"q.failed", b"h")
OPERATIONS = {
    "list": lambda store: store.lines(b"q", None, 2, True),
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


@pytest.fixture(autouse=True)
def _fixed(monkeypatch):
    """Deadlines are the same in each trial, and an exit fails the test instead of ending it."""
    monkeypatch.setattr("lq.stores.queues.now", lambda: 1e10)
    for module in (memory, durable):
        monkeypatch.setattr(module, "abort", pytest.fail)


@contextmanager
def failing_at(step):
    """Raise MemoryError before that line, of those that the stores run. Yield [True] if it did."""
    steps, failed = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(STORES):
            return None
        # These only begin a block. Nothing in them can fail, and they are outside its handler.
        if event == "line" and not is_try(frame) and next(steps) == step:
            failed.append(True)
            raise MemoryError
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield failed
    finally:
        sys.settrace(previous)


def is_try(frame):
    return getline(frame.f_code.co_filename, frame.f_lineno).strip() == "try:"


async def result(outcome):
    return await outcome if isinstance(outcome, Future) else outcome


def state(store):
    queues = store.queues.by_name
    for each in queues.values():
        assert list(each) == sorted(each.positions, key=each.positions.get)
    return {
        name: [(line, *each.marks.get(line, queue.NO_MARK)) for line in each]
        for name, each in queues.items()
    }, sum(each.memory for each in queues.values())


def stored(store):
    columns = (
        "expiries, lease_deadline, lease_source, lease_tries, lease_dead, lease_holder, report"
    )
    found = {}
    query = f"SELECT queue, line, {columns} FROM lines ORDER BY position"
    for name, line, *mark in store._data_file._database.execute(query):
        found.setdefault(name, []).append((line, *(queue.NO_MARK if mark[0] is None else mark)))
    return found


def waiting(store, take):
    return store.take(take, Wait(Future(), lambda: True))


async def prepare(store):
    """Fill the store, and return three waiters, one of them behind a lease."""
    store._waiters.clear()
    store.clear()
    store.add(b"q", numbers(5))
    store.take(Take(b"q", b"q.running", 2, LEASE))
    store.add(b"q.failed", [b"0"])
    store.add(b"again", [b"0"])
    await result(store.add(b"q", [b"0"], Placement(first=True)))
    takes = Take(b"empty", b"next"), Take(b"next"), Take(b"again", b"q.running", None, LEASE)
    return [waiting(store, take) for take in takes]


async def open_store(kind):
    if kind == "memory":
        return memory.MemoryStore()
    store = durable.DurableStore("queues.db")
    await store.open()
    store._data_file._database.execute("PRAGMA synchronous = OFF")
    return store


async def assert_same_whichever_step_fails(kind, trial):
    store = await open_store(kind)
    _, expected = await trial(store, -1)
    for step in itertools.count():
        failed, found = await trial(store, step)
        assert found == expected, step
        if not failed:
            break
    assert step > 10
    await store.close()


@pytest.mark.parametrize("kind", ["memory", "data"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_that_fails_at_any_step_changes_nothing(kind, name):
    async def trial(store, step):
        waiters = await prepare(store)
        neighbour = store.add(b"other", [b"x"])
        before = state(store)
        try:
            with failing_at(step) as failed:
                outcome = OPERATIONS[name](store)
        except MemoryError:
            assert state(store) == before
            assert await result(neighbour) == 1
            assert kind == "memory" or stored(store) == before[0]
            assert not any(waiter.done() for waiter in waiters)
            outcome = OPERATIONS[name](store)
        replies = [await result(outcome), await result(neighbour)]
        assert kind == "memory" or stored(store) == state(store)[0]
        return failed, (replies, state(store), [each.done() and each.result() for each in waiters])

    asyncio.run(assert_same_whichever_step_fails(kind, trial))


def test_a_commit_that_fails_at_any_step_still_serves_those_who_shared_it():
    async def trial(store, step):
        waiters = await prepare(store)
        outcomes = [OPERATIONS[name](store) for name in ("add for waiters", "settle", "replace")]
        with failing_at(step) as failed:
            for _ in range(durable._TURNS_PER_COMMIT):
                await asyncio.sleep(0)
        replies = await asyncio.gather(*outcomes, *waiters[:2])
        assert stored(store) == state(store)[0]
        return failed, (replies, state(store)[0][b"q.done"], state(store)[0][b"empty"])

    asyncio.run(assert_same_whichever_step_fails("data", trial))


@pytest.mark.parametrize("kind", ["memory", "data"])
def test_an_expiry_that_fails_at_any_step_is_tried_again(kind, monkeypatch):
    monkeypatch.setattr(memory, "_EXPIRY_BACKOFF", 0)

    async def main():
        store = await open_store(kind)
        for step in itertools.count():
            monkeypatch.setattr(memory, "now", lambda: 1e10)
            store.clear()
            store.add(b"q", [b"x"])
            await result(store.take(Take(b"q", b"q.running", None, Lease(1e-4, 1, b"q.failed"))))
            waiter = waiting(store, Take(b"q.failed", with_reports=True))
            monkeypatch.setattr(memory, "now", lambda: 1e10 + 1)
            store._no_expiry_before = 0
            store._expiry_timer.cancel()
            with failing_at(step) as failed:
                memory.insist(store._on_timer)
            assert await waiter == [b'{"expiries":1}\tx']
            assert state(store) == ({}, 0)
            store._no_expiry_before = 0
            if not failed:
                break
        assert step > 10
        await store.close()

    asyncio.run(main())


def test_a_change_that_cannot_be_written_fails_alone_and_reads_nothing():
    async def main():
        store = await open_store("data")
        database, statements = store._data_file._database, []
        database.execute("PRAGMA max_page_count = 10")
        database.set_trace_callback(statements.append)
        outcomes = [store.add(b"q", lines) for lines in ([b"a"], numbers(9000), [b"b"])]
        first, large, last = await asyncio.gather(*outcomes, return_exceptions=True)
        assert (first, type(large), last) == (1, Unavailable, 1)
        assert not [statement for statement in statements if "SELECT" in statement]
        assert store.lines(b"q", None) == [b"a", b"b"]
        assert stored(store) == state(store)[0]
        assert database.execute("PRAGMA fullfsync").fetchone() == (1,)
        await store.close()

    asyncio.run(main())


def test_takes_pass_over_each_leased_line_once(monkeypatch):
    async def main():
        store, lease = memory.MemoryStore(), Take(b"q", b"r", None, LEASE)
        store.add(b"q", numbers(500))
        store.take(lease._replace(most=500))
        store.add(b"q", numbers(1000))
        looks, is_leased = itertools.count(), queue.Queue.is_leased
        monkeypatch.setattr(queue.Queue, "is_leased", lambda *a: next(looks) < 0 or is_leased(*a))
        for old, new in zip(numbers(500), numbers(1000)[500:], strict=True):
            assert store.take(lease) == [new]
            store.remove(b"r", [old, new])
            assert store.take(lease) == [old]
        assert next(looks) < 5000

    asyncio.run(main())


def test_passing_over_leases_agrees_with_a_plain_search():
    async def main():
        store, chance, pool = memory.MemoryStore(), random.Random(0), numbers(100)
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

"""Random requests, put to each store and to a plain model of ordered sets."""

import random
import signal
from dataclasses import dataclass

import pytest

from tests.support.lq_queues import contents, expire, numbers, text

pytest_plugins = ["tests.support.lq_stores"]

NAMES = ["a", "b", "c"]
LINES = [*numbers(5), b"\xff \xfe"]
STEPS = 500


@dataclass
class Entry:
    expiries: int = 0
    # Its source, tries and dead queue.
    lease: tuple | None = None
    holder: str = ""


class Trial:
    """Each step changes the model, and checks the server's reply against it."""

    def __init__(self, server, seed):
        self.server = server
        self.client = server.client()
        self.random = random.Random(seed)
        self.queues = {name: {} for name in NAMES}
        # The holders granted so far, and the one that the last reply named.
        self.holders = ["stranger"]
        self.granted = None

    def check(self, method, path, lines, expected):
        print(method, path, lines)
        self.client.send_request(method, path, lines and text(lines))
        response = self.client.getresponse()
        reply, self.granted = response.read(), response.headers["LQ-Holder"]
        assert response.status == 200
        assert reply == (b"%d\n" % expected if isinstance(expected, int) else text(expected))

    def some_lines(self):
        return self.random.choices(LINES, k=self.random.randint(1, 4))

    def select(self, name):
        """No body or some lines, and which of the queue's lines that means."""
        given = self.random.choice([None, self.some_lines()])
        queue = self.queues[name]
        return given, [line for line in dict.fromkeys(given or queue) if line in queue]

    def select_held(self, name):
        """As `select`, but sometimes for one holder. Also returns the query that says so."""
        given, found = self.select(name)
        if self.random.random() < 0.7:
            return given, found, ""
        queue = self.queues[name]
        present = [entry.holder for entry in queue.values() if entry.holder]
        holder = self.random.choice([*present, self.random.choice(self.holders)])
        return given, [line for line in found if queue[line].holder == holder], f"&holder={holder}"

    def insert(self, name, lines):
        before = len(self.queues[name])
        for line in lines:
            self.queues[name].setdefault(line, Entry())
        return len(self.queues[name]) - before

    def add(self, name):
        lines = self.some_lines()
        self.check("POST", f"/{name}", lines, self.insert(name, lines))

    def replace(self, name):
        lines, self.queues[name] = self.some_lines(), {}
        self.check("PUT", f"/{name}", lines, self.insert(name, lines))

    def get(self, name):
        self.check("GET", f"/{name}", *self.select(name))

    def remove(self, name):
        given, found, query = self.select_held(name)
        for line in found:
            del self.queues[name][line]
        self.check("DELETE", f"/{name}?{query}", given, len(found))

    def clear(self, _name):
        self.check("DELETE", "/", None, sum(map(len, self.queues.values())))
        self.queues = {name: {} for name in NAMES}

    def shift(self, name):
        most = self.random.randint(1, 2)
        found = list(self.queues[name])[:most]
        for line in found:
            del self.queues[name][line]
        self.check("POST", f"/{name}/shift?n={most}", None, found)

    def transfer(self, source, target, terms=""):
        """The entries that the moved lines had."""
        given, found, query = self.select_held(source)
        if terms:
            found = [line for line in found if not self.queues[target].get(line, Entry()).lease]
        terms += query
        most = self.random.choice([None, 2, 5])
        found = found[: most or (None if given else 1)]
        entries = {line: self.queues[source].pop(line) for line in found}
        self.insert(target, found)
        self.check(
            "POST", f"/{source}/to/{target}?{terms}" + f"&n={most}" * bool(most), given, found
        )
        return entries

    def move(self, name):
        self.transfer(name, self.random.choice(NAMES))

    def lease(self, name):
        # An expiry shows only as the line leaves, so it must lead to another queue.
        target, dead = self.random.sample([other for other in NAMES if other != name], 2)
        tries = self.random.choice([0, 1, 2, 2, 3])
        terms = "lease=1h" + f"&tries={tries}&dead={dead}" * bool(tries)
        for line, old in self.transfer(name, target, terms).items():
            expiries = 0 if old.lease else old.expiries
            self.queues[target][line] = Entry(expiries, (name, tries, dead), self.granted)
            self.holders.append(self.granted)

    def touch(self, name):
        given, found, query = self.select_held(name)
        if given:
            leased = [line for line in found if self.queues[name][line].lease]
            self.check("POST", f"/{name}/touch?lease=2h{query}", given, leased)

    def expire(self, name):
        for line in [line for line, entry in self.queues[name].items() if entry.lease][:3]:
            print("expire", name, line)
            expire(self.client, name, line)
            entry = self.queues[name].pop(line)
            source, tries, dead = entry.lease
            is_dead = 0 < tries <= entry.expiries + 1
            self.insert(dead if is_dead else source, [line])
            if not is_dead and not self.queues[source][line].lease:
                self.queues[source][line].expiries = entry.expiries + 1

    def step(self):
        weights = {
            self.add: 10,
            self.replace: 2,
            self.get: 3,
            self.remove: 3,
            self.clear: 0.3,
            self.shift: 3,
            self.move: 6,
            self.lease: 30,
            self.touch: 4,
            self.expire: 40,
        }
        (action,) = self.random.choices(list(weights), list(weights.values()))
        action(self.random.choice(NAMES))

    def restart(self):
        self.server.restart(self.random.choice([signal.SIGTERM, signal.SIGKILL]))
        self.client = self.server.client()

    def compare(self):
        expected = {name: list(queue) for name, queue in self.queues.items() if queue}
        assert contents(self.client) == expected


@pytest.mark.parametrize("seed", range(3))
def test_the_store_agrees_with_the_model(lq, seed):
    trial = Trial(lq, seed)
    for step in range(1, STEPS):
        trial.step()
        if lq.is_durable and step % 100 == 0:
            trial.restart()
        trial.compare()

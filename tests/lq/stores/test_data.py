"""The data file: where it is, crashes, full disks, and files that must be left alone."""

import asyncio
import http.client
import itertools
import os
import re
import resource
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from runutils.lq.stores.base import Take
from runutils.lq.stores.durable import DurableStore
from tests.support.helpers import assert_complaint, free_port, need, run, wait_until
from tests.support.lq_queues import contents, expire, numbers, text, waiter
from tests.support.lq_server import Server

FORMAT_1 = Path(__file__).parents[2] / "data" / "lq-format-1.db"
FORMAT_2 = FORMAT_1.with_name("lq-format-2.db")
FILE = Path("queues.db")


@pytest.fixture
def server(spawn):
    return Server(spawn, "--data", FILE)


@pytest.mark.parametrize("state", ["", "state"])
def test_by_default_each_address_and_port_has_a_private_file(spawn, state):
    home, port = Path.cwd(), free_port()
    env = {"HOME": str(home), "XDG_STATE_HOME": state and str(home / state)}
    server = Server(spawn, port=port, env=env, umask=0)
    path = home / (state or ".local/state") / f"lq/{os.uname().nodename}-127.0.0.1-{port}.db"
    assert f"'{path}'" in server.log
    server.ok("POST", "/q", b"x")
    kept = [each for each in path.parent.iterdir() if each.suffix != ".lock"]
    assert [each.stat().st_mode & 0o777 for each in kept] == [0o600] * 4
    assert "127.0.0.2-" in Server(spawn, "--bind", "127.0.0.2", port=port, env=env).log
    server.kill()
    assert Server(spawn, "--bind", "localhost", port=port, env=env).ok("GET", "/q") == b"x\n"


def test_port_0_and_memory_keep_no_file(spawn):
    env = {"XDG_STATE_HOME": os.getcwd()}
    assert "in memory" in Server(spawn, "--memory", port=free_port(), env=env).log
    assert "in memory" in os.fsdecode(spawn("lq", "0", env=env).stderr.readline())
    assert os.listdir() == []


def test_with_no_writable_home_lq_names_the_choices():
    Path("file").touch()
    result = run("lq", str(free_port()), env={"XDG_STATE_HOME": os.path.abspath("file")})
    assert_complaint(result, "lq", "--data FILE, or --memory")


@pytest.mark.parametrize("sample", [None, FORMAT_1, FORMAT_2])
def test_the_identity_stays_with_the_file(spawn, sample):
    if sample:
        shutil.copy(sample, FILE)
    server = Server(spawn, "--data", FILE)
    first = server.identity()
    server.restart(signal.SIGKILL)
    assert server.identity() == first
    server.stop()
    FILE.rename("moved.db")
    server.start()
    assert server.identity() != first == Server(spawn, "--data", "moved.db").identity()


def test_a_change_is_synced_before_it_is_acknowledged(spawn):
    # With -D, lq itself is the process that we start and stop.
    calls = "trace=pwrite64,fsync,fdatasync,sendto,sendmsg"
    strace = need("strace"), "-Dfy", "-e", calls, "-o", "trace"
    server = Server(spawn, "--data", FILE, through=strace)
    for line in numbers(3):
        server.ok("POST", "/q", line)
    wait_until(lambda: Path("trace").read_text().count("HTTP/1.1 200") == 3)
    for before_reply in Path("trace").read_text().split("HTTP/1.1 200")[:-1]:
        assert re.findall(r"(\w+)\(\d+<.*-wal>", before_reply)[-1] in ("fsync", "fdatasync")


def test_kill_under_load_loses_nothing_acknowledged(server):
    added, moved, shifted = [], [], []

    def keep_asking(step):
        client = server.client()
        with suppress(OSError, http.client.HTTPException):
            while True:
                step(client)

    def add(client):
        number = next(serial)
        pair = [b"%da" % number, b"%db" % number]
        assert client.ok("POST", "/todo", text(pair)) == b"2\n"
        added.extend(pair)

    def move(client):
        moved.extend(client.ok("POST", "/todo/to/done?wait=1h").split())

    def shift(client):
        shifted.extend(client.ok("POST", "/stock/shift").split())

    serial = itertools.count()
    server.ok("POST", "/stock", text(numbers(20_000)))
    for goal in (300, 600, 900):
        with ThreadPoolExecutor(6) as pool:
            clients = pool.map(keep_asking, [add, add, add, move, move, shift])
            try:
                wait_until(lambda goal=goal: len(added) > goal and moved and shifted)
            finally:
                server.kill()
            list(clients)
        server.start()
        queues = contents(server)
        kept = queues.get("todo", []) + queues["done"]
        assert len(kept) == len(set(kept))
        assert set(added) <= set(kept)
        assert {line[:-1] + half for line in kept for half in (b"a", b"b")} == set(kept)
        assert set(moved) <= set(queues["done"])
        assert set(shifted).isdisjoint(queues["stock"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_leases_and_expiries_outlive_the_server(server, number):
    server.ok("POST", "/a", b"x")
    for home in ("a", "c"):
        server.ok("POST", "/a/to/b?lease=1h&tries=2&dead=c")
        server.restart(number)
        assert contents(server) == {"b": [b"x"]}
        expire(server, "b", b"x")
        server.restart(number)
        assert contents(server) == {home: [b"x"]}


def test_a_restored_lease_expires_unprompted(server):
    server.ok("POST", "/a", b"x")
    server.ok("POST", "/a/to/b?lease=300ms")
    server.restart(signal.SIGKILL)
    wait_until(lambda: server.ok("GET", "/") == b"a 1\n")


def test_a_file_of_format_1_opens(spawn):
    """Never regenerate it. `leased` is on its last try, under a lease of a thousand years."""
    shutil.copy(FORMAT_1, FILE)
    server = Server(spawn, "--data", FILE)
    wait_until(lambda: server.ok("GET", "/todo", b"overdue"))
    assert contents(server) == {
        "todo": [b"first", b"caf\xe9", b"expired once", b"overdue"],
        "running": [b"leased"],
    }
    server.ok("POST", "/todo/to/running?lease=1h&tries=2&dead=dead", b"first\nexpired once")
    for line in (b"first", b"expired once", b"leased"):
        expire(server, "running", line)
    assert contents(server) == {
        "todo": [b"caf\xe9", b"overdue", b"first"],
        "dead": [b"expired once", b"leased"],
    }


def ask_file(query):
    with closing(sqlite3.connect(FILE)) as database:
        return database.execute(query).fetchall()


def test_a_migrated_lease_is_a_lease_that_no_token_matches():
    async def main():
        store = DurableStore(str(FILE))
        await store.open()
        for holder in (b"", b"token"):
            assert store.take(Take(b"running", among=[b"leased"], holder=holder)) == []
        assert await store.touch(b"running", [b"leased"], 3600) == [b"leased"]
        await store.close()

    shutil.copy(FORMAT_1, FILE)
    for _ in ("migrated", "reopened"):
        asyncio.run(main())
        assert ask_file("PRAGMA user_version") == [(3,)]


def test_a_migration_that_fails_leaves_format_1():
    shutil.copy(FORMAT_1, FILE)
    ask_file("CREATE TRIGGER stop BEFORE UPDATE ON lines BEGIN SELECT raise(FAIL, 'stop'); END")
    before = ask_file("SELECT * FROM lines")
    assert_complaint(run("lq", "--data", FILE, "0"), "lq", "stop")
    assert ask_file("PRAGMA user_version") == [(1,)]
    assert ask_file("SELECT * FROM lines") == before


def test_a_file_of_format_2_opens():
    """Never regenerate it. Its lease and its delay last a thousand years."""

    async def main():
        store = DurableStore(str(FILE))
        await store.open()
        names = (row.split()[0] for row in store.sizes())
        assert {name: store.lines(name, None, with_reports=True) for name in names} == {
            b"todo": [b"\tfirst", b"\tcaf\xe9", b"\texpired once"],
            b"todo.running": [b"\tleased"],
            b"todo.delayed": [b'{"attempts":1}\tretried'],
            b"todo.failed": [b'{"status":3}\tfailed'],
        }
        assert store.queues.by_name[b"todo"].states[b"expired once"].expiries == 1
        assert store.queues.by_name[b"todo.delayed"].states[b"retried"].source == b"todo"
        assert store.touch(b"todo.delayed", [b"retried"], 1) == []
        assert store.remove(b"todo.running", None, b"another") == 0
        assert await store.remove(b"todo.running", None, b"holder") == 1
        await store.close()

    shutil.copy(FORMAT_2, FILE)
    asyncio.run(main())


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("deletion", [("DELETE", "/q"), ("POST", "/q/shift?n=2999")])
def test_the_file_gives_its_space_back(spawn, is_migrated, deletion):
    if is_migrated:
        shutil.copy(FORMAT_1, FILE)
    server = Server(spawn, "--data", FILE)
    server.ok("POST", "/q", text(line.ljust(900, b"x") for line in numbers(3000)))
    server.ok("POST", "/later", b"x")
    assert sum(map(len, files().values())) > 2_000_000
    server.ok(*deletion)
    assert sum(map(len, files().values())) < 100_000
    server.restart(signal.SIGKILL)
    assert server.ok("GET", "/later") == b"x\n"


def limit_files(server, size):
    """A limit on the size of files stands in for a full disk."""
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_changes_nothing_and_is_survived(server):
    server.ok("POST", "/a", b"1\n2\n3")
    server.ok("POST", "/a/to/b?lease=1h")
    before = contents(server)
    limit_files(server, 0)
    for request in [
        ("POST", "/new", b"x"),
        ("PUT", "/a", b"x"),
        ("DELETE", "/a", b"2"),
        ("DELETE", "/"),
        ("POST", "/a/shift"),
        ("POST", "/a/to/b?lease=1ms"),
        ("POST", "/b/to/a"),
        ("POST", "/b/touch?lease=1ms", b"1"),
    ]:
        status, body = server.ask(*request)
        assert (status, body.count(b"\n")) == (503, 1)
        assert b"nothing was changed" in body
        assert contents(server) == before
    assert server.log.count("cannot write the data file") == 1
    limit_files(server, resource.RLIM_INFINITY)
    expire(server, "b", b"1")
    server.restart(signal.SIGKILL)
    assert contents(server) == {"a": [b"2", b"3", b"1"]}


def test_a_small_change_fits_after_a_large_one_did_not(server):
    limit_files(server, 200_000)
    assert server.ask("POST", "/q", text(numbers(100_000))).status == 503
    assert server.ok("POST", "/q", b"x") == b"1\n"
    server.restart(signal.SIGKILL)
    assert contents(server) == {"q": [b"x"]}


def test_a_waiter_gets_no_line_that_was_not_stored(server):
    client = waiter(server, "/q/shift?wait=1h")
    limit_files(server, 0)
    assert server.ask("POST", "/q", b"x").status == 503
    assert client.reply().status == 503
    assert contents(server) == {}


def test_an_expiry_waits_for_room_on_the_disk(server):
    server.ok("POST", "/a", b"x")
    server.ok("POST", "/a/to/b?lease=1s")
    limit_files(server, 0)
    wait_until(lambda: "cannot write" in server.log)
    assert server.ok("GET", "/b") == b"x\n"
    limit_files(server, resource.RLIM_INFINITY)
    assert server.ok("POST", "/a/shift?wait=1h") == b"x\n"


def files():
    """Those that hold data: not the lock, the reserve, an empty log, or SQLite's index of it."""
    paths = (path for path in Path().iterdir() if path.is_file() and path.stat().st_size)
    kept = (path for path in paths if not path.name.endswith(("-shm", ".reserve")))
    return {path.name: path.read_bytes() for path in kept}


def assert_refused(cause, path=FILE):
    before = files()
    result = run("lq", "--data", path, "0")
    assert_complaint(result, "lq", cause)
    assert f"'{path}'" in result.stderr
    assert files() == before


def test_a_file_in_use_is_refused_by_any_name(server):
    server.ok("POST", "/q", b"x")
    os.symlink(FILE, "symbolic")
    assert_refused("another lq is using it")
    assert_refused("another lq is using it", "symbolic")
    assert server.ok("POST", "/q", b"y") == b"1\n"


def test_foreign_files_are_refused():
    Path("list.txt").write_text("a list of lines\n")
    assert_refused("not lq's", "list.txt")
    with closing(sqlite3.connect(FILE)) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE lines (line)")
    assert_refused("not lq's")
    assert sorted(os.listdir()) == ["list.txt", FILE.name]


def test_paths_that_are_no_file_are_refused():
    os.mkfifo("fifo")
    for path in (".", "fifo", ""):
        assert_refused("not a regular file", path)
    assert_refused("No such file or directory", "missing/queues.db")
    assert os.listdir() == ["fifo"]


def test_an_empty_file_is_a_new_one(spawn):
    FILE.touch()
    assert Server(spawn, "--data", FILE).ok("POST", "/q", b"x") == b"1\n"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PRAGMA user_version = 4", "upgrade lq"),
        ("PRAGMA user_version = 0", "damaged"),
        ("DROP TABLE lines", "no such table"),
        ("UPDATE lines SET line = 7", "damaged"),
        ("UPDATE lines SET line = x'61'", "damaged"),
        ("UPDATE lines SET lease_deadline = 'soon'", "damaged"),
        ("UPDATE lines SET lease_source = NULL", "damaged"),
    ],
)
@pytest.mark.parametrize("crashed", [False, True])
def test_a_newer_or_altered_file_is_refused(script, cause, crashed):
    shutil.copy(FORMAT_1, FILE)
    with closing(sqlite3.connect(FILE)) as database:
        database.executescript(script)
        as_a_crash_leaves_them = files()
    if crashed:
        for name, data in as_a_crash_leaves_them.items():
            Path(name).write_bytes(data)
    assert_refused(cause)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:80],
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + b"\xff" * (len(data) - 100),
        lambda data: data[:-8192] + bytes(8192),
    ],
    ids=["only a header", "cut in half", "overwritten", "zeroed at the end"],
)
def test_a_damaged_file_is_refused(server, damage):
    server.ok("POST", "/q", text(numbers(3000)))
    server.stop()
    FILE.write_bytes(damage(FILE.read_bytes()))
    assert_refused("cannot use the data file")

"""lq: shifts beside Redis and beanstalkd, adding a million lines, memory, and the worker."""

import re
import select
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from bench.measure import (
    Row,
    compared,
    in_turn,
    megabytes,
    missing,
    output_of,
    shell,
    show,
    sized,
    write_lines,
)
from tests.support.helpers import free_port, wait_until

LINES = 1_000_000
CLIENTS = "32"
ROUNDS = 3


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def lq(*options):
    with running("lq", *options, "0") as server:
        yield server, re.search(r"http://\S+", server.stderr.readline().decode())[0]


@contextmanager
def redis(*options):
    port = str(free_port())
    with running("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *options):
        ping = ["redis-cli", "-p", port, "ping"]
        wait_until(lambda: b"PONG" in subprocess.run(ping, capture_output=True, check=False).stdout)
        yield port


def curl(*arguments):
    return output_of("curl", "-fsS", "--noproxy", "*", *arguments)


def shifts(url):
    """The rate, and the 99th percentile of latency. The queue must not run dry."""
    with open("lines") as lines:
        output_of("lq", "add", f"{url}/q", stdin=lines)
    Path("post.lua").write_text('wrk.method = "POST"\n')
    report = output_of(
        "wrk", "-t1", "-c", CLIENTS, "-d3", "--latency", "-spost.lua", f"{url}/q/shift"
    )
    assert "Non-2xx" not in report, report
    assert curl(f"{url}/").startswith("q ")
    slowest, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    latency = float(slowest) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]), latency


def pops(port, count=200_000):
    options = ["-p", port, "-c", CLIENTS, "-n", str(count), "-d", "49", "-t", "lpush,lpop", "--csv"]
    return float(re.search(r'"LPOP","([\d.]+)"', output_of("redis-benchmark", *options))[1])


def stores(port):
    """The options for each store, by what its rows say."""
    return {
        "in memory": (),
        "with `--data`": ("--data", f"{tempfile.mkdtemp(dir='.')}/lq.db"),
        "with `--store`": ("--store", f"redis://127.0.0.1:{port}"),
    }


@contextmanager
def beanstalkd(*options):
    """Yield a function that connects to it. Its jobs outlive it, in the current directory."""
    port = free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running("beanstalkd", "-l", "127.0.0.1", "-p", str(port), "-b", ".", *options):
        wait_until(is_listening)
        yield lambda: socket.create_connection(("127.0.0.1", port))


def beanstalkd_shifts(count=10_000):
    """The rate at which clients reserve a job and delete it, with each deletion synced."""
    with beanstalkd("-F") as connect, connect() as filler:
        for number in range(count + int(CLIENTS)):
            filler.sendall(b"put 0 0 60 49\r\n%049d\r\n" % number)
            assert filler.recv(99).startswith(b"INSERTED")
    with beanstalkd("-f0") as connect, ExitStack() as stack:
        clients = [stack.enter_context(connect()) for _ in range(int(CLIENTS))]
        start, deleted = time.perf_counter(), 0
        for client in clients:
            client.sendall(b"reserve\r\n")
        while deleted < count:
            for client in select.select(clients, [], [])[0]:
                match client.recv(999).split():
                    case [b"RESERVED", job, _, _]:
                        client.sendall(b"delete %s\r\n" % job)
                    case reply:
                        assert reply == [b"DELETED"], reply
                        deleted += 1
                        client.sendall(b"reserve\r\n")
        return deleted / (time.perf_counter() - start)


def beside(store, options, peers):
    """Yield a row for each peer, which is its name, what measures its rate, and the target."""
    with lq(*options) as (_, url):
        rounds = [(*shifts(url), *(rate() for _, rate, _ in peers)) for _ in range(ROUNDS)]
    rate, latency, *peer_rates = map(statistics.median, zip(*rounds, strict=True))
    ours = f"{rate:,.0f}/s, 99% within {show(latency)}"
    for (peer, _, at_most), peer_rate in zip(peers, peer_rates, strict=True):
        work, ratio = f"{peer} ÷ lq's shift rate, {CLIENTS} clients, {store}", peer_rate / rate
        figures = f"{peer_rate:,.0f}/s", f"{ratio:.2f}", f"at most {at_most}"
        yield Row(work, ours, *figures, ratio <= at_most)


def throughput():
    if row := missing("lq's shift rate", "wrk", "redis-server", "redis-benchmark", "curl"):
        yield row
        return
    write_lines("lines", LINES)
    with redis() as port:
        for store, at_most in (("in memory", 2.2), ("with `--store`", 4.01)):
            peer = "Redis's LPOP rate", lambda: pops(port), at_most
            yield from beside(store, stores(port)[store], [peer])


def synced_throughput():
    programs = "wrk", "redis-server", "redis-benchmark", "beanstalkd", "curl"
    if row := missing("lq's shift rate with a data file", *programs):
        yield row
        return
    write_lines("lines", LINES)
    with redis("--appendonly", "yes", "--appendfsync", "always") as port:
        peers = [
            ("Redis's LPOP rate with `appendfsync always`", lambda: pops(port, 50_000), 2.5),
            ("beanstalkd's rate with `-b -f0`", beanstalkd_shifts, 1),
        ]
        yield from beside("with a data file", ("--data", "lq.db"), peers)


def waits_during(process, url):
    """Yield how long each request of another client takes, for as long as the process runs."""
    with closing(HTTPConnection(url.removeprefix("http://").rstrip("/"))) as client:
        while process.poll() is None:
            start = time.perf_counter()
            client.request("PUT", "/other", "line\n")
            assert client.getresponse().read() == b"1\n"
            yield time.perf_counter() - start
            time.sleep(0.002)


def adding():
    work = "another client's longest wait during `lq add` of a million lines"
    if row := missing(work, "redis-server"):
        yield row
        return
    write_lines("lines", LINES)
    with redis() as port:
        for store, options in stores(port).items():
            with lq(*options) as (server, url), open("lines") as lines:
                start = time.perf_counter()
                command = ["lq", "add", f"{url}/q"]
                with subprocess.Popen(command, stdin=lines, stdout=subprocess.PIPE) as add:
                    longest = max(waits_during(add, url))
                    seconds = time.perf_counter() - start
                    assert int(add.stdout.read()) == LINES
                peak = megabytes(server.pid, "status", "VmHWM:")
            yield compared(f"{work}, {store}", longest, "adding", seconds, 0.1)
            yield sized(f"lq's peak after that, {store}", peak, 250)


def memory():
    write_lines("lines", LINES)
    start = time.perf_counter()
    with lq() as (server, url):
        yield Row("lq until it listens", show(time.perf_counter() - start))
        work = "lq with a million 50-byte lines, peak"
        if not (row := missing(work, "curl")):
            assert curl("-T", "lines", f"{url}/q") == f"{LINES}\n"
            row = sized(work, megabytes(server.pid, "status", "VmHWM:"), 250)
        yield row


def upload_at_once(url, files):
    """Return each upload's status, which is 000 if it got no reply."""
    command = ["curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
    clients = [
        subprocess.Popen(
            [*command, "--data-binary", f"@{file}", f"{url}/q{number}"], stdout=subprocess.PIPE
        )
        for number, file in enumerate(files)
    ]
    return [client.communicate()[0].decode() for client in clients]


def uploads():
    if row := missing("lq with eight uploads at once", "curl", "redis-server"):
        yield row
        return
    for width in (8, 50, 1000, 500_000):
        with open("upload", "wb") as file:
            file.writelines(b"%0*d\n" % (width - 1, n) for n in range(30_000_000 // width))
        with redis() as port:
            for store, options in stores(port).items():
                with lq("--max-memory", "150MiB", *options) as (server, url):
                    statuses = upload_at_once(url, ["upload"] * 8)
                    assert set(statuses) <= {"200", "503"}, statuses
                    work = f"lq {store}, 8 uploads of 30 MB in {width:,}-byte lines, peak"
                    row = sized(work, megabytes(server.pid, "status", "VmHWM:"), 250)
                    yield row._replace(beside=f"{statuses.count('200')} accepted")


def worker():
    Path("numbers").write_text("".join(f"{number}\n" for number in range(2000)))
    data_file = "--data", f"{tempfile.mkdtemp(dir='.')}/lq.db"
    for store, options, peer, at_most in (
        ("in memory", ["--memory"], "xargs -P2 -n1 true", None),
        ("with a data file", data_file, "parallel -j2 --joblog log true", 0.83),
    ):
        work = f"`lq work -j 2`, 2,000 runs of `true`, {store}"
        if not (row := missing(work, peer.split()[0], "curl")):
            with lq(*options) as (_, url):
                add = f"curl -fsS --noproxy '*' --data-binary @numbers {url}/q"
                ours = shell(f"{add} && lq work -j2 --drain {url}/q true")
                times = in_turn({"lq": ours, peer: shell(f"{peer} <numbers")}, rounds=3)
            row = compared(work, times["lq"], f"`{peer}`", times[peer], at_most)
        yield row

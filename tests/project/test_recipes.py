"""The recipes, the help texts' examples and the README's stack, each run as it is written."""

import json
import os
import re
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support.cron import as_cron, stand_in
from tests.support.helpers import (
    await_file,
    blocks,
    finish,
    free_port,
    need,
    outcome,
    run,
    sh,
    times_run,
    touch,
    wait_for_file,
    wait_until,
)
from tests.support.lq_server import Server

ROOT = Path(__file__).resolve().parents[2]
_, *SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")
RECIPES = dict(section.split("\n", 1) for section in SECTIONS)
HELP_TEXTS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("*/*help.txt"))
SILENT_SUCCESS = (0, "", "")
HOUR = 3600
# Enough that a page takes many writes, and so can be torn.
LINES = 5000


def block_in(text):
    (block,) = re.findall(r"^```\w+\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return block


def name_of_test(heading):
    return "test_" + re.sub(r"\W+", "_", heading.lower())


@pytest.fixture
def recipe(request):
    """The block under the heading that the test is named after."""
    texts = {name_of_test(heading): text for heading, text in RECIPES.items()}
    return block_in(texts[request.node.originalname])


@pytest.fixture(autouse=True)
def home(isolation):
    """Keep to the test's directory and servers, and out of the developer's tmux or screen."""
    os.environ.update(HOME=os.getcwd(), no_proxy="127.0.0.1,localhost")
    for name in "TMUX", "STY":
        os.environ.pop(name, None)


def page(name):
    return f"{name}\n" * LINES


class Pages(BaseHTTPRequestHandler):
    """Serve any page, once the faults that the test has lined up for it are spent."""

    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        self.server.times.append(time.monotonic())
        faults = self.server.faults[name]
        fault = faults.pop(0) if faults else None
        if fault == "hang":
            self.rfile.read()
        elif fault == "busy":
            self.send_response(429)
            self.send_header("retry-after", "3")
            self.end_headers()
        elif fault == "error":
            self.send_error(503)
        else:
            body = page(name).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)


class Site(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Pages)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.times, self.faults = [], [], defaultdict(list)

    def list_pages(self, count):
        """Write urls.txt, and return the pages' names."""
        names = [f"page{number:02}" for number in range(count)]
        Path("urls.txt").write_text("".join(f"{self.url}/{name}\n" for name in names))
        return names


@pytest.fixture
def site(home):
    need("curl")
    with Site() as site:
        os.environ["SITE"] = site.url
        threading.Thread(target=site.serve_forever, args=[0.02]).start()
        yield site
        site.shutdown()


def age(pattern, seconds):
    """Let time pass for the one state file that matches."""
    (path,) = Path().glob(pattern)
    then = path.stat().st_mtime - seconds
    os.utime(path, (then, then))


@pytest.mark.parametrize("heading", RECIPES)
def test_recipe_has_a_test(heading):
    assert name_of_test(heading) in globals()


def test_parallel_fetch_with_retry_and_cache(recipe, site):
    names = site.list_pages(10)
    site.faults.update(page01=["error", "error"], page02=["cut"])
    fetched, cached = sh(recipe), sh(recipe)
    for result in fetched, cached:
        assert result.returncode == 0
        assert blocks(result.stdout.splitlines()) == [(name, LINES) for name in names]
    assert cached.stderr == ""
    assert Counter(site.requests) == dict.fromkeys(names, 1) | {"page01": 3, "page02": 2}


@pytest.mark.parametrize(
    ("flaky_run", "expected", "runs"),
    [(4, (7, "run 4\n", "noise\n"), 4), (51, SILENT_SUCCESS, 50)],
)
def test_flake_hunting(recipe, flaky_run, expected, runs):
    report = 'echo >>runs; echo "run $RETRY_ATTEMPT"; echo noise >&2'
    stand_in("test.sh", f"{report}; [ $RETRY_ATTEMPT != {flaky_run} ] || exit 7")
    assert outcome(sh(recipe)) == expected
    assert times_run() == runs


def test_an_hourly_alert_from_a_minutely_cron(recipe):
    stand_in("check.sh", "echo >>runs; [ ! -e broken ]")
    stand_in("alert.sh", "echo alert")
    job = as_cron(recipe)
    stamp = ".local/state/ratelimit/*/" + "?" * 64
    assert outcome(run(*job)) == SILENT_SUCCESS
    touch("broken")
    assert outcome(run(*job)) == (0, "alert\n", "")
    age(stamp, 0.9 * HOUR)
    assert outcome(run(*job)) == SILENT_SUCCESS
    age(stamp, 0.2 * HOUR)
    assert outcome(run(*job)) == (0, "alert\n", "")
    assert times_run() == 4


def test_labelled_blocks_from_parallel_workers(recipe):
    hosts = ["db", "mail", "web"]
    Path("hosts.txt").write_text("\n".join(hosts) + "\n")
    meet_the_others = "; ".join(['touch "$1"', *map(await_file, hosts)])
    stand_in("upgrade.sh", f'echo "begin $1"; {meet_the_others}; echo "oops $1" >&2; echo "end $1"')
    result = sh(recipe)
    assert result.returncode == 0
    lines = result.stdout.splitlines()
    assert blocks(line.split("\t")[0] for line in lines) == [(host, 3) for host in hosts]
    words = "begin", "end", "oops"
    assert sorted(lines) == [f"{host}\t{word} {host}" for host in hosts for word in words]


def test_priming_a_cache(recipe, site):
    prime, read = recipe.splitlines()
    assert sh(read).returncode == 125
    assert site.requests == []
    for primed in 1, 2:
        assert outcome(sh(recipe)) == (0, page("report"), "")
        assert len(site.requests) == primed
    site.faults["report"] = ["error"]
    assert sh(prime).returncode == 22
    assert outcome(sh(read)) == (0, page("report"), "")
    assert len(site.requests) == 3


def test_polling_until_a_service_is_up(recipe, site):
    site.faults["health"] = ["error", "error"]
    stand_in("migrate.sh", 'curl -fsS "$SITE/migrated"')
    assert outcome(sh(recipe)) == (0, page("migrated"), "")
    assert site.requests == ["health"] * 3 + ["migrated"]


def test_an_api_that_sends_retry_after(recipe, site):
    site.faults["api"] = ["busy"]
    result = sh(recipe)
    assert (result.returncode, result.stdout) == (0, page("api"))
    first, second = site.times
    assert second - first >= 3


def test_a_rate_limited_fan_out(recipe, site):
    names = site.list_pages(11)
    began = time.monotonic()
    result = sh(recipe)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(site.requests) == names
    # A busy machine can only make a request later. The slack is for coarse file times.
    for earlier, arrived in enumerate(sorted(site.times)):
        assert arrived - began > earlier // 5 - 0.05


@pytest.mark.parametrize(
    ("hangs", "expected", "least_seconds"),
    [(1, (0, page("status")), 2), (99, (124, ""), 8)],
    ids=["one hang", "every attempt hangs"],
)
def test_attempt_against_total_timeout(recipe, site, hangs, expected, least_seconds):
    site.faults["status"] = ["hang"] * hangs
    began = time.monotonic()
    result = sh(recipe)
    assert (result.returncode, result.stdout) == expected
    assert time.monotonic() - began >= least_seconds
    assert len(site.requests) >= 2


def test_stall_escalation(recipe):
    traps = "trap 'echo INT' INT; trap 'echo TERM' TERM"
    stand_in("sync.sh", f"{traps}; echo progress; while :; do sleep 1; done")
    result = sh(recipe)
    assert (result.returncode, result.stdout) == (137, "progress\nINT\nTERM\n")
    complaint, tree = result.stderr.split("\n", 1)
    assert complaint.startswith("watchdog: ")
    assert "sync.sh" in tree


def test_a_shell_prompt_that_never_waits(recipe):
    def prompt():
        return sh(f'{recipe}\necho "${{PS1@P}}"').stdout.split()[0]

    stand_in("status.sh", f"[ -e slow ] || exec echo old; {await_file('go')}; echo new")
    assert prompt() == "old"
    touch("slow")
    (entry,) = Path(os.environ["XDG_RUNTIME_DIR"]).glob("memoize/*.stdout")
    os.utime(entry, (time.time() - 60,) * 2)
    assert prompt() == "old"
    touch("go")
    wait_until(lambda: prompt() == "new")


def test_a_ci_step_cached_by_content(recipe):
    stand_in("lint.sh", "echo >>runs; echo warning >&2")
    checkout = "rm -rf src; mkdir src; echo $1 >src/a.py; echo x >a.toml"
    for content, runs in ("one", 1), ("one", 1), ("two", 2):
        assert outcome(sh(f"{checkout}; {recipe}", content)) == (0, "", "warning\n")
        assert times_run() == runs


@pytest.mark.parametrize(("errors", "status", "logs"), [(1, 0, 0), (3, 22, 1)])
def test_a_download_queue(recipe, site, errors, status, logs):
    first, shaky, last = site.list_pages(3)
    site.faults[shaky] = ["error"] * errors
    assert outcome(sh(recipe)) == (status, "", "")
    assert site.requests == [first, *[shaky] * min(errors + 1, 3), last]
    saved = [first, last] if status else [first, shaky, last]
    assert {path.name: path.read_text() for path in Path().glob("page*")} == {
        name: page(name) for name in saved
    }
    assert len(list(Path(".downloads").glob(",*"))) == logs


def test_converting_a_folder_of_files(recipe):
    names = ["a.raw", "bad one.raw", "it's $(here).raw", "two\nlines.raw", "z.raw"]
    os.mkdir("photos")
    for name in names:
        Path("photos", name).write_text("" if name.startswith("bad") else name)
    stand_in("convert.sh", 'echo >>runs; [ -s "$1" ] && cp "$1" "$2"')
    export, *steps = recipe.splitlines()
    queue, wait, list_failures, rerun, wait_again = (f"{export}; {step}" for step in steps)

    assert outcome(sh(queue)) == SILENT_SUCCESS
    assert sh(wait).returncode == 1
    _headings, failure = sh(list_failures).stdout.splitlines()
    assert failure.endswith(" ./convert.sh 'photos/bad one.raw' 'photos/bad one.jpg'")

    Path("photos/bad one.raw").write_text("bad one.raw")
    assert len(sh(rerun).stdout.split()) == 1
    assert outcome(sh(wait_again)) == SILENT_SUCCESS
    assert sh(list_failures).stdout == sh(rerun).stdout == ""
    assert [Path("photos", f"{name[:-4]}.jpg").read_text() for name in names] == names
    assert times_run() == len(names) + 1


def test_a_sweep_from_a_spreadsheet(recipe):
    Path("sweep.csv").write_text("\ufeffRate;Model\r\n0,1;big one\r\n0,2;it's\r\n-1;c\r\n")
    # The first row ends last.
    wait = f"[ $2 != 0,1 ] || {await_file('-1')}"
    stand_in("train.sh", f'mkdir slot$1 && {{ {wait}; echo "$2 $3"; : >./$2; rmdir slot$1; }}')
    assert outcome(sh(recipe)) == SILENT_SUCCESS
    assert Path("results.txt").read_text() == "0,1 big one\n0,2 it's\n-1 c\n"


def test_a_crawl_shared_by_several_workers(recipe, site, spawn):
    os.environ["LQ_URL"] = Server(spawn).url
    names = dead, shaky, *_ = site.list_pages(16)
    site.faults.update({dead: ["error"] * 3, shaky: ["error"]})
    add, work, wait, status, list_failures, requeue = recipe.splitlines()

    def counts():
        headings, row = map(str.split, sh(status).stdout.splitlines())
        return {name: cell for name, cell in zip(headings, row, strict=True) if cell != "0"}

    assert outcome(sh(add)) == (0, "16\n", "")
    machines = ["one", "two", "three"]
    for machine in machines:
        os.mkdir(machine)
    workers = [spawn("bash", "-c", work, cwd=machine) for machine in machines]
    assert sh(wait).returncode == 1
    assert sorted(finish(worker).returncode for worker in workers) == [0, 0, 1]
    assert Counter(site.requests) == dict.fromkeys(names, 1) | {dead: 3, shaky: 2}
    assert counts() == {"QUEUE": "crawl", "DONE": "15", "FAILED": "1"}
    _headings, failure = map(str.split, sh(list_failures).stdout.splitlines())
    assert (*failure[:2], failure[-1]) == ("22", "3", f"{site.url}/{dead}")
    assert "503" in failure

    assert outcome(sh(requeue)) == (0, "1\n", "")
    assert outcome(run("bash", "-c", work, cwd="one")) == SILENT_SUCCESS
    assert outcome(sh(wait)) == SILENT_SUCCESS
    assert counts() == {"QUEUE": "crawl", "DONE": "16"}
    saved = sorted((path.name, path.read_text()) for path in Path().glob("*/page*"))
    assert saved == [(name, page(name)) for name in names]


def test_a_rate_limit_that_all_machines_share(recipe, site, spawn):
    os.environ["LQ_URL"] = Server(spawn).url
    names = site.list_pages(11)
    add_tokens, work = recipe.split("\n", 1)
    assert sh(f"lq add crawl <urls.txt; {add_tokens}").stdout == "11\n5\n"
    began = time.monotonic()
    workers = [spawn("bash", "-c", work) for _ in range(2)]
    assert [outcome(finish(worker)) for worker in workers] == [SILENT_SUCCESS] * 2
    assert sorted(site.requests) == names
    for earlier, arrived in enumerate(sorted(site.times)):
        assert arrived - began > earlier // 5 - 0.05


@pytest.fixture
def curl_worker(spawn):
    """A server, and the manual's worker for it with its times shortened."""
    need("curl")
    server = Server(spawn)
    os.environ["LQ_URL"] = server.url
    script = re.search(
        r"^dir=.*?^done$", (ROOT / "docs/lq.md").read_text(), re.MULTILINE | re.DOTALL
    )[0]
    return server, script.replace("sleep 20", "sleep 0.05").replace("wait=10s", "wait=0")


def test_the_worker_in_sh_and_curl(curl_worker):
    server, script = curl_worker
    stand_in("job.sh", '[ "$1" = @job.sh ] || { echo "no $1" >&2; exit 7; }')
    server.ok("POST", "/q", b"@job.sh\na&b +%")
    assert outcome(run("sh", "-c", script)) == (0, "", "no a&b +%\n")
    assert server.ok("GET", "/q.done") == b"@job.sh\n"
    (failure,) = json.loads(server.ok("GET", "/q.failed/json"))
    assert (failure["status"], failure["error"]) == (7, "no a&b +%")


def test_the_heartbeat_of_that_worker_dies_with_it(curl_worker, spawn):
    server, script = curl_worker
    stand_in("job.sh", f": >up; {await_file('go')}")
    server.ok("POST", "/q", b"a")
    worker = spawn("sh", "-c", script.replace("lease=1m", "lease=2s"), env={"TMPDIR": "."})
    wait_for_file("up")
    assert server.ok("POST", "/q/shift?wait=2.5s") == b""
    worker.kill()
    worker.wait()
    wait_until(lambda: server.ok("GET", "/q"))
    touch("go")


@pytest.mark.parametrize("help_text", HELP_TEXTS)
def test_examples_in_the_help(help_text):
    """The isolation fixture fails this if an example leaves a process running."""
    section = re.search(r"^Examples:\n((?:  .*\n)+)", (ROOT / help_text).read_text(), re.MULTILINE)
    examples = dedent(section[1]).replace("8080", str(free_port()))
    if "curl" in examples:
        need("curl")
    result = sh(f"set -e -o pipefail\n{examples}")
    assert result.returncode == 0, result.stderr
    # lq says where it listens and what failed, nq -l its counts, and prefix's example `err`.
    expected = re.compile(r"lq: (listening on|1 line failed;) .*|nq: 2 done|STDERR\| \S+\terr")
    assert [line for line in result.stderr.splitlines() if not expected.fullmatch(line)] == []


def test_stack_in_the_readme(site):
    readme = (ROOT / "README.md").read_text()
    stack = re.search(r"^(spew memoize .*)https://\S+", readme, re.MULTILINE)[1] + "$SITE/index"
    site.faults["index"] = ["error"]
    fetched = sh(stack)
    assert fetched.returncode == 0
    assert [line.split("\t")[1] for line in fetched.stdout.splitlines()] == ["index"] * LINES
    assert outcome(sh(stack)) == (0, fetched.stdout, "")
    assert site.requests == ["index"] * 2

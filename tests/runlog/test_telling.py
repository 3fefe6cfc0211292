"""Hooks, pings, metrics and syslog."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.helpers import (
    assert_complaint,
    await_file,
    finish,
    need,
    outcome,
    run,
    touch,
    wait_until,
)
from tests.support.runlog_history import JOB, records

GATE = ("ratelimit", "-i", "1h", "-l", "gate")


class Monitor(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.pings.append((self.path, body) if body else self.path)
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def monitor(isolation):
    with ThreadingHTTPServer(("127.0.0.1", 0), Monitor) as server:
        server.pings, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/s3cret"
        os.environ["no_proxy"] = "127.0.0.1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_hook_gets_the_facts_and_the_output_and_changes_no_status():
    hook = "echo $RUNLOG_LABEL $RUNLOG_STATUS $RUNLOG_OUTCOME ${RUNLOG_SECONDS:+timed}; cat; exit 9"
    result = run(*JOB, "--on-success=false", "--on-failure", hook, "sh", "-c", "echo out; exit 3")
    said = "job 3 failed timed\nout\nrunlog: --on-failure exited with status 9\n"
    assert outcome(result) == (3, "out\n", said)


def test_a_hook_that_hangs_is_ended():
    result = run(*JOB, "--hook-timeout=50ms", "--on-success", "sleep 600; :", "true")
    assert_complaint(result, "runlog", "--on-success was ended after 50ms", status=0)


def test_pings_follow_the_outcome_and_a_skip_sends_none(monitor):
    os.environ["RUNLOG_PING"] = f"{monitor.url}/?create=1\r"
    hooks = "--on-success=echo good", "--on-failure=echo bad"
    heard = [
        run(*JOB, "--ping-start", *hooks, *command).stderr.split()[-1:]
        for command in (
            (*GATE, "true"),
            ("nice", *GATE, "-s", "true"),
            (*GATE, "-f", "-E0", "true"),
            ("sh", "-c", "echo private; exit 4"),
        )
    ]
    assert heard == [["good"], [], ["bad"], ["bad"]]
    ends = ["/start", "/", "/fail", "/start", "/4"]
    assert monitor.pings == [f"/s3cret{end}?create=1" for end in ends]


def test_the_start_is_pinged_while_the_command_runs_and_output_only_when_asked(monitor, spawn):
    script = f"echo out; {await_file('go')}"
    options = "--ping", monitor.url, "--ping-start", "--ping-output"
    running = spawn(*JOB, *options, "once", "retry", "sh", "-c", script)
    assert wait_until(lambda: monitor.pings) == ["/s3cret/start"]
    touch("go")
    assert outcome(finish(running)) == (0, "out\n", "")
    assert monitor.pings[1:] == [("/s3cret", b"out\n")]


def test_a_ping_is_tried_again(monitor):
    monitor.statuses.append(503)
    assert outcome(run(*JOB, "--ping", monitor.url, "true")) == (0, "", "")
    assert monitor.pings == ["/s3cret"] * 2


@pytest.mark.parametrize("url", ["{}", "s3cret", "http://127.0.0.1:s3cret/", "file:///s3cret"])
def test_the_url_stays_secret_and_a_bad_one_stops_no_job(monitor, url):
    monitor.statuses.append(404)
    url = url.format(monitor.url)
    result = run(*JOB, "runlog", f"--ping={url}", "env")
    assert_complaint(result, "runlog", "cannot ping", status=0)
    assert "s3cret" not in result.stderr + str(records())
    assert "RUNLOG_PING" not in run(*JOB, "env", env={"RUNLOG_PING": url}).stdout


def test_metrics_keep_the_last_success_and_ignore_a_skip():
    label = 'a "b"\\\n'

    def metrics(*command):
        run("runlog", "-l", label, "--metrics", "textfiles", *command, umask=0o077)
        (path,) = Path("textfiles").iterdir()
        assert (path.suffix, path.stat().st_mode & 0o777) == (".prom", 0o644)
        samples = [family.samples[0] for family in text_string_to_metric_families(path.read_text())]
        assert {sample.labels["label"] for sample in samples} == {label}
        return {sample.name.removeprefix("runlog_last_"): sample.value for sample in samples}

    good, bad = metrics(*GATE, "true"), metrics("retry", "-n2", "-d0", "false")
    assert (good["status"], good["failed"], bad["status"], bad["attempts"]) == (0, 0, 1, 2)
    assert bad["success_timestamp_seconds"] == pytest.approx(
        good["run_timestamp_seconds"], abs=0.01
    )
    assert metrics(*GATE, "-s", "true") == bad


def test_metrics_that_cannot_be_written_change_no_status():
    touch("file")
    assert_complaint(run(*JOB, "--metrics", "file", "true"), "runlog", "metrics", status=0)


def test_syslog_gets_one_line():
    private = need("unshare"), "-rm", "sh", "-c", 'mount --bind dev /dev && exec "$@"', "sh"
    os.mkdir("dev")
    touch("dev/null")
    if run(*private, "true").returncode:
        pytest.skip("mount namespaces are not available")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind("dev/log")
        assert outcome(run(*private, *JOB, "--syslog", "false")) == (1, "", "")
        line = log.recv(1000, socket.MSG_DONTWAIT).decode()
    assert line.startswith("<11>")
    assert "job: failed status=1 attempts=1 seconds=" in line

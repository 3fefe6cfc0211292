"""Have a real cron run ./crontab at each of the minutes given, by a false clock.

This is pid 1 of new mount, pid and network namespaces. So the machine's crontabs are hidden, and
nothing outlives it. cron's mails go to ./mails-from-cron, and the paths of pings to ./pings.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Monitor(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with open("pings", "a") as pings:
            print(self.path, file=pings)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def shell(script):
    return subprocess.run(
        ["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def isolate():
    """Hide the machine's crontabs, and put a stand-in where cron looks for sendmail."""
    os.mkdir("sbin")
    shutil.copy(shutil.which("cron"), "sbin")
    Path("sbin/sendmail").write_text(f"#!/bin/sh\ncat >>'{Path.cwd()}/mails-from-cron'\n")
    shell("""
        ip link set lo up
        # libfaketime leaves files in /dev/shm.
        for place in /var/spool/cron /etc/cron.d /run /dev/shm; do mount -t tmpfs none $place; done
        mkdir -m 1730 /var/spool/cron/crontabs
        : >empty; mount --bind empty /etc/crontab
        chmod +x sbin/sendmail; mount --bind sbin /usr/sbin
    """)


def mend_sleep():
    """Under libfaketime 0.9.10, Python's `time.sleep` fails with EINVAL."""
    os.mkdir("site")
    code = "import select, time; time.sleep = lambda seconds: select.select([], [], [], seconds)"
    Path("site/sitecustomize.py").write_text(code)


def run_minute(minute):
    """Start cron just before that minute, and stop it when the minute's jobs are over."""
    clock = {"LD_PRELOAD": shell("faketime now printenv LD_PRELOAD").strip()}
    clock["FAKETIME"] = f"{datetime.fromisoformat(minute).timestamp() - 1.5 - time.time():+.3f}"
    clock |= {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "PYTHONPATH": os.path.abspath("site")}
    # cron gives a job only the crontab's variables. The last line shows that the minute has come.
    lines = [f"{name}={value}" for name, value in clock.items()]
    lines += [Path("crontab").read_text(), "* * * * * touch started\n"]
    subprocess.run(["crontab", "-"], input="\n".join(lines), text=True, check=True)
    with subprocess.Popen(["/usr/sbin/cron", "-f"], env=clock) as cron:
        while not Path("started").exists() or has_jobs(cron):
            assert cron.poll() is None
            time.sleep(0.05)
        cron.terminate()
    os.remove("started")


def has_jobs(cron):
    """Whether it has yet to start one, or has a child that is not over."""
    states = shell(f"ps -o state= -p {cron.pid} --ppid {cron.pid}").split()
    return [state for state in states if state != "Z"] != ["S"]


if __name__ == "__main__":
    assert os.getpid() == 1, "this needs namespaces of its own"
    isolate()
    mend_sleep()
    monitor = ThreadingHTTPServer(("127.0.0.1", 8000), Monitor)
    threading.Thread(target=monitor.serve_forever, daemon=True).start()
    for each in sys.argv[1:]:
        run_minute(each)

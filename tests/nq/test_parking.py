"""Jobs that are parked as flock(1) wake up whole, even if nq was upgraded while they waited.

tests/data/nq-VERSION.tar.gz holds the Python files of nq/ and common/ as they were released.
"""

import fcntl
import os
import shutil
import sys
from pathlib import Path

import pytest

from common.cli.tool import ROOT
from common.jobs.jobid import JobId
from common.jobs.queuedir import Queue
from nq.state import Job, Parked
from tests.support.helpers import need, run, wait_until
from tests.support.nq_jobs import nq, pid_of, rows, states, wait_until_blocked
from tests.support.sandbox import read_proc
from tests.support.terminal import parent_of

LAUNCHER = "import sys; sys.path.append(sys.argv.pop(1)); from nq.main import main; main()"


class Installation:
    """A copy of nq in a directory of its own, which can be replaced while its jobs wait."""

    def __init__(self, root, release):
        self.root = root
        if release == "current":
            self.upgrade()
        else:
            archive = f"{ROOT}/tests/data/nq-{release}.tar.gz"
            assert run("tar", "-xzf", archive, "-C", root).returncode == 0

    def upgrade(self):
        shutil.rmtree(self.root)
        for package in "common", "nq":
            shutil.copytree(Path(ROOT, package), self.root / package)

    def submit(self, *arguments, **options):
        result = run(sys.executable, "-I", "-S", "-c", LAUNCHER, self.root, *arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    def park(self, *arguments, **options):
        """Queue a job, and return its id once it waits: as flock(1), unless it heads the line."""
        job = self.submit(*arguments, **options)
        supervisor = parent_of(pid_of(job))
        wait_until(lambda: read_proc(supervisor, "comm") == b"flock\n")
        for pid in pid_of(job), supervisor:
            wait_until_blocked(pid)
            assert bytes(self.root) in read_proc(pid, "cmdline")
        return job


@pytest.fixture(params=["1.0.0", "current"])
def installed(request, tmp_path_factory):
    need("flock")
    return Installation(tmp_path_factory.mktemp("installation"), request.param)


@pytest.fixture
def first_job(isolation):
    """A log that holds up the queue until the test closes it."""
    with open(",00000000001.1", "w") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        log.write("exec nq true\n\n\n[exited with status 0.]\n")
        log.flush()
        yield log


def output_of(job):
    return Path(job).read_text().partition("\n\n")[2].rpartition("\n[")[0]


def test_a_queue_runs_in_order_with_its_options(installed, first_job):
    record = 'echo "$NQJOBID" >>order; exit $0'
    removed = installed.park("-c", "sh", "-c", record, "0")
    failed = installed.park("--if-ok", "sh", "-c", record, "3")
    skipped = installed.park("--if-ok", "sh", "-c", record, "0")
    last = installed.park("sh", "-c", record, "0")
    installed.upgrade()
    first_job.close()
    nq("-w")
    assert Path("order").read_text().split() == [removed, failed, last]
    statuses = [(row["id"], row["status"]) for row in rows()[1:]]
    assert statuses == [(failed, 3), (skipped, 125), (last, 0)]


@pytest.mark.parametrize(("command", "status"), [("true", 0), ("false", 125)])
def test_if_ok_remembers_a_job_whose_log_is_gone(installed, first_job, command, status):
    previous = installed.submit("-j2", command)
    nq("-w", previous)
    os.unlink(previous)
    job = installed.park("--if-ok", "true")
    installed.upgrade()
    first_job.close()
    assert run("nq", "-w", "--status", job).returncode == status


@pytest.mark.parametrize("lc_all", [None, "", "C.UTF-8"])
def test_a_job_keeps_its_arguments_locale_and_descriptors(installed, first_job, lc_all):
    os.environ.pop("LC_ALL", None)
    look = 'printf "<%s>" "${LC_ALL-unset}" "$@"; ls /proc/self/fd'
    command = "sh", "-c", look, "sh", "--", "", "role=supervisor", "--help"
    with open(os.devnull) as extra:
        options = {"env": {} if lc_all is None else {"LC_ALL": lc_all}}
        options["pass_fds"] = [extra.fileno()]
        direct = installed.submit("-j2", *command, **options)
        nq("-w", direct)
        installed.park("true")
        parked = installed.park(*command, **options)
    assert read_proc(pid_of(parked), "comm") == b"flock\n"
    installed.upgrade()
    first_job.close()
    nq("-w", "--status", parked)
    locale = "unset" if lc_all is None else lc_all
    assert output_of(parked).startswith(f"<{locale}><--><><role=supervisor><--help>0\n")
    assert output_of(parked) == output_of(direct)


def test_a_job_that_wakes_too_early_waits_again(installed, first_job):
    cancelled, last = installed.park("true"), installed.park("true")
    installed.upgrade()
    nq("-k", cancelled)
    wait_until(lambda: read_proc(pid_of(last), "comm") != b"flock\n")
    wait_until_blocked(pid_of(last))
    assert states()[1:] == ["killed", "queued"]
    first_job.close()
    nq("-w", "--status", last)


def test_named_fields_may_come_in_any_order_and_be_added_to():
    arguments = "id=,00000000002.7 later=on role=job inherited_fds=0,1 queue_fd=3 waiting_lock_fd=4"
    parked = Parked.from_arguments([*arguments.split(), "--", "true"])
    job = Job(Queue(3), JobId.of(2, 7), ["true"], waiting_lock=4, max_jobs=1, prerequisite=None)
    assert parked.to_arguments() == Parked(job, [0, 1], None).to_arguments()

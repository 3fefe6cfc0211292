"""The line that `nq -w` shows on a terminal."""

import fcntl
import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path


def test_progress_follows_jobs_that_end_out_of_order(tmp_path: Path) -> None:
    controller, terminal = pty.openpty()
    with (
        open(tmp_path / ",00000000001.1", "w") as old,
        open(tmp_path / ",00000000002.2", "w") as new,
    ):
        for log in (old, new):
            fcntl.flock(log, fcntl.LOCK_EX)
        os.fchmod(old.fileno(), 0o700)
        waiter = subprocess.Popen(["nq", "-w", "--dir", tmp_path], stderr=terminal)
        os.close(terminal)
        shown = b""
        for log, line in (
            (new, b"0/2 finished, 1 running"),
            (old, b"1/2 finished, 1 running, 1 f"),
        ):
            while line not in shown:
                shown += os.read(controller, 1024)
            log.write("exec nq false\n[exited with status 1.]\n")
            log.close()
    # Linux ends a terminal's output with EIO.
    with suppress(OSError):
        while data := os.read(controller, 1024):
            shown += data
    os.close(controller)
    assert waiter.wait() == 0
    progress, _, report = shown.rpartition(b"\r\x1b[J")
    assert b"\n" not in progress
    assert report.startswith(b"nq: 2 failed; to run them again: nq --rerun")

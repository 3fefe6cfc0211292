"""On a full disk a list waits, and no job's end is lost."""

import os
import resource
import signal
from pathlib import Path

import pytest

from runutils.common.jobs import records
from tests.nq.test_faults import on_file_system
from tests.support.helpers import assert_complaint, await_file, outcome

FILL = "yes >mounted/fill 2>&-"
# Leaves room in the record's last page for only the beginning of an event.
PAD_RECORD = """record=$(echo mounted/.nq/,*); page=$(getconf PAGESIZE)
    printf '\\0%*s' $((page - $(wc -c <$record) - 6)) '' >>$record"""
GATED = f"sh -c 'echo >>runs; : >up; {await_file('go')}'"


def on_small_disk(script):
    return on_file_system("-t tmpfs -o size=2m", script)


def test_a_list_waits_for_room():
    result = on_small_disk(f"""seq 3 | nq -q --each {GATED}; {await_file("up")}
        {FILL}; touch go
        until nq -l 2>&1 | grep -q '1 done'; do sleep 0.02; done
        nq -l 2>&1 | grep -o '2 queued'; rm mounted/fill; nq -w --status""")
    assert outcome(result) == (0, "2 queued\n", "")
    assert Path("runs").read_text() == "\n" * 3


@pytest.mark.parametrize("each", ["", "--each"])
def test_an_end_is_recorded_once_there_is_room(each):
    result = on_small_disk(f"""echo a | nq -q {each} {GATED}; {await_file("up")}
        nq --resume; {PAD_RECORD}; {FILL}; touch go
        until [ $(wc -c <$record) = $page ]; do sleep 0.02; done
        nq --rerun --failed; nq -t; echo $?; rm mounted/fill; nq -w --status""")
    assert outcome(result) == (0, "1\n", "")
    assert Path("runs").read_text() == "\n"


def test_kill_ends_what_runs_and_says_what_it_cannot_record():
    result = on_small_disk(f"""seq 2 | nq -q --each {GATED}; {await_file("up")}
        nq --pause; {PAD_RECORD}; {FILL}; nq -k --all; status=$?
        rm mounted/fill; nq -k --all; nq -l 2>&1 >/dev/null | grep -o '2 killed'; exit $status""")
    assert_complaint(result, "nq", "make room")
    assert (result.stdout, Path("runs").read_text()) == ("2 killed\n", "\n")


def test_a_line_that_is_cut_after_a_newline_is_no_line():
    file = os.open("record", os.O_RDWR | os.O_APPEND | os.O_CREAT)
    whole, cut = ("line", "whole"), ("line", "dir\n\nfile")
    size = len(records.encode([whole, cut])) - len("file\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        is_stored = records.append(file, whole, cut)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (is_stored, records.Cursor().read(file)) == (False, [list(whole)])
    os.close(file)

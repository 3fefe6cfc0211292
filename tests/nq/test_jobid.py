"""The forms of an id."""

import pytest

from runutils.common.jobs import jobid


def test_a_single_job_has_a_time_and_a_pid():
    assert jobid.of(1_700_000_000_000, 101) == ",18bcfe56800.101"
    assert jobid.milliseconds(",18bcfe56800.101") == 1_700_000_000_000
    assert jobid.pid(",18bcfe56800.101") == 101


def test_a_line_has_its_list_and_no_pid():
    line = jobid.of_line(",18bcfe56800.list", 7)
    assert (jobid.is_id(line), jobid.pid(line)) == (True, 0)
    assert jobid.split(line) == (",18bcfe56800.list", 7)
    assert line.rpartition(".")[2].isalpha()


def test_ids_sort_by_time_and_then_by_line():
    first, later = jobid.of(15, jobid.LIST), jobid.of(16, 2)
    ids = [jobid.of_line(first, 999_999), jobid.of_line(first, 1_000_000), later]
    assert sorted(ids, key=jobid.split) == ids


@pytest.mark.parametrize(
    "text",
    [
        "",
        "101",
        "18bcfe56800.101",
        ".,18bcfe56800.101",
        ",18BCFE56800.101",
        ",18bcfe56800.",
        ",18bcfe56800-.line",
        ",18bcfe56800-1",
        ",1.1",
    ],
)
def test_other_text_is_no_id(text):
    assert not jobid.is_id(text)

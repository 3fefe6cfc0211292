"""A job's id as a value."""

import pytest

from common.jobs.jobid import JobId


def test_an_id_holds_a_time_and_a_pid():
    job_id = JobId.parse(",18bcfe56800.101")
    assert (job_id.milliseconds, job_id.pid) == (1_700_000_000_000, 101)
    assert JobId.of(1_700_000_000_000, 101) == job_id


def test_ids_sort_by_time():
    assert JobId.of(15, 999) < JobId.of(16, 2)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "101",
        "18bcfe56800.101",
        ".,18bcfe56800.101",
        ",18BCFE56800.101",
        ",18bcfe56800.",
        ",1.1",
    ],
)
def test_other_text_is_no_id(text):
    assert JobId.parse(text) is None

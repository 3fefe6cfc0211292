"""What the tests of runlog share."""

import json

from tests.support.helpers import run

JOB = ("runlog", "-l", "job")


def records(label="job"):
    result = run("runlog", "--list", "--json", "-l", label)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def outcomes(label="job"):
    return [record["outcome"] for record in records(label)]

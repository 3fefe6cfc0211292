"""nq's options. nqterm takes some of them, and -l needs them to parse a log's first line."""

from common.cli.options import Option
from common.jobs.queuedir import DIRECTORY

MOST_JOBS = 1000
FOR_JOBS = (
    Option("-c --remove-log"),
    Option("-q --quiet"),
    Option("-j --jobs", "N", env="NQJOBS"),
    Option("-n --no-stdin"),
    Option("--first"),
    Option("--if-ok"),
    Option("--if-all-ok"),
    DIRECTORY,
)
OPTIONS = (
    *FOR_JOBS,
    Option("--each"),
    Option("-0 --null"),
    Option("--pause", operands="nothing"),
    Option("--resume", operands="nothing"),
    Option("--set-jobs", "N", operands="nothing"),
    Option("--rerun", operands="jobs"),
    Option("--failed"),
    Option("-w --wait", operands="jobs"),
    Option("--status"),
    Option("-t --test", operands="jobs"),
    Option("-l --list", operands="nothing"),
    Option("--json"),
    Option("--state", "STATES"),
    Option("-k --kill", operands="jobs"),
    Option("--all"),
    Option("--clean", operands="nothing"),
    Option("--keep-failed"),
)

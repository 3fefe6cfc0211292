"""nq's options. nqterm takes some of them, and -l needs them to parse a log's first line."""

from common.cli.options import Option
from common.jobs.queuedir import DIRECTORY

FOR_JOBS = (
    Option("-c --remove-log"),
    Option("-q --quiet"),
    Option("-j --jobs", "N", env="NQJOBS"),
    Option("--if-ok"),
    DIRECTORY,
)
OPTIONS = (
    *FOR_JOBS,
    Option("-w --wait", operands="jobs"),
    Option("--status"),
    Option("-t --test", operands="jobs"),
    Option("-l --list", operands="nothing"),
    Option("--json"),
    Option("-k --kill", operands="jobs"),
    Option("--all"),
    Option("--clean", operands="nothing"),
)

"""The one list of commands, and what `common` must know of particular ones."""

# Each program, and the module that has its `TOOL` and its `main`.
COMMANDS = {
    "lq": "runutils.lq.main",
    "memoize": "runutils.memoize.main",
    "nq": "runutils.nq.main",
    "nqtail": "runutils.nqtail.main",
    "nqterm": "runutils.nq.term",
    "once": "runutils.once.main",
    "prefix": "runutils.prefix.main",
    "ratelimit": "runutils.ratelimit.main",
    "retry": "runutils.retry.main",
    "runlog": "runutils.runlog.main",
    "spew": "runutils.spew.main",
    "sqlock": "runutils.sqlock.main",
    "watchdog": "runutils.watchdog.main",
}
# The options whose value is a shell's script. A tool that is installed alone cannot ask the others.
HOOKS = {
    "retry": ["--between"],
    "runlog": ["--alert", "--on-success", "--on-failure"],
    "watchdog": ["--on-stall"],
}
# The options and variables whose whole value is a secret.
SECRET_SETTINGS = ("--ping", "RUNLOG_PING")
# The wrappers that run their command under a lock, by the names of their processes.
GUARDED = ("once", "sqlock")
# The tool, and its variable, that name the directory for lock files of shared output.
OUTPUT_LOCKS = ("spew", "SPEW_DIR")
# What GitHub Actions, GitLab and Azure Pipelines set for steps alone. CI, GITHUB_ACTIONS and
# TF_BUILD will not do, as the runner's own worker has them.
STEP_VARIABLES = ("GITHUB_RUN_ID", "CI_JOB_ID", "BUILD_BUILDID")
POD_VARIABLE = "KUBERNETES_SERVICE_HOST"

"""runlog: record how each run of a command went, and report failures."""

import os
import time

from runutils.common import program
from runutils.common.cli import durations, exits, messages
from runutils.common.cli.options import FOREGROUND, Arguments, Option, Tool, whole_number
from runutils.common.process import loop
from runutils.common.process.child import Child
from runutils.common.process.launch import Command
from runutils.common.process.reports import Reports
from runutils.runlog.history import Recording
from runutils.runlog.record import Identity, KeptOutput, Run

MODES = ("--list", "--show", "--check", "--forget")
RECORDING = (
    Option("--every", "DUR"),
    Option("--alert", "CMD", env="RUNLOG_ALERT"),
    Option("--alert-after", "N"),
    Option("--on-success", "CMD"),
    Option("--on-failure", "CMD"),
    Option("--hook-timeout", "DUR"),
    Option("--ping", "URL", env="RUNLOG_PING"),
    Option("--ping-start"),
    Option("--ping-output"),
    Option("--metrics", "DIR"),
    Option("--syslog"),
    Option("--keep", "N"),
    Option("--keep-stdout"),
    Option("--no-output"),
    FOREGROUND,
)
OPTIONS = (
    Option("-l --label", "LABEL"),
    Option("-d --dir", "DIR", env="RUNLOG_DIR"),
    *RECORDING,
    Option("--list"),
    Option("--show"),
    Option("--check", "[DUR]"),
    Option("--forget"),
    Option("--failed", needs="--list --show"),
    Option("--run", "ID", needs="--show"),
    Option("--json", needs="--list --show"),
)
# How long output may stay unsaved while the command runs.
FIRST_SAVE_AFTER, LATER_SAVE_AFTER = 0.5, 5.0


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.command = Command.given(arguments)
        self.label = arguments.text("--label")
        self.directory = arguments.text("--dir")
        self.deadline = arguments.get("--every", durations.parse, None)
        self.alert = arguments.text("--alert")
        self.alert_after = arguments.get("--alert-after", whole_number(1), 1)
        self.keep = arguments.get("--keep", whole_number(1), 1000)
        if self.alert or self.alert_after > 1:  # Failures in a row are counted in the history.
            self.keep = max(self.keep, self.alert_after + 1)
        kept = arguments.one_of("--no-output", "--keep-stdout")
        self.keeps_output, self.keeps_result = kept != "--no-output", kept == "--keep-stdout"
        self.on_success = arguments.text("--on-success")
        self.on_failure = arguments.text("--on-failure")
        self.hook_timeout = arguments.get("--hook-timeout", durations.parse_positive, 15.0)
        self.ping = arguments.text("--ping").strip()
        self.ping_start = arguments.has("--ping-start")
        self.ping_output = arguments.has("--ping-output")
        self.metrics = arguments.text("--metrics")
        self.syslog = arguments.has("--syslog")
        if self.metrics and not self.label:
            raise exits.Failure("--metrics needs --label, as every user can read the metrics")


def run_command(settings: Settings, history: Recording, tail: KeptOutput) -> int:
    """Run the command and return its status. Save its output meanwhile, in case we are KILLed."""
    capture = tail.capture(settings.keeps_result) if settings.keeps_output else None
    child = Child(settings.command, capture)
    pause = FIRST_SAVE_AFTER
    while loop.wait(lambda: child.ended or tail.is_unsaved) and not child.wait(pause):
        history.save_output(tail.take())
        pause = LATER_SAVE_AFTER
    status = child.finish().exit
    if messages.deferred:
        tail.keep(f"runlog: {messages.deferred}\n".encode())
    return exits.final(status)


def notify(settings: Settings, run: Run, history: Recording, output: bytes) -> None:
    """Write to syslog and the metrics, and run the hook, as far as the options ask for those."""
    option = "--on-success" if run.is_success else "--on-failure"
    hook = settings.on_success if run.is_success else settings.on_failure
    if hook or settings.metrics or settings.syslog:
        from runutils.runlog import notifications

        if settings.syslog:
            notifications.log_to_syslog(run)
        if settings.metrics and not run.is_skip:
            notifications.write_metrics(settings.metrics, run, history)
        if hook and not run.is_skip:
            notifications.run_hook(option, hook, run, output, settings.hook_timeout)


def record_run(settings: Settings) -> int:
    """Record the start, run the command, record its end, and then tell whoever wants to know."""
    for name in "RUNLOG_PING", "RUNLOG_ALERT":
        os.environ.pop(name, None)  # They are this run's, and may hold a secret.
    loop.start()  # From here on a signal goes to the command, and the run is recorded.
    reports, tail, began = Reports(), KeptOutput(), time.monotonic()
    identity = Identity(settings.label, settings.command.words)
    run = Run.begin(identity, settings.alert_after)
    history = Recording(settings.directory, identity.key, run)
    history.begin(identity.old_key, settings.deadline)
    alert = pinger = None
    if settings.alert:
        from runutils.runlog.notifications import Alert

        alert = Alert(settings.alert, settings.alert_after, settings.hook_timeout, history)
    if settings.ping:
        from runutils.runlog.ping import Pinger

        pinger = Pinger(settings.ping, settings.label, reports if settings.ping_start else None)
    try:
        status = run_command(settings, history, tail)
    except (exits.Failure, OSError) as error:
        messages.say(exits.explain(error))
        tail.keep(f"runlog: {messages.printable(exits.explain(error))}\n".encode())
        status = error.status if isinstance(error, exits.Failure) else exits.FAILED
    run = run.end(exits.status_of(status), reports.summary(), began)
    output = tail.take() if settings.keeps_output else b""
    try:
        history.end(run, output, settings.keep)
        if pinger:
            pinger.send_end(run, output if settings.ping_output else b"")
        notify(settings, run, history, output)
        if alert:
            alert.update(run, output)
        if pinger:
            pinger.wait()
    except exits.Interrupted:
        pass  # The command is over, and its status stands.
    return status


def runlog(arguments: Arguments) -> int:
    mode = arguments.one_of(*MODES)
    arguments.one_of("--failed", "--run")
    if not mode:
        return record_run(Settings(arguments))
    from runutils.runlog import queries

    for each in RECORDING:
        arguments.one_of(mode, each.name)
    return queries.run_query(mode, arguments, TOOL.all_options)


TOOL = Tool("runlog", OPTIONS, runlog, wraps=True, fuses=True)


def main() -> None:
    program.run(TOOL)

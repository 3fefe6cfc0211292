"""sqlock: one run across many hosts."""

from common import program
from common.cli import exits
from common.cli.options import Arguments
from common.process import command, loop, signals
from common.process.child import Child
from sqlock import client
from sqlock.keeper import Keeper
from sqlock.link import CallerEnd
from sqlock.settings import OPTIONS, Settings


def run_command(settings: Settings, link: CallerEnd) -> Child:
    child = Child(
        settings.command,
        foreground=settings.foreground,
        before_exec=lambda: link.announce_command(settings.foreground),
    )
    loop.wait(lambda: child.ended or link.keeper_is_gone)
    if not child.ended:
        child.terminate(signals.DEFAULT_SEQUENCE, settings.grace)
    link.tell(f"ended {child.status}")
    if child.told_to_end:
        link.tell("hurry")
    return child


def keeper_status(link: CallerEnd) -> int:
    """The keeper has explained any status but this one."""
    status = link.await_keeper()
    if status < 0:
        raise exits.Failure(f"lost the lock: its keeper process was killed by signal {-status}")
    return status


def sqlock(arguments: Arguments) -> int:
    settings = Settings(arguments)
    command.find(settings.command[0])
    spared = client.descriptors_named_by(settings.defaults_file)
    link = CallerEnd(lambda end: Keeper(settings, end).run(), spared)
    try:
        if not link.await_lock():
            return keeper_status(link)
        child = run_command(settings, link)
        try:
            child.finish()
        except command.CannotStart:
            if not (link.keeper_is_gone and keeper_status(link)):
                raise
        return keeper_status(link) or child.outcome
    finally:
        link.close()


def main() -> None:
    program.run("sqlock", OPTIONS, sqlock)

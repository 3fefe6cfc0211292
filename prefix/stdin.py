"""Labelling our own stdin, in place of a command's output."""

import os

from common.cli import exits
from common.cli.options import Arguments
from common.process import descriptors, loop
from common.streams.pump import Linger, Pump, Sink


def label(arguments: Arguments, sink: Sink) -> int:
    if extra := arguments.operands[1:]:
        raise exits.Failure(f"unexpected argument after -: '{extra[0]}' (options go before it)")
    if arguments.has("--pty"):
        raise exits.Failure("--pty needs a command, not -")
    if descriptors.was_closed(0):
        raise exits.Failure("cannot read stdin: it is closed")
    linger = Linger(0)
    sink.begin(os.getpid(), 0)
    pump = Pump(0, sink, linger)
    try:
        loop.wait(lambda: pump.task.done)
    except exits.Interrupted:
        # What has been read still goes out, as whole lines.
        pump.abandon()
        linger.begin()
        loop.wait(lambda: pump.task.done, loop.PARTING_GRACE)
        raise
    if isinstance(pump.task.error, OSError):
        raise exits.Failure(f"cannot read stdin: {pump.task.error.strerror}")
    pump.task.check()
    return 0

"""What the client's commands share: the queue that was named, and patience with its server."""

import time
from collections.abc import Callable
from typing import TypeVar

from common.cli import exits
from common.cli.options import Arguments
from lq import tokens
from lq.client.connection import Server, Unreachable, locate

Answer = TypeVar("Answer")

# A request that changes or lists many lines may stand behind others that do.
BULK_TIMEOUT = 60.0
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5, 2.0)


def named_queue(arguments: Arguments, takes_lines: bool = False) -> tuple[Server, bytes]:
    if not arguments.operands or not arguments.operands[0].strip():
        raise exits.Failure("no queue given (see --help)")
    if len(arguments.operands) > 1 and not takes_lines:
        raise exits.Failure("expected one QUEUE (see --help)")
    return locate(arguments.operands[0], tokens.read(arguments))


def patiently(ask: Callable[[], Answer], passing: type[Unreachable] = Unreachable) -> Answer:
    """Ask again for about five seconds, while the failure is of the kind that may pass."""
    for pause in _PAUSES:
        try:
            return ask()
        except passing as error:
            exits.log(f"{error}; trying again")
            time.sleep(pause)
    return ask()


def too_old(server: Server, feature: str) -> exits.Failure:
    """Explain a 404."""
    server.sizes()  # The URL may be at fault instead.
    return exits.Failure(f"{feature} needs a newer lq at {server.address}")

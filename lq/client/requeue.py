"""lq requeue."""

from collections.abc import Iterator

from common.cli import exits
from common.cli.options import Arguments
from common.streams import output
from lq.client import batches
from lq.client.asking import BULK_TIMEOUT, named_queue
from lq.client.connection import Server
from lq.client.remote import STATES

_FAILED = STATES["failed"]


def run(arguments: Arguments) -> int:
    server, name = named_queue(arguments, takes_lines=True)
    sizes = server.sizes()
    if name + _FAILED not in sizes:
        # `lq list` showed the lines under the name QUEUE.failed, so that may be what was typed.
        name = name.removesuffix(_FAILED) or name
    words = arguments.operands[1:]
    moved = 0
    try:
        for count in _steps(server, name, words, sizes.get(name + _FAILED, 0)):
            moved += count
    except exits.Failure as error:
        raise exits.Failure(f"{error}; {moved} had been moved" if moved else str(error)) from None
    output.write(1, b"%d\n" % moved)
    return 0


def _steps(server: Server, name: bytes, words: list[str], failed: int) -> Iterator[int]:
    """Move the lines, and yield how many went in each request."""

    def move(most: int, lines: list[bytes] | None = None) -> int:
        path = [name + _FAILED, b"to", name]
        return len(server.request("POST", path, {"n": most}, lines, timeout=BULK_TIMEOUT).lines)

    if words:
        yield from (move(len(batch), batch) for batch in batches.of_words(words))
        return
    # A line that fails again joins the end, beyond as many as there were at the start.
    while failed and (count := move(min(failed, batches.MOST_LINES))):
        failed -= count
        yield count

"""lq add, requeue and remove, which send lines in batches so that other clients never wait long."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial

from runutils.common.cli import durations, exits, messages
from runutils.common.cli.options import Arguments
from runutils.common.jobs import lists
from runutils.common.streams import output
from runutils.lq.client.connection import BULK_TIMEOUT, Busy, Reply, named_queue, with_retries

MOST_LINES = 5000
MOST_BYTES = 512 * 1024
_FAILED = b".failed"


def run_add(arguments: Arguments) -> int:
    arguments.one_of("--first", "--delay")
    query = {name: "1" for name in ("first", "new") if arguments.has(f"--{name}")}
    if delay := arguments.get("--delay", durations.parse, 0):
        query["delay"] = f"{delay:.9f}"
    server, name = named_queue(arguments, takes_more=True)
    add = partial(server.request, "POST", [name, b"add"], query, timeout=BULK_TIMEOUT)
    if not (words := arguments.operands[1:]):
        with_retries(partial(add, []), Busy)  # Fail now, not once the input has been typed or made.
    batches = _batches([_split(words)] if words else lists.read())
    sent = new = 0
    try:
        # Each batch goes in front of the one that was sent before it.
        for batch in _last_first(batches) if "first" in query else batches:
            # Not sent again when the reply is lost, as a worker may have taken the lines by then.
            new += _number(with_retries(partial(add, batch), Busy))
            sent += len(batch)
            messages.log(f"sent {sent}, {new} new")
    except exits.Failure as error:
        if not sent:
            raise
        part = "last" if "first" in query else "first"
        raise exits.Failure(f"{error}; the {part} {sent} of the lines got in, {new} new") from None
    output.write(1, b"%d\n" % new)
    return 0


def run_requeue(arguments: Arguments) -> int:
    def move(most: int, lines: list[bytes] | None = None) -> int:
        path = [name + _FAILED, b"to", name]
        return len(server.request("POST", path, {"n": most}, lines, timeout=BULK_TIMEOUT).lines)

    def move_all(left: int) -> Iterator[int]:
        # A line that fails again joins the end, beyond as many as there were at the start.
        while left and (count := move(min(left, MOST_LINES))):
            left -= count
            yield count

    server, name = named_queue(arguments, takes_more=True)
    sizes = server.sizes()
    if name + _FAILED not in sizes:
        # `lq list` showed the lines under the name QUEUE.failed, so that may be what was typed.
        name = name.removesuffix(_FAILED) or name
    if words := arguments.operands[1:]:
        return _print_total((move(len(batch), batch) for batch in _named_lines(words)), "moved")
    return _print_total(move_all(sizes.get(name + _FAILED, 0)), "moved")


def run_remove(arguments: Arguments) -> int:
    server, name = named_queue(arguments, takes_more=True)
    if not (words := arguments.operands[1:]):
        raise exits.Failure("no line given; - reads them from stdin (see --help)")
    remove = partial(server.request, "DELETE", [name], None, timeout=BULK_TIMEOUT)
    return _print_total((_number(remove(batch)) for batch in _named_lines(words)), "removed")


def _number(reply: Reply) -> int:
    if not reply.body.strip().isdigit():
        raise exits.Failure("the server does not answer as lq does")
    return int(reply.body)


def _print_total(counts: Iterable[int], verb: str) -> int:
    """Make the requests and print the sum of their counts. A failure says how far they got."""
    total = 0
    try:
        for count in counts:
            total += count
    except exits.Failure as error:
        raise exits.Failure(f"{error}; {total} had been {verb}" if total else str(error)) from None
    output.write(1, b"%d\n" % total)
    return 0


def _split(words: Iterable[str]) -> Iterable[bytes]:
    return lists.split(os.fsencode("\n".join(words)))


def _named_lines(words: list[str]) -> Iterator[list[bytes]]:
    """Yield batches of the lines in the operands, and then of stdin if one of them is `-`."""
    yield from _batches([_split(word for word in words if word != "-")])
    if "-" in words:
        yield from _batches(lists.read())


def _batches(parts: Iterable[Iterable[bytes]]) -> Iterator[list[bytes]]:
    """Cut lines into requests. One also ends with each part, as the input may pause there."""
    for lines in parts:
        batch: list[bytes] = []
        size = 0
        for line in lines:
            if batch and (len(batch) == MOST_LINES or size + len(line) > MOST_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(line)
            size += len(line) + len(b"\r\n")
        if batch:
            yield batch


def _last_first(batches: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    """Yield the batches in reverse, by way of a file, as they may not fit in memory."""
    with tempfile.SpooledTemporaryFile(8 * MOST_BYTES) as spool:
        sizes = [spool.write(b"\n".join(batch)) for batch in batches]
        start = sum(sizes)
        for size in reversed(sizes):
            start -= size
            spool.seek(start)
            yield spool.read(size).split(b"\n")

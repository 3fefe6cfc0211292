"""lq add."""

from common.cli import durations, exits
from common.cli.options import Arguments
from common.streams import output
from lq.client import batches
from lq.client.asking import BULK_TIMEOUT, named_queue, patiently, too_old
from lq.client.connection import Busy, NoSuchRoute, Server


def run(arguments: Arguments) -> int:
    arguments.one_of("--first", "--delay")
    query = {name: "1" for name in ("first", "new") if arguments.has(f"--{name}")}
    if delay := arguments.get("--delay", durations.parse, 0):
        query["delay"] = f"{delay:.9f}"
    server, name = named_queue(arguments, takes_lines=True)
    words = arguments.operands[1:]
    if not words:
        # Fail now, rather than once the input has been typed or made.
        _add(server, name, query, [])
    source = batches.of_words(words) if words else batches.of_stdin()
    sent = new = 0
    try:
        # Each batch goes in front of the one that was sent before it.
        for batch in batches.last_first(source) if "first" in query else source:
            new += _add(server, name, query, batch)
            sent += len(batch)
            exits.log(f"sent {sent}, {new} new")
    except exits.Failure as error:
        if not sent:
            raise
        part = "last" if "first" in query else "first"
        raise exits.Failure(f"{error}; the {part} {sent} of the lines got in, {new} new") from None
    output.write(1, b"%d\n" % new)
    return 0


def _add(server: Server, name: bytes, query: dict[str, str], lines: list[bytes]) -> int:
    path = [name, b"add"] if query else [name]
    try:
        # Not sent again when the reply is lost, as a worker may have taken the lines by then.
        reply = patiently(
            lambda: server.request("POST", path, query, lines, timeout=BULK_TIMEOUT), Busy
        )
    except NoSuchRoute:
        if not query:
            raise
        raise too_old(server, f"--{next(iter(query))}") from None
    if not reply.body.strip().isdigit():
        raise exits.Failure(f"{server.address} does not answer as lq does")
    return int(reply.body)

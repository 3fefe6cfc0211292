"""Targets for atheris. `python fuzzers.py TARGET [LIBFUZZER_OPTION...] [CORPUS_OR_CRASH]`"""

import os
import sys
from contextlib import suppress

import atheris

from runutils.common import suite
from runutils.common.cli.options import Tool

with atheris.instrument_imports(include=["common", *suite.COMMANDS]):
    from runutils.common.cli import durations, exits, messages, sizes
    from runutils.common.cli.options import Arguments, whole_number
    from runutils.common.system import signals
    from runutils.lq.main import TOOL
    from runutils.lq.server import routes
    from runutils.lq.server.body import Body, Limits
    from runutils.lq.server.http import HttpError, Reader
    from runutils.lq.server.service import Service
    from runutils.lq.server.settings import Settings
    from runutils.lq.stores.memory import MemoryStore

    TOOLS = Tool.installed()

CONVERTERS = durations.parse, signals.parse, whole_number(1, 255), sizes.parse
SERVICES = [Service(Settings(TOOL.parse(["0"])[1]), MemoryStore(), True) for _ in range(2)]
SERVICES[0].settings.token, SERVICES[1].settings.token = b"", b"token"


def assert_one_line(error):
    assert messages.printable(str(error)).encode().count(b"\n") == 0


def admit(head):
    for service in SERVICES:
        try:
            routes.admit(service, head, False)
        except HttpError as error:
            assert_one_line(error)


def requests_in(pieces):
    """Those that arrive whole before any error."""
    reader, found, head = Reader(), [], None
    with suppress(HttpError):
        for piece in pieces:
            reader.feed(piece)
            while reader.unread:
                if head is None:
                    if (head := reader.head()) is None:
                        break
                    body = Body(Limits(body=512, line=64))
                body.feed(reader.body())
                if reader.in_body:
                    break
                found.append((head, body.finish()))
                head = None
    return found


def http(data):
    """However the network cuts a stream, it holds the same requests."""
    size, stream = 1 + sum(data[:1]) % 16, data[1:]
    whole = requests_in([stream])
    cut = requests_in(stream[at : at + size] for at in range(0, len(stream), size))
    assert [(vars(head), lines) for head, lines in whole] == [(vars(h), ls) for h, ls in cut]
    for head, lines in whole:
        admit(head)
        assert all(line and b"\n" not in line for line in lines or [])


def options(data):
    """Any command line gives a tool's settings, or a usage error."""
    tool = TOOLS[sum(data[:1]) % len(TOOLS)]
    words = os.fsdecode(data[1:]).split("\0")
    try:
        arguments = Arguments(tool.all_options, words, tool.operands)
        if tool.operands == "command" and not any(each.operands for each in tool.options):
            assert arguments.operands == words[len(words) - len(arguments.operands) :]
        for option in tool.options:
            for convert in CONVERTERS:
                with suppress(exits.Failure):
                    arguments.all(option.name, convert)
        # The others' settings open the files and directories that they name.
        if tool.name in ("retry", "watchdog"):
            sys.modules[suite.COMMANDS[tool.name]].Settings(arguments)
    except exits.Failure as failure:
        assert_one_line(failure)


def duration(data):
    """A duration is refused or in range, and what messages show of it reads back."""
    try:
        seconds = durations.parse(os.fsdecode(data))
    except ValueError as error:
        assert_one_line(error)
        return
    assert 0 <= seconds <= durations.LONGEST
    shown = durations.show(seconds)
    assert abs(durations.parse(shown) - seconds) <= max(seconds / 100, 1e-9), shown


atheris.Setup([sys.argv[0], *sys.argv[2:]], atheris.instrument_func(globals()[sys.argv[1]]))
atheris.Fuzz()

"""lq: queues of lines over HTTP, and a worker for them."""

import os
import re
from codecs import BOM_UTF8
from typing import TYPE_CHECKING

from common import program
from common.cli import durations, exits, sizes
from common.cli.options import Arguments, Option, whole_number
from common.cli.sizes import MIB
from common.cli.tool import ROOT, Tool

if TYPE_CHECKING:
    from lq.stores.base import Store

TOKEN_FILE = Option("--token-file", "FILE")
OPTIONS = (
    Option("-b --bind", "ADDR"),
    Option("--data", "FILE"),
    Option("--store", "URL", env="LQ_STORE"),
    Option("--store-prefix", "TEXT"),
    TOKEN_FILE,
    Option("--tls-cert", "FILE"),
    Option("--tls-key", "FILE"),
    Option("--max-body", "SIZE"),
    Option("--max-line", "SIZE"),
    Option("--max-memory", "SIZE"),
    Option("--client-timeout", "DUR"),
    Option("-d --debug"),
)
WORK_OPTIONS = (
    Option("-j --jobs", "N"),
    Option("--drain"),
    Option("--lease", "DUR"),
    Option("--tries", "N"),
    TOKEN_FILE,
)


def parse_host(text: str) -> str:
    if text.count(":") == 1 or "]:" in text:
        raise ValueError("expected an address alone; the port is the last argument")
    return text.strip("[] ")


def read_token(arguments: Arguments) -> bytes:
    path = arguments.text("--token-file")
    if not arguments.has("--token-file"):
        source, text = "LQ_TOKEN", os.environb.get(b"LQ_TOKEN", b"")
        if not text:
            return b""
    else:
        try:
            with open(path, "rb") as file:
                source, text = f"--token-file '{path}'", file.read(MIB)
        except OSError as error:
            raise exits.cannot("read --token-file", path, error) from None
    token = text.removeprefix(BOM_UTF8).strip()
    if not re.fullmatch(rb"[^\x00-\x1f\x7f]+", token):
        raise exits.Failure(
            f"invalid {source}: a token is one line of text, in UTF-8 and not empty"
        )
    return token


def read_port(operands: list[str]) -> int:
    if len(operands) != 1:
        raise exits.Failure("expected one PORT, or `lq work` first (see --help)")
    if "://" in operands[0]:
        # Not quoted, as it may hold a password.
        raise exits.Failure("invalid PORT: a URL (name Redis with --store, or put `work` first)")
    try:
        return whole_number(0, 65535)(operands[0])
    except ValueError as error:
        hint = "; name an address with --bind" if ":" in operands[0] else ""
        raise exits.Failure(f"invalid PORT: '{operands[0]}' ({error}{hint})") from None


def redis_store(url: str, prefix: bytes) -> "Store":
    try:
        from lq.stores.redis_store import RedisStore
    except ModuleNotFoundError:
        is_alone = not os.path.isdir(f"{ROOT}/sqlock")
        cure = f"pipx install --force '{'./lq' if is_alone else '.'}[redis]'"
        raise exits.Failure(f"--store needs the extra [redis]: in a clone, run {cure}") from None
    return RedisStore(url, prefix)


def choose_store(arguments: Arguments) -> "Store":
    url = arguments.text("--store")
    if url or arguments.has("--store"):
        if arguments.has("--data"):
            raise exits.Failure("--store (or LQ_STORE) and --data are mutually exclusive")
        return redis_store(url, arguments.get("--store-prefix", os.fsencode, b"") or b"lq:")
    if arguments.has("--store-prefix"):
        raise exits.Failure("--store-prefix needs --store")
    if arguments.has("--data"):
        from lq.stores.durable import DurableStore

        return DurableStore(arguments.text("--data"))
    from lq.stores.memory import MemoryStore

    return MemoryStore()


def serve(arguments: Arguments) -> int:
    import asyncio

    from lq.server import listener as server
    from lq.server.body import Limits
    from lq.server.machine import default_max_memory

    if arguments.has("--debug"):
        exits.speak_as("lq", verbose=True)
    certificate, key = arguments.text("--tls-cert"), arguments.text("--tls-key")
    if arguments.has("--tls-key") and not certificate:
        raise exits.Failure("--tls-key needs --tls-cert")
    listener = server.Listener(
        host=arguments.get("--bind", parse_host, "") or "127.0.0.1",
        port=read_port(arguments.operands),
        token=read_token(arguments),
        tls=server.load_certificate(certificate, key) if arguments.has("--tls-cert") else None,
        limits=Limits(
            body=arguments.get("--max-body", sizes.parse, 256 * MIB),
            line=arguments.get("--max-line", sizes.parse, MIB),
        ),
        client_timeout=arguments.get("--client-timeout", durations.parse_positive, 30.0),
        max_memory=arguments.get("--max-memory", sizes.parse, 0) or default_max_memory(),
    )
    asyncio.run(server.serve(choose_store(arguments), listener))
    return 0


def work(arguments: Arguments) -> int:
    from lq.client.remote import Remote
    from lq.client.worker import Settings, Worker

    if not arguments.operands:
        raise exits.Failure("no queue given (see lq work --help)")
    url = arguments.operands[0]
    settings = Settings(
        command=arguments.command(after=1),
        jobs=arguments.get("--jobs", whole_number(1), 1),
        drain=arguments.has("--drain"),
        lease=max(arguments.get("--lease", durations.parse_positive, 30.0), 0.001),
        tries=arguments.get("--tries", whole_number(1, 2**31 - 1), 0),
    )
    return Worker(settings, Remote(url, read_token(arguments))).run()


WORK = Tool(
    "lq work", WORK_OPTIONS, work, help_file="lq/work-help.txt", operands="queue", wraps=True
)
TOOL = Tool("lq", OPTIONS, serve, operands="subcommand", subcommands=[WORK])


def main() -> None:
    program.run(TOOL)

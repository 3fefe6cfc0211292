"""What the server's options ask for, and the store that they choose."""

import os
import ssl
from contextlib import suppress

from runutils.common.cli import durations, exits, sizes
from runutils.common.cli.options import ROOT, Arguments, whole_number
from runutils.common.cli.sizes import MIB
from runutils.common.state import directories
from runutils.lq import tokens
from runutils.lq.server.body import Limits
from runutils.lq.server.budget import default_max_memory
from runutils.lq.stores.base import Store
from runutils.lq.stores.memory import MemoryStore


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        if arguments.has("--tls-key") and not arguments.text("--tls-cert"):
            raise exits.Failure("--tls-key needs --tls-cert")
        self.token = tokens.read(arguments)
        if self.token and arguments.has("--no-auth"):
            raise exits.Failure("--token-file (or LQ_TOKEN) and --no-auth are mutually exclusive")
        # Whether it serves only its own user and root.
        self.is_private = not self.token and not arguments.has("--no-auth")
        self.host = arguments.get("--bind", _parse_host, "") or "127.0.0.1"
        self.port = _parse_port(arguments.operands)
        self.tls = _load_certificate(arguments) if arguments.has("--tls-cert") else None
        self.limits = Limits(
            body=arguments.get("--max-body", sizes.parse, 256 * MIB),
            line=arguments.get("--max-line", sizes.parse, MIB),
        )
        self.client_timeout = arguments.get("--client-timeout", durations.parse_positive, 30.0)
        self.max_memory = arguments.get("--max-memory", sizes.parse, 0) or default_max_memory()


def _parse_host(text: str) -> str:
    if text.count(":") == 1 or "]:" in text:
        raise ValueError("expected an address alone; the port is the last argument")
    return text.strip("[] ")


def _parse_port(operands: list[str]) -> int:
    if len(operands) != 1:
        raise exits.Failure("expected one PORT, or `lq work` first (see --help)")
    if "://" in operands[0]:
        # Not quoted, as it may hold a password.
        raise exits.Failure("invalid PORT: a URL (name Redis with --store, or put `work` first)")
    try:
        return whole_number(0, 65535)(operands[0])
    except ValueError as error:
        hint = ""
        if operands[0].isalpha():
            hint = "; for the subcommands, see --help"
        elif ":" in operands[0]:
            hint = "; name an address with --bind"
        raise exits.Failure(f"invalid PORT: '{operands[0]}' ({error}{hint})") from None


def _load_certificate(arguments: Arguments) -> ssl.SSLContext:
    certificate, key = arguments.text("--tls-cert"), arguments.text("--tls-key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key or None, password="")
    except OSError as error:
        is_content = isinstance(error, ssl.SSLError)
        cause = "not a PEM certificate and its unencrypted key" if is_content else error.strerror
        files = "', '".join(filter(None, (certificate, key)))
        raise exits.Failure(f"cannot load --tls-cert and --tls-key: {cause}: '{files}'") from None
    return context


def choose_store(arguments: Arguments, address: str, port: int) -> tuple[Store, str]:
    """Return the store, and words for where it keeps the queues.

    With no option, it is a data file named after the address and the port. Port 0 leads to another
    port at each start, so its queues are kept in memory.
    """
    url = arguments.text("--store")
    has_redis = bool(url) or arguments.has("--store")
    chosen = ["--store (or LQ_STORE)"] if has_redis else []
    chosen += filter(arguments.has, ("--data", "--memory"))
    if len(chosen) > 1:
        raise exits.Failure(f"{' and '.join(chosen)} are mutually exclusive")
    if has_redis:
        prefix = arguments.get("--store-prefix", os.fsencode, b"") or b"lq:"
        return _redis_store(url, prefix), "Redis"
    if arguments.has("--store-prefix"):
        raise exits.Failure("--store-prefix needs --store")
    if arguments.has("--memory") or (not chosen and port == 0):
        return MemoryStore(), "memory"
    from runutils.lq.stores.durable import DurableStore

    path = arguments.text("--data") if chosen else _default_data_file(address, port)
    return DurableStore(path), f"'{path}'"


def _redis_store(url: str, prefix: bytes) -> Store:
    try:
        from runutils.lq.stores.redis.store import RedisStore
    except ModuleNotFoundError:
        # Whether lq was installed by itself, without the rest of the suite.
        is_alone = not os.path.isdir(f"{ROOT}/sqlock")
        cure = f"pipx install --force '{'./lq' if is_alone else '.'}[redis]'"
        raise exits.Failure(f"--store needs the extra [redis]: in a clone, run {cure}") from None
    return RedisStore(url, prefix)


def _default_data_file(address: str, port: int) -> str:
    """Name a file after the host too, as machines may share a home."""
    with suppress(exits.Failure):
        directory = directories.make_directory(directories.lasting_directory("lq"))
        if os.access(directory, os.W_OK):
            return f"{directory}/{os.uname().nodename}-{address}-{port}.db"
    raise exits.Failure("no writable home for the queues: use --data FILE, or --memory")

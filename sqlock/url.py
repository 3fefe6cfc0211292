"""The URL of the lock server. It may hold a password, so no message repeats any of it."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from runutils.common.cli.exits import Failure

SCHEMES = ("mysql", "mariadb", "postgres", "postgresql", "file")
_FORM = "SCHEME://[user[:password]@][host][:port][/database]"


class Url(NamedTuple):
    """Percent-decoded, but for `address`, which psql reads for itself."""

    scheme: str
    user: str = ""
    password: str | None = None
    address: str = ""
    path: str = ""
    parameters: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"Url({self.scheme}://...)"


def malformed(cause: str) -> Failure:
    return Failure(f"invalid URL in --url or SQLOCK_URL: {cause}")


def decode(text: str) -> str:
    decoded = unquote(text, errors="surrogateescape")
    if "\0" in decoded:
        raise malformed("it holds %00")
    return decoded


def parse(text: str) -> Url:
    scheme, separator, rest = text.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in SCHEMES:
        raise malformed(f"it must start with one of {', '.join(s + '://' for s in SCHEMES)}")
    if scheme == "file":
        path = rest.removeprefix("localhost")
        if not path.startswith("/"):
            raise malformed("file:// takes an absolute path, as in file:///shared/locks")
        return Url(scheme, path=decode(path))
    # People paste passwords unescaped, so they may hold any of @ : / ? #.
    rest, *query = re.split(r"\?(?=\w+=|[\w.-]+=[^@]*$)", rest, maxsplit=1)
    if ":" in rest and "@" in "".join(query):
        # Taken for parameters, the end of a password would reach psql's arguments and messages.
        raise malformed("write ? in a password as %3F, and @ in a parameter as %40")
    credentials, _, location = rest.rpartition("@")
    user, colon, password = credentials.partition(":")
    address, _, path = location.removesuffix("?").partition("/")
    for each in address.split(","):
        host_and_port(each)
    pairs = (pair.partition("=") for pair in "".join(query).split("&") if pair)
    parameters = {decode(name): decode(value) for name, _, value in pairs}
    secret = decode(password) if colon else None
    return Url(scheme, decode(user), secret, address, decode(path.removesuffix("/")), parameters)


def host_and_port(address: str) -> tuple[str, str]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^\s:\[\]?#]*))(?::([0-9]{0,5}))?", address)
    if not match or not 0 < int(match[3] or 1) < 65536:
        raise malformed(f"bad host or port; expected {_FORM}, with ? in a password as %3F")
    return decode(match[1] or match[2]), match[3] or ""

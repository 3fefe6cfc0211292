"""The token that a server requires and a client sends."""

import os
import re
from codecs import BOM_UTF8

from runutils.common.cli import exits
from runutils.common.cli.options import Arguments, Option
from runutils.common.cli.sizes import MIB

OPTION = Option("--token-file", "FILE")


def read(arguments: Arguments) -> bytes:
    path = arguments.text("--token-file")
    if not arguments.has("--token-file"):
        source, text = "LQ_TOKEN", os.environb.get(b"LQ_TOKEN", b"")
        if not text:
            return b""
    else:
        with exits.TryingTo("read --token-file", path), open(path, "rb") as file:
            source, text = f"--token-file '{path}'", file.read(MIB)
    token = text.removeprefix(BOM_UTF8).strip()
    if not re.fullmatch(rb"[^\x00-\x1f\x7f]+", token):
        raise exits.Failure(
            f"invalid {source}: a token is one line of text, in UTF-8 and not empty"
        )
    return token

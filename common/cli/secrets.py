"""Keeping passwords in URLs, and URLs that are passwords, out of records, messages and ps."""

from runutils.common import suite
from runutils.common.system import proc

_USER = r"://[^\s\0/:@\[]*:(?!\d+[/?#'\"),])"  # What follows `host:` is a port.
_PATTERNS = (
    rf'({_USER})[^\s\0"@]{{1,500}}(?:@[^\s\0"@/]{{0,500}})*(?=@)',
    r"([?&]\w*password=)[^\s\0&'\"]+",
    *(rf"({name}(?:=|[ \0]+(?=[^\s\0]*/)))[^\s\0]+" for name in suite.SECRET_SETTINGS),
)


def masked(text: str) -> str:
    """The text with `***` for each secret."""
    has_password = "://" in text and ("@" in text or "password=" in text)
    if has_password or any(name in text for name in suite.SECRET_SETTINGS):
        import re

        for pattern in _PATTERNS:
            text = re.sub(pattern, r"\1***", text)
    return text


def masked_words(words: list[str]) -> list[str]:
    return masked("\0".join(words)).split("\0")[: len(words)]


def hide_from_ps() -> None:
    """Overwrite the secrets in this process's command line, where Linux lets us."""
    words = proc.command_line()
    if words and (shown := masked_words(words)) != words:
        proc.overwrite_command_line(shown)

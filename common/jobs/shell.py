"""As much of a shell's syntax as it takes to put a variable's reference into a script."""

import re
from collections.abc import Callable

from runutils.common.cli import exits

NAMES = {"sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"}
_ARITHMETIC, _DOCUMENT = "((", "<<"
_ESCAPE, _COMMENT = r"\\.", r"(?<![^\s;&|(])#[^\n]*"
_SUBSTITUTION = r"\$\(\(|\$\(|`"
_IN_CODE = rf"""{_ESCAPE}|{_COMMENT}|{_SUBSTITUTION}|\(\(|\$'|[()'"]"""
# Each context by what opens it: the tokens that matter there, the one that closes it, and how a
# reference is written so as to be one word.
_CONTEXTS = {
    "": (_IN_CODE, "", '"%s"'),
    "(": (_IN_CODE, ")", '"%s"'),
    "`": (_IN_CODE, "`", '"%s"'),
    "'": ("'", "'", "'\"%s\"'"),
    "$'": (rf"{_ESCAPE}|'", "'", "'\"%s\"$'"),
    '"': (rf'{_ESCAPE}|{_SUBSTITUTION}|"', '"', "%s"),
    _DOCUMENT: (rf"{_ESCAPE}|{_SUBSTITUTION}", "", "%s"),
    _ARITHMETIC: (r"\)\)|\$\(\(|\$\(", "))", "%s"),
}
HERE_DOCUMENT = re.compile(
    r"""(?<!<)<<-?\s*(?P<quote>['"\\]?)(\w+)[^\n]*\n(?P<body>.*?^)\t*\2$""", re.S | re.M
)


def find_script(words: list[str], at: int) -> tuple[int, bool]:
    """Where the script of the shell at that position stands, and whether -c makes it inline."""
    at, is_inline = at + 1, False
    while at < len(words) and words[at].startswith(("-", "+")):
        word, at = words[at], at + 1
        if word in ("-", "--"):
            break
        if word.startswith("--"):
            if word in ("--rcfile", "--init-file"):
                at += 1  # Its value.
        else:
            is_inline |= "c" in word
            at += word.lower().count("o")  # Each -o or -O takes a value.
    return at, is_inline


def replace(
    script: str,
    placeholder: re.Pattern[str],
    reference: Callable[[str, bool], str],
    outermost: str = "",
) -> str:
    """Put `reference(placeholder, is_arithmetic)` for each placeholder, quoted for its context.

    To misjudge a context may garble a value, but cannot run it: no value is ever in the script.
    """
    documents = [] if outermost else list(HERE_DOCUMENT.finditer(script))
    done, at, contexts = "", 0, [outermost]
    while True:
        tokens, closer, form = _CONTEXTS[contexts[-1]]
        pattern = re.compile(f"(?P<ours>{placeholder.pattern})|{tokens}", re.S)
        found = pattern.search(script, at, documents[0].start("body") if documents else len(script))
        if found:
            done, token, at = done + script[at : found.start()], found[0], found.end()
            opened = token if token == "$'" else token.removeprefix("$")
            if found["ours"]:
                token = form % reference(token, _ARITHMETIC in contexts[-1:])
                if done.endswith("$") and not done.endswith("\\$") and "'" not in form:
                    done = f"{done[:-1]}\\$"  # Or it would join the reference.
            elif token == closer:
                contexts.pop()
            elif opened in _CONTEXTS:
                contexts.append(opened)
            done += token
        elif documents:
            document = documents.pop(0)
            if document["quote"] and placeholder.search(document["body"]):
                raise exits.Failure(f"a quoted here-document cannot hold a line: '{document[2]}'")
            done += script[at : document.start("body")]
            done += replace(document["body"], placeholder, reference, _DOCUMENT)
            at = document.end("body")
        else:
            return done + script[at:]

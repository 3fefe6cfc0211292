"""The likely cure for a slip on the command line. Imported only once something has failed."""

import os

# What word processors and web pages make of - and --.
_DASHES = ("\u2010", "\u2011", "\u2013", "\u2014", "\u2212")
_CURLY_QUOTES = set("\u2018\u2019\u201c\u201d\u201e")
_SHELL_BUILTINS = ("cd", "source", ".", "export", "exit", "eval", "exec", "for", "while", "if")


def for_dash(text: str) -> str:
    return "that is a typographic dash; type - or --" if text.startswith(_DASHES) else ""


def for_typography(text: str) -> str:
    """What a word processor or web page did to the text, if anything."""
    if hint := for_dash(text):
        return hint
    return "those are curly quotes; type ' or \"" if _CURLY_QUOTES.intersection(text) else ""


def for_missing_command(name: str) -> str:
    if hint := for_typography(name):
        return hint
    if name.endswith("\r"):
        return "it ends in CR: the script has Windows line endings"
    if " " in name.strip() or name in _SHELL_BUILTINS:
        return "no shell is involved: use sh -c '...'"
    if "=" in name and name.partition("=")[0].isidentifier():
        return "to set a variable, put env in front"
    if "/" not in name and os.path.isfile(name):
        return f"did you mean ./{name}?"
    return "a number or duration needs its option; see --help" if name[:1].isdigit() else ""

"""Splitting a shell's script into commands and words, to see where marks in it end up.

A mark stands for a placeholder. It is set off by NULs, which no argument can hold.
"""

import re

from runutils.common.jobs.shell import HERE_DOCUMENT

_MARK = re.compile(r"\0[0-9a-f]*\0")
_TOKEN = re.compile(
    rf"{_MARK.pattern}|\\[^\0]|\$[\d@*]|\$\{{[\d@*]\}}|\$\(|\d*[<>]+[&|]?|.", re.S | re.ASCII
)
_PARAMETER = re.compile(r"\$\{?([\d@*])\}?", re.ASCII)
_REDIRECTION = re.compile(r"\d*[<>]+[&|]?")
# Their output is as good as their arguments. That of `printf %q` is not.
_ECHOES = {"echo", "basename", "dirname", "realpath"}


def mark(placeholder: str) -> str:
    return f"\0{placeholder.encode(errors='surrogatepass').hex()}\0"


def is_mark(text: str) -> bool:
    return bool(_MARK.fullmatch(text))


def _placeholder(token: str) -> str:
    return bytes.fromhex(token.strip("\0")).decode(errors="surrogatepass")


class Parsed:
    """A script's simple `commands`, unquoted and without redirections.

    `marks` has each placeholder in it, with the quote that it stands within.
    """

    def __init__(self, script: str, parameters: tuple[str, ...]) -> None:
        self.commands: list[list[str]] = []
        self.marks: list[tuple[str, str | None]] = []
        self._parameters = parameters
        self._script = HERE_DOCUMENT.sub(self._take_document, script)
        self._at = 0
        self._read_commands(closer=None)

    def _take_document(self, document: re.Match[str]) -> str:
        """Make the body one more argument, if it is a script for ssh or a shell."""
        before = document.string[: document.start()].rpartition("\n")[2]
        rest_of_line = document.string[document.end(2) : document.start("body")].lstrip("'\"")
        body = document["body"]
        if re.search(r"\b(ba|da|k|z)?sh( +-s)? *$", before) and not document["quote"]:
            self.commands.append(["sh", "-c", body])
        elif re.search(r"\bssh +(-\S+ +)*\S+ *$", before) and not document["quote"]:
            self.commands.append(["ssh", "host", body])
        self.marks += [(_placeholder(token), '"') for token in _MARK.findall(body)]
        return rest_of_line

    def _next(self) -> str | None:
        if not (found := _TOKEN.match(self._script, self._at)):
            return None
        self._at = found.end()
        return found[0]

    def _read_commands(self, closer: str | None) -> list[str]:
        """Read up to the closer or the end, and return the last command."""
        words: list[str] = []
        word: str | None = None
        is_redirected = False
        while True:
            token = self._next()
            if token == "#" and word is None:
                self._read_verbatim("\n", quote=None)
                token = "\n"
            if token == "\\\n":
                continue
            if token and token != closer and not _ends_word(token):
                word = (word or "") + self._read_piece(token, quote=None)
                continue
            if word is not None:
                if not is_redirected:
                    words.append(word)
                word, is_redirected = None, False
            if token and _REDIRECTION.fullmatch(token):
                is_redirected = True
            elif token not in (" ", "\t"):
                self.commands.append(words)
                if token is None or token == closer:
                    return words
                if token == "(":
                    self._read_commands(")")
                words = []

    def _read_piece(self, token: str, quote: str | None) -> str:
        """What the token, and whatever it opens, adds to a word."""
        if is_mark(token):
            self.marks.append((_placeholder(token), quote))
        elif token == "'" and not quote:
            return self._read_verbatim("'", quote="'")
        elif token == '"':
            text = ""
            while (inner := self._next()) and inner != '"':
                text += self._read_piece(inner, quote='"')
            return text
        elif token in ("$(", "`"):
            command = self._read_commands(")" if token == "$(" else "`")
            return " ".join(command[1:]) if command and command[0] in _ECHOES else "$output"
        elif parameter := _PARAMETER.fullmatch(token):
            if not parameter[1].isdigit():
                return " ".join(self._parameters[1:])
            number = int(parameter[1])
            return self._parameters[number] if number < len(self._parameters) else "$unknown"
        elif token.startswith("\\") and (not quote or token[1:] in '"$`\\'):
            return token[1:]
        return token

    def _read_verbatim(self, closer: str, quote: str | None) -> str:
        text = self._script[self._at :].partition(closer)[0]
        self._at += len(text) + 1
        self.marks += [(_placeholder(token), quote) for token in _MARK.findall(text)]
        return text


def _ends_word(token: str) -> bool:
    return token in " \t\n;&|()" or bool(_REDIRECTION.fullmatch(token))

"""Only common/system asks which system this is, or reads /proc."""

import ast
import re
from pathlib import Path

import pytest

from runutils.common import suite

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = sorted({"common", *(module.split(".")[1] for module in suite.COMMANDS.values())})
NAMES_OF_THE_PLATFORM = re.compile(r"sys\.platform|os\.name|platform(\..*)?|.*\.sysname")
# Asking whether one of these has a function is asking about the platform.
MODULES_THAT_DIFFER = {"errno", "fcntl", "os", "resource", "select", "signal", "socket", "termios"}
# With these, a path in /proc is compared with a word that the user gave, and is not opened.
MATCHING_METHODS = {"fullmatch", "match", "removeprefix", "replace", "startswith"}


def dotted_names(node):
    match node:
        case ast.Attribute():
            return [ast.unparse(node)]
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names):
            return [f"{module}.{alias.name}" for alias in names]
    return []


def asks_about_the_platform(node):
    match node:
        case ast.Call(func=ast.Name("hasattr"), args=[ast.Name(module), _]):
            return module in MODULES_THAT_DIFFER
        case ast.Call(func=ast.Name("getattr"), args=[ast.Name(module), ast.Constant(), _]):
            return module in MODULES_THAT_DIFFER
    return any(map(NAMES_OF_THE_PLATFORM.fullmatch, dotted_names(node)))


def is_path_in_proc(node):
    match node:
        case ast.Constant(str(text)):
            return re.fullmatch(r"/proc(/\S*)?", text) is not None
        case ast.Constant(bytes(text)):
            return text.startswith(b"/proc")
    return False


def only_matched(node):
    """The literals that this node compares with some other text."""
    match node:
        case ast.Compare(left=left, comparators=others):
            operands = [left, *others]
        case ast.Call(func=ast.Attribute(attr="replace"), args=[old, *_]):
            operands = [old]
        case ast.Call(func=ast.Attribute(attr=method), args=operands) if method in MATCHING_METHODS:
            pass
        case _:
            return []
    return [literal for operand in operands for literal in getattr(operand, "elts", [operand])]


def offending_lines(source):
    nodes = list(ast.walk(ast.parse(source)))
    matched = {literal for node in nodes for literal in only_matched(node)}
    return {
        node.lineno
        for node in nodes
        if asks_about_the_platform(node) or (is_path_in_proc(node) and node not in matched)
    }


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_other_folder_tests_the_platform_or_reads_proc(folder):
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in sorted((ROOT / folder).rglob("*.py"))
        if not path.is_relative_to(ROOT / "common/system")
        for line in sorted(offending_lines(path.read_text()))
    ]
    assert not found, f"move these to common/system: {' '.join(found)}"


@pytest.mark.parametrize(
    "source",
    [
        "sys.platform == 'linux'",
        "from sys import platform",
        "import platform",
        "os.uname().sysname",
        "hasattr(os, 'splice')",
        "getattr(fcntl, 'F_SETSIG', None)",
        "open(f'/proc/{pid}/stat')",
        "os.listdir(b'/proc')",
        "os.readlink('/proc/self/ns/pid') == initial",
        "open(word.replace('/dev/', '/proc/self/'))",
    ],
)
def test_the_check_finds(source):
    assert offending_lines(source) == {1}


@pytest.mark.parametrize(
    "source",
    [
        "pass  # sys.platform, /proc/self",
        "say('this needs /proc')",
        "os.uname().nodename",
        "word.startswith(('/dev/', '/proc/'))",
        "word.replace('/proc/self/fd/', '/dev/fd/')",
        "word == '/proc/self/fd/0'",
    ],
)
def test_the_check_allows(source):
    assert not offending_lines(source)

"""The import short cut must never run bytecode that Python itself would reject."""

import shutil
import sys
from pathlib import Path

import pytest
from support import run

from common import ROOT

PROBE = "import common.exits as m; print(m.FAILED, type(m.__loader__).__name__, m.__file__)"


def probe():
    return run(sys.executable, "-E", "-S", "-c", PROBE).stdout.split(maxsplit=2)


@pytest.fixture(autouse=True)
def compiled_copy(isolation):
    shutil.copytree(f"{ROOT}/common", "common", ignore=shutil.ignore_patterns("__pycache__"))
    assert probe()[:2] == ["125", "SourceFileLoader"]


def test_current_bytecode_takes_the_short_cut():
    assert probe() == ["125", "_ShortCut", f"{Path.cwd()}/common/exits.py\n"]


def test_edited_source_beats_its_bytecode():
    source = Path("common/exits.py")
    source.write_text(source.read_text().replace("FAILED = 125", "FAILED = 9"))
    assert probe()[:2] == ["9", "SourceFileLoader"]


def test_bytecode_of_another_python_is_passed_over():
    (cached,) = Path("common/__pycache__").glob("exits.*")
    cached.write_bytes(b"\0\0" + cached.read_bytes()[2:])
    assert probe()[:2] == ["125", "SourceFileLoader"]

"""Coverage-guided fuzzing of the parsers, all three at once."""

import re
import sys
from pathlib import Path

from bench.stress import SECONDS, SEED
from runutils.common.cli.options import Tool
from tests.support.helpers import need, run
from tests.support.lq_server import raw_request

ATHERIS = "atheris==3.0.0"
CHUNKS = b"2;a=b\r\na\n\r\n0\r\nDigest: 1\r\n\r\n"
REQUESTS = [
    raw_request("POST /a%20b", "Expect: 100-continue", body=b"\xef\xbb\xbfa\r\nb"),
    raw_request("PUT http://localhost/q", "Transfer-Encoding: chunked") + CHUNKS,
    raw_request("POST /a/to/b?wait=1s&n=2&lease=1m&tries=2&dead=c", "Connection: close"),
    raw_request("POST /b/touch?lease=1", "Origin: http://localhost"),
    raw_request("POST /q/shift", "Authorization: Basic OnRva2Vu") + raw_request("DELETE /"),
]


def command_lines():
    for number, tool in enumerate(Tool.installed()):
        for flag in re.findall(rb" (--?[a-z][-a-z]*)", tool.help().encode()):
            yield bytes([number]) + flag + b"\0" + b"1\0true"


def test_no_input_upsets_a_parser(spawn):
    install = need("uv"), "pip", "install", "--python", sys.executable, "--target", "lib", ATHERIS
    fetched = run(*install, timeout=200)
    assert fetched.returncode == 0, fetched.stderr
    corpora = {
        "http": [b"\3" + request for request in REQUESTS],
        "options": command_lines(),
        "duration": [b"500ms", b"1h30min", b"1.5 H", b"2d 1w", "3\u00b5s".encode(), b".1ns"],
    }
    fuzzers = {}
    for target, corpus in corpora.items():
        Path(target).mkdir()
        for number, sample in enumerate(corpus):
            Path(target, str(number)).write_bytes(sample)
        limits = f"-max_total_time={SECONDS}", f"-seed={SEED}", "-timeout=20"
        argv = sys.executable, Path(__file__).with_name("fuzzers.py"), target, *limits, target
        with open(f"{target}.log", "wb") as log:
            fuzzers[target] = spawn(*argv, stdout=log, stderr=log, env={"PYTHONPATH": "lib"})
    statuses = {target: fuzzer.wait() for target, fuzzer in fuzzers.items()}
    for target, status in statuses.items():
        lines = Path(f"{target}.log").read_text(errors="replace").splitlines()
        print(f"{target}:", *lines[-30 if status else -1 :], sep="\n  ")
    assert not any(statuses.values()), f"the inputs are in {Path.cwd()}"

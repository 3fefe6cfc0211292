"""Running the manual's examples as a reader would: in bash, on a terminal.

An example is a ```console block. A line that begins with `$ ` is a command, which `> ` continues,
and the other lines are what it prints. The blocks under one heading share a shell and a directory.
The port 8080 stands for a free one.

To see what a page's examples really print: python -m tests.support.examples PAGE [HEADING]
"""

import os
import re
import select
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import sandbox
from tests.support.helpers import TIMEOUT, free_port

PORT = "8080"
END = "\x1e"
# Each command comes on descriptor 9, and its end is marked on the terminal. $? lasts to the next.
SHELL = f"""
while IFS= read -r -d '' -u 9 _line; do
    (exit "${{_status:-0}}"); eval "$_line" 9<&-; _status=$?; printf '{END}'
done
_jobs=$(jobs -pr); [ -z "$_jobs" ] || kill $_jobs; wait
"""
# What differs from run to run, in this order.
MASKS = {
    r",[0-9a-f]{11}(\.\d+\b)?": "ID",
    r"\b\d{19}-\d+\b|\b[0-9a-f]{64}\b": "ID",
    r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?": "TIME",
    r"\d\d:\d\d:\d\d(\.\d+)?": "TIME",
    r"\b(\d+[dhm])*\d+(\.\d+)?(h|s|ms|µs)\b|\b\d+\.\d{3}\b": "TIME",
    r"\bpid \d+": "pid N",
    r"[ \t]+": " ",
    r"(?m)^ | $": "",
}


class Step(NamedTuple):
    command: str
    output: str


def examples_in(page):
    """For each heading that has any, the steps of its examples."""
    found, heading = {}, ""
    for match in re.finditer(r"(?ms)^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", Path(page).read_text()):
        heading = match[3] or heading
        if match[1] == "console":
            assert match[2].startswith("$ "), f"an example must begin with a command: {heading}"
            for step in re.split(r"(?m)^\$ ", match[2])[1:]:
                command = re.match(r".*\n(> .*\n)*", step)[0]
                steps = found.setdefault(heading, [])
                steps.append(Step(command.replace("\n> ", "\n").strip(), step[len(command) :]))
    return found


def masked(text):
    for pattern, mask in MASKS.items():
        text = re.sub(pattern, mask, text)
    return text.strip("\n")


def outputs_of(steps):
    """Run the steps here, and return what each printed, with this machine's names made general."""
    port, (master, slave), (reader, commands) = str(free_port()), os.openpty(), os.pipe()
    termios.tcsetwinsize(master, (40, 100))
    general = {port: PORT, os.environ["HOME"]: "/home/me", os.getcwd(): "/home/me/work"}
    shell = subprocess.Popen(
        ["bash", "-c", f"exec 9</dev/fd/{reader} {reader}<&-; {SHELL}"],
        stdin=slave,
        stdout=slave,
        stderr=slave,
        pass_fds=[reader],
        start_new_session=True,
        env=os.environ | {"TERM": "dumb", "no_proxy": "127.0.0.1,localhost", "LC_ALL": "C.UTF-8"},
    )
    try:
        outputs = []
        for step in steps:
            os.write(commands, step.command.replace(PORT, port).encode() + b"\0")
            # A command in the background has said all once it has printed as many lines as shown.
            text = _read(master, step.output.count("\n") if step.command.endswith("&") else 0)
            for real, shown in general.items():
                text = text.replace(real, shown)
            outputs.append(re.sub(rf"\b{re.escape(os.uname().nodename)}\b", "myhost", text))
        return outputs
    finally:
        os.close(commands)
        try:
            shell.wait(TIMEOUT)
        finally:
            shell.kill()
            for descriptor in master, slave, reader:
                os.close(descriptor)


def _read(terminal, lines):
    data, deadline = b"", time.monotonic() + TIMEOUT
    while END.encode() not in data or data.count(b"\n") < lines:
        is_ready = select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0]
        assert is_ready, f"the command has not ended, and has printed: {data}"
        data += os.read(terminal, 65536)
    return data.decode(errors="replace").replace("\r\n", "\n").replace(END, "")


def main(page, wanted=""):
    for heading, steps in examples_in(Path(page).resolve()).items():
        if wanted in heading:
            with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as work:
                env = sandbox.clean_environment(root, sandbox.new_mark())
                os.environ.clear()
                os.environ.update(env)
                os.chdir(work)
                print(f"## {heading}")
                for step, output in zip(steps, outputs_of(steps), strict=True):
                    print(f"$ {step.command}\n{output}", end="")


if __name__ == "__main__":
    main(*sys.argv[1:])

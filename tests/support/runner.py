"""A stand-in for a CI runner: `python runner.py [NAME=VALUE...] COMMAND...`.

It starts the command with those variables and two pipes, and copies both to its own stdout. It is
a process of its own, as pytest itself may have been started with a real runner's variables.
"""

import os
import select
import subprocess
import sys

RUNNER = (sys.executable, "-S", __file__)
GITHUB = (*RUNNER, "GITHUB_RUN_ID=1")


def main():
    pipe = subprocess.PIPE
    step = subprocess.Popen(["env", *sys.argv[1:]], stdout=pipe, stderr=pipe)
    sources = [step.stdout, step.stderr]
    while sources:
        for source in select.select(sources, [], [])[0]:
            if data := os.read(source.fileno(), 65536):
                os.write(1, data)
            else:
                sources.remove(source)
    sys.exit(step.wait())


if __name__ == "__main__":
    main()

"""Run import-linter. Its settings are made here, so that a new tool needs no line in them."""

import subprocess
import sys
import tempfile

from runutils.common import suite

TOOLS = sorted({module.rpartition(".")[0] for module in suite.COMMANDS.values()})
SETTINGS = f"""
[tool.importlinter]
root_packages = {["runutils.common", *TOOLS]}

[[tool.importlinter.contracts]]
name = "A tool uses common, and never another tool"
type = "layers"
layers = ["{" | ".join(TOOLS)}", "runutils.common"]

[[tool.importlinter.contracts]]
name = "The layers of common"
type = "layers"
containers = ["runutils.common"]
layers = ["program", "jobs", "streams", "state", "process", "cli", "system", "suite"]
exhaustive = true

[[tool.importlinter.contracts]]
name = "The layers of lq"
type = "layers"
containers = ["runutils.lq"]
layers = ["main", "client | server", "stores | tokens"]

[[tool.importlinter.contracts]]
name = "No circle of imports"
type = "acyclic_siblings"
ancestors = {["runutils.common", *TOOLS]}
"""

with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
    file.write(SETTINGS)
    file.flush()
    sys.exit(subprocess.call(["lint-imports", "--no-cache", file.name]))

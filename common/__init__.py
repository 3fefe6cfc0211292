"""The conventions that every runutils tool follows, one to a file.

Importing this package also installs a short cut for importing the rest. Python's own search takes
longer than running one of our small modules does, and a stack of four wrappers has thirty.
"""

import gc
import marshal
import os
import sys

__version__ = "1.0.0"

WRAPPERS = ("spew", "memoize", "retry", "prefix", "ratelimit", "watchdog", "once")
_SCRIPTS = (*WRAPPERS, "sqlock", "nq", "nqtail", "nqterm", "lq")
ROOT = os.path.dirname(__path__[0])
_LARGEST_BYTECODE = 64 * 1024

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from importlib.util import MAGIC_NUMBER
    from types import ModuleType
else:
    try:  # The public modules import these same names, and much else.
        from _frozen_importlib import ModuleSpec
        from _frozen_importlib_external import MAGIC_NUMBER
    except ImportError:
        from importlib.machinery import ModuleSpec
        from importlib.util import MAGIC_NUMBER


class _ShortCut:
    """Loads our modules from their current bytecode (PEP 552), and leaves all else to Python."""

    def find_spec(self, name: str, _path: object, _target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "common" and package not in WRAPPERS:
            return None
        folder, stem = f"{ROOT}/{package}", module or "__init__"
        try:
            source = os.stat(f"{folder}/{stem}.py")
            cached = f"{folder}/__pycache__/{stem}.{sys.implementation.cache_tag}.pyc"
            descriptor = os.open(cached, os.O_RDONLY)
            bytecode = os.read(descriptor, _LARGEST_BYTECODE)
            os.close(descriptor)
        except OSError:
            return None
        stamp = int(source.st_mtime) % 2**32 + (source.st_size << 32)
        header = MAGIC_NUMBER + bytes(4) + stamp.to_bytes(8, "little")
        if not bytecode.startswith(header) or len(bytecode) == _LARGEST_BYTECODE:
            return None
        spec = ModuleSpec(name, self, origin=f"{folder}/{stem}.py")  # type: ignore[arg-type]
        spec.submodule_search_locations = None if module else [folder]
        spec.loader_state = marshal.loads(bytecode[len(header) :])
        return spec

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        spec = vars(module)["__spec__"]
        module.__file__ = spec.origin
        exec(spec.loader_state, vars(module))


sys.meta_path.insert(0, _ShortCut())
# Start-up makes no garbage, and after a fork a collection copies every page that it visits.
gc.set_threshold(20_000)

# Each tool's package imports us first, so that Ctrl-C is silent during the rest of its imports.
# Any other program that imports us keeps its KeyboardInterrupt.
if os.path.basename(sys.argv[0]) in _SCRIPTS:
    from common import signals

    signals.drop_keyboard_interrupt()

"""What the runutils tools share."""

import os
import sys

__version__ = "1.0.0"

WRAPPERS = ("spew", "memoize", "retry", "prefix", "ratelimit", "watchdog", "once")
_SCRIPTS = (*WRAPPERS, "sqlock", "nq", "nqtail", "nqterm", "lq")
ROOT = os.path.dirname(__path__[0])

# Each tool's package imports us first, so that Ctrl-C is silent during the rest of its imports.
# Any other program that imports us keeps its KeyboardInterrupt.
if os.path.basename(sys.argv[0]) in _SCRIPTS:
    from common.process import signals

    signals.drop_keyboard_interrupt()

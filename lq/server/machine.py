"""Finds out how much memory the machine, its cgroups and the rlimits allow us, and what we use."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from common.cli.sizes import MIB

# What the interpreter, its libraries and the connections take.
_OWN_USE = 48 * MIB


def default_max_memory() -> int:
    """Most of what is allowed. The rest is for tables that grow, replies and acknowledgements."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rlimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    # No limit is -1 or a huge number, depending on the system.
    allowed = min(size for size in (physical, *rlimits, *cgroup_limits(Path("/"))) if size > 0)
    return max((allowed - _OWN_USE) * 7 // 10, allowed // 8)


def resident_memory() -> int | None:
    """The bytes that this process has in RAM. Only Linux tells; POSIX knows only the peak."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:
        return None


def cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of our cgroup and those above it. Only Linux has any."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        controllers, _, group = membership.partition(":")[2].partition(":")
        if not controllers:
            mount, files = "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount, files = "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        # A container may have its own group mounted as the top one, so any level may be missing.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            for file in files:
                with suppress(OSError, ValueError):
                    yield int((root / mount / level / file).read_bytes())

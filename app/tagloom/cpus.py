"""How many CPUs this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def get_cpu_count() -> int:
    """The CPUs that the process may run on, or fewer if a container's quota allows fewer."""
    return max(1, math.ceil(min(os.process_cpu_count() or 1, get_cpu_quota())))


def get_cpu_quota(root: Path = Path("/")) -> float:
    """The tightest quota, in CPUs, of the process's control groups and their parents. Infinite if there is none."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quotas = [math.inf]
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        # Version 2 lists no controllers and keeps both numbers in one file.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError):
                allowed, period = " ".join((folder / file).read_text() for file in files).split()
                if allowed.isdigit():  # Otherwise "max" or "-1".
                    quotas.append(int(allowed) / int(period))
    return min(quotas)

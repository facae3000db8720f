"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def _quotas(root: Path, membership: Path) -> Iterator[float]:
    """The CPU quota, in cores, of this process's control group and of each group above it."""
    try:
        groups = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            try:
                quota, period = " ".join((root / controllers / folder / file).read_text() for file in files).split()
            except (OSError, ValueError):
                continue
            if quota.isdecimal():  # no limit is spelt "max" or "-1"
                yield int(quota) / int(period)


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores in the affinity mask, capped by the cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *map(math.floor, _quotas(root, membership))]))

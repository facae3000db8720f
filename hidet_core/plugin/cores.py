"""How many cores this process may really use. The C export has the same rules, in hidet_cpu/support/machine.h."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _words(path: Path) -> list[list[str]]:
    """Those of each line, and none if there is no such file."""
    try:
        return [line.split() for line in os.fsdecode(path.read_bytes()).splitlines()]
    except OSError:
        return []


def _mount(mountinfo: Path, version_1: bool, usual: Path) -> tuple[Path, Path]:
    """The group at the top of the cpu controller's mount, and the mount point. A container sees only its subtree."""
    for _, _, _, top, point, *_, kind, _, options in reversed(_words(mountinfo)):
        if (kind == "cgroup" and "cpu" in options.split(",")) if version_1 else kind == "cgroup2":
            return Path(top), Path(point)
    return Path("/"), usual


def _quotas(root: Path, membership: Path) -> Iterator[float]:
    """The CPU quota, in cores, of this process's control group and of each group above it."""
    for _, controllers, name in (" ".join(line).split(":", 2) for line in _words(membership)):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        top, point = _mount(membership.with_name("mountinfo"), bool(controllers), root / "cpu" if controllers else root)
        group = Path(name).relative_to(top) if Path(name).is_relative_to(top) else Path()
        for folder in (group, *group.parents):
            with suppress(ValueError):  # no such group, or no limit, which is spelt "max" or "-1"
                quota, period = (int(word) for file in files for line in _words(point / folder / file) for word in line)
                if quota > 0:
                    yield quota / period


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores in the affinity mask, capped by the cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *map(math.floor, _quotas(root, membership))]))

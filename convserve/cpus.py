"""How many cores this process may really use."""

import os
from contextlib import suppress
from pathlib import Path


def cpu_budget(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The least of the CPU affinity and the quotas above this process, rounded down to avoid throttling."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    versions = [("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])]  # These are cgroup v2 and v1.
    for controller, files in versions:
        own = _own_group(membership, controller)
        for group in (own, *own.parents):
            with suppress(OSError):
                quota, period = " ".join((cgroup / controller / group / name).read_text() for name in files).split()
                if quota.isdecimal():
                    cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def _own_group(membership: Path, controller: str) -> Path:
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(group.lstrip("/"))
    return Path()

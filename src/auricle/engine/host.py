"""The cores and memory that this process may really use, inside a container or out of one."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Physical cores: a second thread on a core only slows matrix products down."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quotas = [text.split() for text in _cgroup_values("cpu", "cpu.max")]
    old_quotas = zip(
        _cgroup_values("cpu", "cpu.cfs_quota_us"), _cgroup_values("cpu", "cpu.cfs_period_us"), strict=False
    )
    for quota, period in [*quotas, *old_quotas]:
        if quota.isdigit():
            cores = min(cores, max(1, math.floor(int(quota) / int(period) + 0.5)))
    return cores


def usable_memory_bytes() -> int:
    limits = [*_cgroup_values("memory", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def trim_heap() -> None:
    """glibc keeps freed memory until it is asked to give it back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroup_values(controller: str, filename: str) -> Iterator[str]:
    """The file's text in our cgroup and in each above it, for any of them may set the limit."""
    if not CGROUP_MEMBERSHIP.exists():
        return
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError):
                    yield (CGROUP_ROOT / controllers / folder / filename).read_text().strip()
